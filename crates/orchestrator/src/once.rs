//! Requests that may be sent again, but must take effect only once.
//!
//! A receipt is written before the work starts, gets the outcome when that succeeds, and is removed
//! when it fails. So a receipt without an outcome, that nobody is working on, tells of a crash.
//! A cluster keeps the receipts of all its nodes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use sha2::{Digest, Sha256};

use crate::cluster::Receipt;
use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;

/// A lock for each key that is in use right now.
#[derive(Default)]
pub(crate) struct Keys(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Keys {
    pub(crate) async fn lock(&self, key: &str) -> tokio::sync::OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock().expect("not poisoned");
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(key.to_owned(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

pub(crate) fn digest(request: &[u8]) -> String {
    hex::encode(Sha256::digest(request))
}

pub(crate) async fn once(
    node: Arc<Node>,
    key: String,
    digest: String,
    work: impl Future<Output = Result<String>>,
) -> Result<String> {
    let _only_one = node.keys.lock(&key).await;
    match claim(&node, key.clone(), digest.clone()).await? {
        Some(earlier) if earlier.digest != digest => return Err(Error::KeyReused(key)),
        Some(Receipt { outcome, .. }) => return outcome.ok_or(Error::OutcomeUnknown(key)),
        None => {}
    }
    let result = work.await;
    let outcome = result.as_ref().ok().cloned();
    warn_if_failed("record a request's outcome", settle(&node, key, outcome).await);
    result
}

async fn claim(node: &Arc<Node>, key: String, digest: String) -> Result<Option<Receipt>> {
    match node.cluster() {
        Some(cluster) => {
            let claimed = node.closing.run_until_cancelled(cluster.claim_key(&key, &digest)).await;
            claimed.ok_or(Error::ShuttingDown)?
        }
        None => node.blocking(move |node| node.store.database(|db| db.claim(&key, &digest))).await,
    }
}

async fn settle(node: &Arc<Node>, key: String, outcome: Option<String>) -> Result<()> {
    match node.cluster() {
        Some(cluster) => cluster.settle_key(&key, outcome).await,
        None => node.blocking(move |node| node.store.database(|db| db.settle(&key, outcome))).await,
    }
}
