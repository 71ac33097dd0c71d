//! The receipts of [repeatable requests](crate::once).

use jiff::{SignedDuration, Timestamp};
use rusqlite::{OptionalExtension, Row, params};

use super::{Database, failed};
use crate::cluster::Receipt;
use crate::error::Result;

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);

impl Database {
    /// Gives the receipt for `key`, or else writes one.
    pub(crate) fn claim(&self, key: &str, digest: &str) -> Result<Option<Receipt>> {
        let now = Timestamp::now().as_second();
        self.execute("DELETE FROM receipts WHERE created_at < ?", [now - KEPT_FOR.as_secs()])?;
        let read = |row: &Row| Ok(Receipt { digest: row.get(0)?, outcome: row.get(1)? });
        let query = "SELECT digest, outcome FROM receipts WHERE key = ?";
        let earlier = self.connection.query_row(query, [key], read).optional().map_err(failed)?;
        if earlier.is_none() {
            self.execute("INSERT INTO receipts VALUES (?, ?, NULL, ?)", params![key, digest, now])?;
        }
        Ok(earlier)
    }

    /// Completes a receipt. Without an outcome, it frees the key.
    pub(crate) fn settle(&self, key: &str, outcome: Option<String>) -> Result<()> {
        match outcome {
            Some(outcome) => {
                self.execute("UPDATE receipts SET outcome = ? WHERE key = ?", [&outcome, key])
            }
            None => self.execute("DELETE FROM receipts WHERE key = ?", [key]),
        }
    }
}
