//! The receipts of repeatable requests. They are in etcd, so a repeat may come to any node.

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
/// For how long a repeat waits for the first request. SDKs give a whole request a minute.
const PATIENCE: Duration = Duration::from_secs(50);
/// Receipts share a lease for this part of the time that they are kept.
const SHARES: u32 = 24;
/// How often, a second apart, an outcome is written again while etcd fails.
const SETTLE_TRIES: u32 = 600;

pub(super) struct Receipts {
    etcd: Etcd,
    kept_for: Duration,
    lease: Mutex<Option<(Lease, Instant)>>,
    /// Those that this node works under, by key.
    open: Mutex<HashMap<String, Open>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    receipt: Receipt,
    /// Whose work it is.
    node: String,
    incarnation: u64,
    /// Tells one try from another of the same node.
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
        let claimed = self.await_turn(&open).await;
        match &claimed {
            Ok(Some(_)) => {}
            Ok(None) => drop(self.open.lock().expect("not poisoned").insert(key.to_owned(), open)),
            Err(_) => {
                // The write may have gone through, and the lease may be what failed.
                *self.lease.lock().expect("not poisoned") = None;
                tokio::spawn(insist(self.etcd.clone(), open));
            }
        }
        claimed
    }

    async fn await_turn(&self, Open { key, stored, lease }: &Open) -> Result<Option<Receipt>> {
        let deadline = Instant::now() + PATIENCE;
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
            while let Some(entry) = self.etcd.get(key).await?.filter(|_| Instant::now() < deadline)
            {
                let earlier: Stored = entry.parse()?;
                if earlier.attempt == stored.attempt {
                    return Ok(None);
                }
                if earlier.receipt != stored.receipt || !self.is_at_work(&earlier).await? {
                    return Ok(Some(earlier.receipt));
                }
                sleep(POLL).await;
            }
        }
        Err(Error::Unavailable(
            "the first request with this idempotency key is still under way".into(),
        ))
    }

    async fn is_at_work(&self, earlier: &Stored) -> Result<bool> {
        let node = self.etcd.get(&keys::node(&earlier.node)).await?;
        let node: Option<Registration> = node.map(|entry| entry.parse()).transpose()?;
        Ok(node.is_some_and(|it| it.incarnation == earlier.incarnation))
    }

    pub(super) async fn settle(&self, key: &str, outcome: Option<String>) -> Result<()> {
        let Some(mut open) = self.open.lock().expect("not poisoned").remove(key) else {
            return Ok(());
        };
        open.stored.receipt.outcome = outcome;
        let written = write(&self.etcd, &open).await;
        if written.is_err() {
            tokio::spawn(insist(self.etcd.clone(), open));
        }
        written
    }

    async fn lease(&self) -> Result<Lease> {
        let share = (self.kept_for / SHARES).max(Duration::from_secs(1));
        let shared = *self.lease.lock().expect("not poisoned");
        if let Some((lease, _)) = shared.filter(|(_, since)| since.elapsed() < share) {
            return Ok(lease);
        }
        let (asked, lease) = (Instant::now(), self.etcd.grant(self.kept_for + share).await?);
        *self.lease.lock().expect("not poisoned") = Some((lease, asked));
        Ok(lease)
    }
}

/// Gives a receipt its outcome, or with none removes it, unless it is another try's.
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

async fn insist(etcd: Etcd, open: Open) {
    for _ in 0..SETTLE_TRIES {
        sleep(Duration::from_secs(1)).await;
        if write(&etcd, &open).await.is_ok() {
            return;
        }
    }
}
