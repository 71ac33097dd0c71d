//! Limits how many VMs start at a time, so that a burst does not slow every start past its deadline.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use node_tasks::Timings;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// A start gives up its permit after this long. A guest that has not answered by then may never, and should
/// not keep others waiting.
const LONGEST_HOLD: Duration = Duration::from_secs(10);

/// The queue for starting VMs. Clones share it.
#[derive(Clone)]
pub struct StartPermits {
    semaphore: Arc<Semaphore>,
    timings: Timings,
}

/// Permission to start one VM.
pub struct StartPermit {
    _permit: OwnedSemaphorePermit,
}

impl StartPermits {
    /// Lets `count` VMs start at a time.
    pub fn new(count: usize, timings: Timings) -> Self {
        Self { semaphore: Arc::new(Semaphore::new(count)), timings }
    }

    /// Waits for a permit. Permits are given in the order of asking, so a caller that needs many should ask
    /// for one at a time, to let other callers in between.
    pub async fn acquire(&self) -> StartPermit {
        let permit = self.timings.step("queue", Arc::clone(&self.semaphore).acquire_owned()).await;
        StartPermit { _permit: permit.expect("the semaphore is never closed") }
    }

    /// Takes a permit if one is free right now. It never gets ahead of a caller that is waiting.
    pub(crate) fn try_acquire(&self) -> Option<StartPermit> {
        let permit = Arc::clone(&self.semaphore).try_acquire_owned().ok()?;
        Some(StartPermit { _permit: permit })
    }
}

impl StartPermit {
    /// Awaits `wait` to its end. The permit is given back then, or after `LONGEST_HOLD` if that comes first.
    pub(crate) async fn hold_during<T>(self, wait: impl Future<Output = T>) -> T {
        let mut wait = pin!(wait);
        if let Ok(outcome) = timeout(LONGEST_HOLD, &mut wait).await {
            return outcome;
        }
        drop(self);
        wait.await
    }
}
