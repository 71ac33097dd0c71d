//! Each sandbox's [log](crate::log), which goes when its [ending](crate::ending) does.

use rusqlite::{OptionalExtension, params};

use super::{Database, failed};
use crate::error::Result;
use crate::log::{LogEntry, MAX_ENTRIES};

impl Database {
    /// Adds entries, and drops the oldest beyond the limit. It does nothing once the sandbox has ended.
    ///
    /// `last_event` is the number that the guest gave to the last of them, if they are its.
    pub(crate) fn add_to_log(
        &self,
        id: &str,
        entries: &[LogEntry],
        last_event: Option<u64>,
    ) -> Result<()> {
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        let of_guest = last_event.is_some();
        for entry in entries {
            self.append_to_log(id, entry, of_guest)?;
        }
        let trim = "DELETE FROM logs WHERE number IN (SELECT number FROM logs
            WHERE sandbox = ? AND of_guest = ? ORDER BY number DESC LIMIT -1 OFFSET ?)";
        self.execute(trim, params![id, of_guest, MAX_ENTRIES])?;
        if let Some(number) = last_event {
            let update = "UPDATE sandboxes SET last_event = ? WHERE id = ?";
            self.execute(update, params![number.cast_signed(), id])?;
        }
        transaction.commit().map_err(failed)
    }

    pub(super) fn append_to_log(&self, id: &str, entry: &LogEntry, of_guest: bool) -> Result<()> {
        let insert = "INSERT INTO logs (sandbox, entry, of_guest) SELECT id, ?, ? FROM sandboxes WHERE id = ?";
        self.execute(insert, params![serde_json::to_string(entry).map_err(failed)?, of_guest, id])
    }

    /// Gives a sandbox that comes from another node the log that it had there.
    pub(crate) fn replace_log(&self, id: &str, entries: &[LogEntry]) -> Result<()> {
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        self.execute("DELETE FROM logs WHERE sandbox = ?", [id])?;
        for entry in entries {
            let row = params![
                id,
                serde_json::to_string(entry).map_err(failed)?,
                entry.source != "lifecycle"
            ];
            self.execute("INSERT INTO logs (sandbox, entry, of_guest) VALUES (?, ?, ?)", row)?;
        }
        transaction.commit().map_err(failed)
    }

    pub(crate) fn last_event(&self, id: &str) -> Result<u64> {
        let query = "SELECT last_event FROM sandboxes WHERE id = ?";
        let number = self.connection.query_row(query, [id], |row| row.get(0)).optional();
        Ok(number.map_err(failed)?.map_or(0, i64::cast_unsigned))
    }

    /// Oldest first. The guest's entries arrive late, so that is not the order of the rows.
    pub(crate) fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        let rows = self.column("SELECT entry FROM logs WHERE sandbox = ? ORDER BY number", [id])?;
        let entries = rows.iter().map(|json| serde_json::from_str(json).map_err(failed));
        let mut entries: Vec<LogEntry> = entries.collect::<Result<_>>()?;
        entries.sort_by_key(|entry| entry.at);
        Ok(entries)
    }
}
