//! The receipts of requests that carry an idempotency key, on a node that is in no cluster.

use jiff::{SignedDuration, Timestamp};
use rusqlite::{OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use crate::database::{Database, DatabaseThread};
use crate::error::{Result, failed};

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);

/// The record of a request that carries an idempotency key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// A hash of the request, to distinguish a retry from a different request that reuses the key.
    pub digest: String,
    /// The answer, once the request has succeeded.
    pub outcome: Option<String>,
}

/// The receipts in this node's database.
#[derive(Clone)]
pub struct LocalReceipts(pub(crate) DatabaseThread);

impl LocalReceipts {
    /// Returns the receipt for `key`. If there is none, writes one without an outcome and returns `None`. A receipt
    /// expires a day after it was first written.
    pub async fn get_or_insert(&self, key: String, digest: String) -> Result<Option<Receipt>> {
        let job = move |db: &Database| {
            let now = Timestamp::now().as_second();
            db.execute("DELETE FROM receipts WHERE created_at < ?", [now - KEPT_FOR.as_secs()])?;
            let parse = |row: &Row| Ok(Receipt { digest: row.get(0)?, outcome: row.get(1)? });
            let query = "SELECT digest, outcome FROM receipts WHERE key = ?";
            let earlier =
                db.connection.query_row(query, [&key], parse).optional().map_err(failed)?;
            if earlier.is_none() {
                db.execute(
                    "INSERT INTO receipts VALUES (?, ?, NULL, ?)",
                    params![key, digest, now],
                )?;
            }
            Ok(earlier)
        };
        self.0.call(job).await
    }

    /// Gives a receipt its outcome. With `None`, deletes the receipt, so that the key can be used again.
    pub async fn complete(&self, key: String, outcome: Option<String>) -> Result<()> {
        let job = move |db: &Database| match outcome {
            Some(outcome) => {
                db.execute("UPDATE receipts SET outcome = ? WHERE key = ?", [outcome, key])
            }
            None => db.execute("DELETE FROM receipts WHERE key = ?", [key]),
        };
        self.0.call(job).await
    }
}
