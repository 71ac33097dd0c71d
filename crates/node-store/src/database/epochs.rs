//! The table of which epochs (versions of a sandbox's record) this node has written to the repository. A row
//! outlasts its sandbox, until the sandbox has been removed from the repository too.

use rusqlite::{OptionalExtension, Row, params};

use super::Database;
use crate::error::{Result, failed};

/// How far this node has got with uploading a sandbox's record. An epoch is a version number of that record.
#[derive(Clone, Copy, Default)]
pub struct Epochs {
    /// The highest epoch whose upload has begun. The repository may have it.
    pub begun: u64,
    /// The highest epoch whose upload has finished, or 0 if none has.
    pub finished: u64,
}

impl Database {
    pub(crate) fn epochs(&self, id: &str) -> Result<Option<Epochs>> {
        let query = "SELECT begun, finished FROM published WHERE sandbox = ?";
        let parse = |row: &Row| {
            let epoch = |column| row.get(column).map(i64::cast_unsigned);
            Ok(Epochs { begun: epoch(0)?, finished: epoch(1)? })
        };
        self.connection.query_row(query, [id], parse).optional().map_err(failed)
    }

    pub(crate) fn put_epochs(&self, id: &str, Epochs { begun, finished }: Epochs) -> Result<()> {
        let row = params![id, begun.cast_signed(), finished.cast_signed()];
        self.execute("INSERT OR REPLACE INTO published VALUES (?, ?, ?)", row)
    }

    /// Deletes a sandbox's row, but only if `begun` is still the last epoch whose upload has begun.
    pub(crate) fn delete_epochs(&self, id: &str, begun: u64) -> Result<()> {
        self.execute(
            "DELETE FROM published WHERE sandbox = ? AND begun = ?",
            params![id, begun.cast_signed()],
        )
    }

    /// The sandboxes that are no longer living here, and may still be in the repository.
    pub(crate) fn published_and_gone(&self) -> Result<Vec<String>> {
        self.column(
            "SELECT sandbox FROM published WHERE sandbox NOT IN (SELECT id FROM sandboxes)",
            [],
        )
    }
}
