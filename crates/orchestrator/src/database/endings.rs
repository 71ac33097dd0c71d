//! The sandboxes that have [ended](crate::ending). An id is here or among the living, never both.

use jiff::Timestamp;
use rusqlite::{Params, params};

use super::{Database, failed};
use crate::ending::Ending;
use crate::error::Result;

/// How many are read or forgotten at a time, while everything else waits for the database.
pub(crate) const BATCH: u32 = 256;

impl Database {
    /// Moves a sandbox from the living to the ended.
    pub(crate) fn put_ending(&self, ending: &Ending, console: &str) -> Result<()> {
        let (id, json) = (&ending.record.sandbox.id, serde_json::to_string(ending));
        let durable = ending.record.durable.map(|it| it.snapshot.to_string());
        let disk = ending.final_disk.map(|id| id.to_string());
        let row = params![id, nanos(ending.at), json.map_err(failed)?, console, durable, disk];
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        self.append_to_log(id, &ending.entry(), false)?;
        self.execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
        self.execute("INSERT INTO endings VALUES (?, ?, ?, ?, ?, ?)", row)?;
        transaction.commit().map_err(failed)
    }

    /// Changes what a restore goes back to.
    pub(crate) fn put_restore_point(&self, ending: &Ending) -> Result<()> {
        let json = serde_json::to_string(ending).map_err(failed)?;
        let durable = ending.record.durable.map(|it| it.snapshot.to_string());
        let update = "UPDATE endings SET ending = ?, durable = ? WHERE id = ?";
        self.execute(update, params![json, durable, ending.record.sandbox.id]).map(drop)
    }

    pub(crate) fn ending(&self, id: &str) -> Result<Option<Ending>> {
        Ok(self.endings("WHERE id = ?", [id])?.pop())
    }

    /// The next [`BATCH`], newest first, after the one that ended `at` that time with that `id`.
    pub(crate) fn endings_before(&self, at: Timestamp, id: &str) -> Result<Vec<Ending>> {
        let clause = "WHERE (at, id) < (?, ?) ORDER BY at DESC, id DESC LIMIT ?";
        self.endings(clause, params![nanos(at), id, BATCH])
    }

    fn endings(&self, clause: &str, parameters: impl Params) -> Result<Vec<Ending>> {
        let query = format!("SELECT ending, final_disk FROM endings {clause}");
        let mut statement = self.connection.prepare(&query).map_err(failed)?;
        let rows = statement.query_map(parameters, |row| row.try_into()).map_err(failed)?;
        let ending = |row: rusqlite::Result<(String, Option<String>)>| {
            let (json, disk) = row.map_err(failed)?;
            let final_disk = disk.map(|id| id.parse()).transpose().map_err(failed)?;
            Ok(Ending { final_disk, ..serde_json::from_str(&json).map_err(failed)? })
        };
        rows.map(ending).collect()
    }

    pub(crate) fn console(&self, id: &str) -> Result<String> {
        Ok(self.column("SELECT console FROM endings WHERE id = ?", [id])?.concat())
    }

    /// Forgets an ending with its log, and says whether there was one.
    pub(crate) fn delete_ending(&self, id: &str) -> Result<bool> {
        Ok(self.delete_endings("SELECT id FROM endings WHERE id = ?", [id])? > 0)
    }

    /// Forgets up to a [`BATCH`], and says how many. Those that are [kept](Ending::kept_until) stay.
    pub(crate) fn delete_endings_before(&self, time: Timestamp) -> Result<usize> {
        self.delete_endings(
            "SELECT id FROM endings WHERE at < ? AND ifnull(ending ->> 'kept_until', 0) < ? LIMIT ?",
            params![nanos(time), Timestamp::now().as_second(), BATCH],
        )
    }

    fn delete_endings(&self, query: &str, parameters: impl Params) -> Result<usize> {
        let ids = self.column(query, parameters)?;
        let transaction = self.connection.unchecked_transaction().map_err(failed)?;
        for id in &ids {
            self.execute("DELETE FROM logs WHERE sandbox = ?", [id])?;
            self.execute("DELETE FROM endings WHERE id = ?", [id])?;
        }
        transaction.commit().map_err(failed).map(|()| ids.len())
    }

    /// Says how many there were. A [disk to boot](Ending::disk_to_boot) stays for as long as its ending.
    pub(crate) fn drop_final_disks_before(&self, time: Timestamp) -> Result<usize> {
        let update = "UPDATE endings INDEXED BY endings_by_final_disk SET final_disk = NULL
            WHERE final_disk IS NOT NULL AND at < ?
              AND ending ->> 'reason' NOT IN ('guest_panic', 'guest_shutdown')";
        self.connection.execute(update, [nanos(time)]).map_err(failed)
    }

    /// Whether any sandbox that has ended keeps a snapshot.
    pub(crate) fn endings_keep_snapshots(&self) -> Result<bool> {
        let query =
            "SELECT id FROM endings WHERE durable IS NOT NULL OR final_disk IS NOT NULL LIMIT 1";
        Ok(!self.column(query, [])?.is_empty())
    }
}

fn nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().max(0).try_into().unwrap_or(i64::MAX)
}
