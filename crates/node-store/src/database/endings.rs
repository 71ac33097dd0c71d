//! The table of sandboxes that have ended. An id is here or among the living sandboxes, never in both.

use jiff::Timestamp;
use rusqlite::{Params, params};
use sandbox_model::Ending;

use super::{Database, to_json};
use crate::error::{Result, failed};

/// How many endings are read or deleted in one job on the database thread. Every other job waits meanwhile.
pub(crate) const BATCH: u32 = 256;

impl Database {
    /// Moves a sandbox from the living to the ended, and writes the last entry of its log.
    pub(crate) fn put_ending(&self, ending: &Ending, console: &str) -> Result<()> {
        let id = ending.record.id().as_str();
        let final_disk = ending.final_disk.map(|id| id.to_string());
        let row = params![
            id,
            nanoseconds(ending.at),
            to_json(ending)?,
            console,
            restore_point_of(ending),
            final_disk
        ];
        self.transaction(|| {
            self.append_to_log(id, &ending.log_entry())?;
            self.execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
            self.execute("INSERT INTO endings VALUES (?, ?, ?, ?, ?, ?)", row)
        })
    }

    /// Rewrites an ending whose restore point has changed.
    pub(crate) fn put_restore_point(&self, ending: &Ending) -> Result<()> {
        let update = "UPDATE endings SET ending = ?, durable = ? WHERE id = ?";
        self.execute(
            update,
            params![to_json(ending)?, restore_point_of(ending), ending.record.id().as_str()],
        )
    }

    pub(crate) fn ending(&self, id: &str) -> Result<Option<Ending>> {
        Ok(self.endings("WHERE id = ?", [id])?.pop())
    }

    /// Returns up to a [`BATCH`] of the endings that are older than the one with this time and id, newest first.
    pub(crate) fn endings_before(&self, at: Timestamp, id: &str) -> Result<Vec<Ending>> {
        let clause = "WHERE (at, id) < (?, ?) ORDER BY at DESC, id DESC LIMIT ?";
        self.endings(clause, params![nanoseconds(at), id, BATCH])
    }

    fn endings(&self, clause: &str, parameters: impl Params) -> Result<Vec<Ending>> {
        let query = format!("SELECT ending, final_disk FROM endings {clause}");
        let mut statement = self.connection.prepare(&query).map_err(failed)?;
        let rows = statement.query_map(parameters, |row| row.try_into()).map_err(failed)?;
        let parse = |row: rusqlite::Result<(String, Option<String>)>| {
            let (json, disk) = row.map_err(failed)?;
            let final_disk = disk.map(|id| id.parse()).transpose().map_err(failed)?;
            let mut ending = Ending { final_disk, ..serde_json::from_str(&json).map_err(failed)? };
            self.complete_incidents(&mut ending.record)?;
            Ok(ending)
        };
        rows.map(parse).collect()
    }

    pub(crate) fn console(&self, id: &str) -> Result<String> {
        Ok(self.column("SELECT console FROM endings WHERE id = ?", [id])?.concat())
    }

    /// Deletes an ending with its log.
    pub(crate) fn delete_ending(&self, id: &str) -> Result<()> {
        self.delete_endings("SELECT id FROM endings WHERE id = ?", [id]).map(drop)
    }

    /// Deletes up to a [`BATCH`] of the endings from before `time`, with their logs, and returns how many. An ending
    /// that is still to be [kept](Ending::kept_until) stays.
    pub(crate) fn delete_endings_before(&self, time: Timestamp) -> Result<usize> {
        self.delete_endings(
            "SELECT id FROM endings WHERE at < ? AND ifnull(ending ->> 'kept_until', 0) < ? LIMIT ?",
            params![nanoseconds(time), Timestamp::now().as_second(), BATCH],
        )
    }

    fn delete_endings(&self, query: &str, parameters: impl Params) -> Result<usize> {
        let ids = self.column(query, parameters)?;
        self.transaction(|| {
            for id in &ids {
                self.execute("DELETE FROM logs WHERE sandbox = ?", [id])?;
                self.execute("DELETE FROM endings WHERE id = ?", [id])?;
            }
            Ok(ids.len())
        })
    }

    /// Drops the final disks of the sandboxes that ended before `time`, and returns how many. A
    /// [disk to boot](Ending::disk_to_boot) stays as long as its ending does.
    pub(crate) fn drop_final_disks_before(&self, time: Timestamp) -> Result<usize> {
        let update = "UPDATE endings INDEXED BY endings_by_final_disk SET final_disk = NULL
            WHERE final_disk IS NOT NULL AND at < ?
              AND ending ->> 'reason' NOT IN ('guest_panic', 'guest_shutdown')
              AND NOT EXISTS (SELECT 1 FROM json_each(ending, '$.record.sandbox.volumes') WHERE value ->> 'write_back' = 'lost')";
        self.connection.execute(update, [nanoseconds(time)]).map_err(failed)
    }

    /// Whether any sandbox, living or ended, needs a snapshot.
    pub(crate) fn has_sandbox_with_snapshot(&self) -> Result<bool> {
        let query = "SELECT id FROM sandboxes UNION ALL
            SELECT id FROM endings WHERE durable IS NOT NULL OR final_disk IS NOT NULL LIMIT 1";
        Ok(!self.column(query, [])?.is_empty())
    }
}

fn restore_point_of(ending: &Ending) -> Option<String> {
    ending.record.restore_point.map(|point| point.snapshot.to_string())
}

fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().max(0).try_into().unwrap_or(i64::MAX)
}
