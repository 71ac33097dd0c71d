//! Takes turns at starting VMs, so that a burst does not slow each start past its deadline.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::admission::Seat;

/// A guest that has not answered by then may never, and keeps nobody else waiting any longer.
const LONGEST_TURN: Duration = Duration::from_secs(10);

/// How long a guest may take to answer. It allows for a boot in an emulator on a busy host.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Turns(Arc<Semaphore>);

/// Leave to start one VM.
pub(crate) struct Turn {
    _permit: OwnedSemaphorePermit,
    /// It goes to the VM, if that is a sandbox's.
    pub(crate) seat: Option<Seat>,
    /// Cancelled if the VM is no longer wanted.
    pub(crate) abandoned: CancellationToken,
    /// How long its guest may take to answer.
    pub(crate) patience: Duration,
}

impl Turns {
    pub(crate) fn new(count: usize) -> Self {
        Self(Semaphore::new(count).into())
    }

    /// Turns are given in order. So whoever needs many should ask for one at a time.
    pub(crate) async fn next(&self) -> Turn {
        Turn::new(Arc::clone(&self.0).acquire_owned().await.expect("it is never closed"))
    }

    /// One that nobody waits for.
    pub(crate) fn free_one(&self) -> Option<Turn> {
        Arc::clone(&self.0).try_acquire_owned().ok().map(Turn::new)
    }
}

impl Turn {
    fn new(permit: OwnedSemaphorePermit) -> Self {
        Self {
            _permit: permit,
            seat: None,
            abandoned: CancellationToken::new(),
            patience: PATIENCE,
        }
    }

    /// Spends the turn on `wait`, which may go on without it. `None` means abandoned.
    pub(crate) async fn spend<T>(self, wait: impl Future<Output = T>) -> Option<T> {
        let mut wait = std::pin::pin!(self.abandoned.clone().run_until_cancelled_owned(wait));
        if let Ok(outcome) = timeout(LONGEST_TURN, &mut wait).await {
            return outcome;
        }
        drop(self);
        wait.await
    }
}
