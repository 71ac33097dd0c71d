//! Keeps an idle pause or a drain from breaking the requests that are open to a guest.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};
use tokio::time::{Instant, sleep, timeout};

/// While a gate waits to shut, new requests are held back for this long at a time.
const LONGEST_HOLD_BACK: Duration = Duration::from_secs(2);

/// Every request for a guest enters its gate. An idle pause or a drain first shuts the gate, which needs all open
/// requests to have finished. If they take too long, a drain goes ahead and breaks them.
#[derive(Default)]
pub(crate) struct RequestGate {
    lock: Arc<RwLock<()>>,
    finished_requests: AtomicU64,
}

/// Keeps a sandbox from being paused for idleness, until it is dropped.
pub struct InUse {
    gate: Arc<RequestGate>,
    _inside: OwnedRwLockReadGuard<()>,
}

/// Keeps a gate shut, until it is dropped.
pub(crate) type Shut<'a> = RwLockWriteGuard<'a, ()>;

impl RequestGate {
    /// Waits while the gate is shut.
    pub(crate) async fn enter(self: &Arc<Self>) -> InUse {
        InUse { _inside: Arc::clone(&self.lock).read_owned().await, gate: Arc::clone(self) }
    }

    /// How many requests have finished so far, or `None` if one is open now.
    pub(crate) fn finished_requests(&self) -> Option<u64> {
        let _shut = self.lock.try_write().ok()?;
        Some(self.finished_requests.load(Ordering::SeqCst))
    }

    /// Shuts the gate, unless a request has come since [`finished_requests`](Self::finished_requests) gave `count`.
    pub(crate) fn shut_if_unused_since(&self, count: u64) -> Option<Shut<'_>> {
        let shut = self.lock.try_write().ok()?;
        (self.finished_requests.load(Ordering::SeqCst) == count).then_some(shut)
    }

    /// Shuts the gate once all open requests have finished, if they do so within `grace`. New requests are
    /// let in now and then, because an open one may be waiting for them.
    pub(crate) async fn shut_within(&self, grace: Duration) -> Option<Shut<'_>> {
        let deadline = Instant::now() + grace;
        while Instant::now() < deadline {
            if let Ok(shut) = timeout(LONGEST_HOLD_BACK, self.lock.write()).await {
                return Some(shut);
            }
            sleep(LONGEST_HOLD_BACK / 2).await;
        }
        None
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.gate.finished_requests.fetch_add(1, Ordering::SeqCst);
    }
}

impl fmt::Debug for InUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("InUse")
    }
}
