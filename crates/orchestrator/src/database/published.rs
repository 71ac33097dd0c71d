//! Which epochs of each sandbox this node has [written to the repository](crate::publish). A row
//! outlasts its sandbox, until those are removed.

use rusqlite::{OptionalExtension, params};

use super::{Database, failed};
use crate::error::Result;

#[derive(Clone, Copy, Default)]
pub(crate) struct Epochs {
    /// The highest that may be there.
    pub(crate) begun: u64,
    /// The highest that is.
    pub(crate) finished: u64,
}

impl Database {
    pub(crate) fn epochs(&self, id: &str) -> Result<Option<Epochs>> {
        let query = "SELECT begun, finished FROM published WHERE sandbox = ?";
        let row =
            self.connection.query_row(query, [id], |row| Ok([row.get::<_, i64>(0)?, row.get(1)?]));
        let epochs = row.optional().map_err(failed)?.map(|row| row.map(i64::cast_unsigned));
        Ok(epochs.map(|[begun, finished]| Epochs { begun, finished }))
    }

    pub(crate) fn put_epochs(&self, id: &str, Epochs { begun, finished }: Epochs) -> Result<()> {
        let row = params![id, begun.cast_signed(), finished.cast_signed()];
        self.execute("INSERT OR REPLACE INTO published VALUES (?, ?, ?)", row)
    }

    /// Unless a later one than `begun` has begun.
    pub(crate) fn delete_epochs(&self, id: &str, begun: u64) -> Result<()> {
        let row = params![id, begun.cast_signed()];
        self.execute("DELETE FROM published WHERE sandbox = ? AND begun = ?", row)
    }

    /// The sandboxes that have ended, and may still be in the repository.
    pub(crate) fn published_and_ended(&self) -> Result<Vec<String>> {
        self.column(
            "SELECT sandbox FROM published WHERE sandbox NOT IN (SELECT id FROM sandboxes)",
            [],
        )
    }
}
