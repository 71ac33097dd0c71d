//! The tasks of one node, and its shutdown.

use futures_util::FutureExt;
use tokio::task::JoinError;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

/// The node takes no more work.
#[derive(Debug, thiserror::Error)]
#[error("the node is shutting down")]
pub struct ShuttingDown;

/// Runs all work that changes a node's state, so that a shutdown can wait for it. Clones share the same tasks.
#[derive(Clone, Default)]
pub struct Tasks {
    tracker: TaskTracker,
    closing: CancellationToken,
}

impl Tasks {
    /// Runs `work` to its end even if the caller stops waiting, as it does when a client hangs up. Refuses
    /// new work once the node is shutting down.
    pub async fn run_to_end<T, E>(
        &self,
        work: impl Future<Output = Result<T, E>> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<ShuttingDown> + Send + 'static,
    {
        if self.is_closing() {
            return Err(ShuttingDown.into());
        }
        self.start(work).await
    }

    /// Starts `work` now, in the caller's span, and returns a future of its result. Dropping that future does not stop
    /// the work. Unlike `run_to_end`, this starts the work even during a shutdown.
    pub fn start<T, E, F>(&self, work: F) -> impl Future<Output = Result<T, E>> + use<T, E, F>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: From<ShuttingDown> + Send + 'static,
    {
        self.tracker.spawn(work.in_current_span()).map(flatten)
    }

    /// Starts work whose result nobody needs. A shutdown waits for it.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(work);
    }

    /// Starts work that a shutdown cancels, at any of its `await`s.
    pub fn spawn_until_closing(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.closing.clone().run_until_cancelled_owned(Box::pin(work)));
    }

    /// Runs `work` on a thread that may block.
    pub async fn blocking<T, E>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<ShuttingDown> + Send + 'static,
    {
        flatten(self.tracker.spawn_blocking(work).await)
    }

    /// Awaits `work`, but cancels it if the node begins to shut down.
    pub async fn unless_closing<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, ShuttingDown> {
        self.closing.run_until_cancelled(work).await.ok_or(ShuttingDown)
    }

    /// The token that is cancelled when the node begins to shut down.
    pub fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    /// Whether the node has begun to shut down.
    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    /// Waits until every task has ended. Cancel [`closing`](Self::closing) first.
    pub async fn wait(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// Passes a task's panic on to whoever waits for it. A task is cancelled only when the async runtime ends.
fn flatten<T, E: From<ShuttingDown>>(joined: Result<Result<T, E>, JoinError>) -> Result<T, E> {
    joined.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(ShuttingDown.into()),
    })
}
