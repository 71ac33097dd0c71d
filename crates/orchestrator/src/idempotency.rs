//! Requests that may be sent again, but must take effect only once.
//!
//! A receipt is written before the work starts. It gets the outcome if the work succeeds, and is deleted if the work
//! fails. So a receipt that has no outcome, and that nobody is working on, means that a server crashed.

use std::sync::Arc;

use node_tasks::{KeyedMutex, Tasks, warn_if_failed};
use sha2::{Digest, Sha256};

use crate::cluster::ReceiptStore;
use crate::error::{Error, Result};

pub(crate) struct Idempotency {
    /// Held for a key while its request is under way.
    pub(crate) in_progress: KeyedMutex,
    pub(crate) receipts: Arc<dyn ReceiptStore>,
    pub(crate) tasks: Tasks,
}

/// A hash of a request, to distinguish a retry from a different request that reuses the key.
pub(crate) fn digest_of(request: &[u8]) -> String {
    hex::encode(Sha256::digest(request))
}

impl Idempotency {
    /// Does `work` unless it has succeeded under `key` before, and returns its outcome.
    pub(crate) async fn run(
        &self,
        key: String,
        digest: String,
        work: impl Future<Output = Result<String>>,
    ) -> Result<String> {
        let _only_request = self.in_progress.lock(&key).await;
        let earlier = self.receipts.get_or_insert(&key, &digest);
        let earlier = if self.receipts.may_wait() {
            self.tasks.unless_closing(earlier).await??
        } else {
            earlier.await?
        };
        match earlier {
            Some(earlier) if earlier.digest != digest => return Err(Error::KeyReused(key)),
            Some(earlier) => return earlier.outcome.ok_or(Error::OutcomeUnknown(key)),
            None => {}
        }
        let result = work.await;
        warn_if_failed(
            "record a request's outcome",
            self.receipts.complete(&key, result.as_ref().ok().cloned()).await,
        );
        result
    }
}
