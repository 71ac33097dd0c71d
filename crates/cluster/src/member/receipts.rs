//! Receipts, which record the outcomes of requests that have an idempotency key. They are stored in etcd, so
//! a repeated request may go to any node.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use orchestrator::Receipt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::error::{Error, Result};
use crate::etcd::{Etcd, Lease};
use crate::keys::{self, Registration};

const POLL: Duration = Duration::from_millis(100);
/// How long a repeated request waits for the first one to finish. SDKs allow a minute for a whole request.
const REPEAT_TIMEOUT: Duration = Duration::from_secs(50);
/// Receipts share etcd leases. The time that a receipt is kept is divided into this many intervals, and all
/// receipts of one interval use the same lease.
const SHARES: u32 = 24;
/// How many times a failed write of an outcome is retried, at intervals of a second.
const COMPLETE_TRIES: u32 = 600;

pub(super) struct Receipts {
    etcd: Etcd,
    kept_for: Duration,
    lease: Mutex<Option<(Lease, Instant)>>,
    /// The receipts of the requests that this node is running, by idempotency key.
    open: Mutex<HashMap<String, Open>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    receipt: Receipt,
    /// The node that runs the request.
    node: String,
    incarnation: u64,
    /// A random number that identifies this attempt at the request, since one node may get the same idempotency
    /// key several times.
    attempt: u64,
}

#[derive(Clone)]
struct Open {
    key: String,
    stored: Stored,
    lease: Lease,
}

impl Receipts {
    pub(super) fn new(etcd: Etcd, kept_for: Duration) -> Self {
        Self { etcd, kept_for, lease: Mutex::default(), open: Mutex::default() }
    }

    pub(super) async fn claim(
        &self,
        key: &str,
        digest: &str,
        node: &str,
        incarnation: u64,
    ) -> Result<Option<Receipt>> {
        let receipt = Receipt { digest: digest.to_owned(), outcome: None };
        let stored =
            Stored { receipt, node: node.to_owned(), incarnation, attempt: fastrand::u64(..) };
        let open = Open { key: keys::receipt(key), stored, lease: self.lease().await? };
        let claimed = self.insert_or_wait(&open).await;
        match &claimed {
            Ok(Some(_)) => {}
            Ok(None) => drop(self.open.lock().expect("not poisoned").insert(key.to_owned(), open)),
            Err(_) => {
                // The write may have succeeded despite the error, so remove the receipt in the background.
                // The shared lease may be what failed, so get a new one next time.
                *self.lease.lock().expect("not poisoned") = None;
                tokio::spawn(retry_write(self.etcd.clone(), open));
            }
        }
        claimed
    }

    /// If etcd has no receipt under `key`, writes `stored` there and returns `None`. Otherwise returns the
    /// existing receipt, after waiting for the outcome if the same request is still in progress. Fails if that
    /// wait exceeds `REPEAT_TIMEOUT`. The returned receipt may have no outcome, as when the node that ran the
    /// request is lost or has restarted.
    async fn insert_or_wait(&self, Open { key, stored, lease }: &Open) -> Result<Option<Receipt>> {
        let deadline = Instant::now() + REPEAT_TIMEOUT;
        while Instant::now() < deadline {
            if self
                .etcd
                .transaction()
                .if_absent(key)
                .put(key, stored, Some(*lease))
                .commit()
                .await?
            {
                return Ok(None);
            }
            while let Some(entry) = self.etcd.get(key).await?
                && Instant::now() < deadline
            {
                let earlier: Stored = entry.parse()?;
                if earlier.attempt == stored.attempt {
                    return Ok(None);
                }
                if earlier.receipt != stored.receipt || !self.is_in_progress(&earlier).await? {
                    return Ok(Some(earlier.receipt));
                }
                sleep(POLL).await;
            }
        }
        Err(Error::Unavailable(
            "the first request with this idempotency key is still under way".into(),
        ))
    }

    async fn is_in_progress(&self, earlier: &Stored) -> Result<bool> {
        let node = self.etcd.get(&keys::node(&earlier.node)).await?;
        let node: Option<Registration> = node.map(|entry| entry.parse()).transpose()?;
        Ok(node.is_some_and(|it| it.incarnation == earlier.incarnation))
    }

    pub(super) async fn complete(&self, key: &str, outcome: Option<String>) -> Result<()> {
        let Some(mut open) = self.open.lock().expect("not poisoned").remove(key) else {
            return Ok(());
        };
        open.stored.receipt.outcome = outcome;
        let written = write(&self.etcd, &open).await;
        if written.is_err() {
            tokio::spawn(retry_write(self.etcd.clone(), open));
        }
        written
    }

    async fn lease(&self) -> Result<Lease> {
        let share = (self.kept_for / SHARES).max(Duration::from_secs(1));
        let shared = *self.lease.lock().expect("not poisoned");
        if let Some((lease, _)) = shared.filter(|(_, since)| since.elapsed() < share) {
            return Ok(lease);
        }
        let asked = Instant::now();
        let lease = self.etcd.grant(self.kept_for + share).await?;
        *self.lease.lock().expect("not poisoned") = Some((lease, asked));
        Ok(lease)
    }
}

/// Writes a receipt's outcome to etcd, or deletes the receipt if it has no outcome. Does nothing if the
/// stored receipt belongs to another attempt.
async fn write(etcd: &Etcd, Open { key, stored, lease }: &Open) -> Result<()> {
    let Some(entry) = etcd.get(key).await? else { return Ok(()) };
    if entry.parse::<Stored>()?.attempt != stored.attempt {
        return Ok(());
    }
    let change = etcd.transaction().if_revision(key, entry.revision);
    let change = match stored.receipt.outcome {
        Some(_) => change.put(key, stored, Some(*lease)),
        None => change.delete(key),
    };
    change.commit().await.map(drop)
}

async fn retry_write(etcd: Etcd, open: Open) {
    for _ in 0..COMPLETE_TRIES {
        sleep(Duration::from_secs(1)).await;
        if write(&etcd, &open).await.is_ok() {
            return;
        }
    }
}
