//! A background task that serves a namespace.

use tokio::sync::watch;

/// Dropping it stops the task soon after.
#[derive(Debug)]
pub(crate) struct Task {
    /// Sending on this channel, or dropping it, stops the task. The task keeps its receiver until it has dropped
    /// its work, which lets `stop()` wait for that.
    stop: watch::Sender<()>,
}

impl Task {
    pub(crate) fn spawn(work: impl Future + Send + 'static) -> Self {
        let (stop, mut stopped) = watch::channel(());
        tokio::spawn(async move {
            tokio::select! {
                _ = work => {}
                _ = stopped.changed() => {}
            }
        });
        Self { stop }
    }

    /// Returns once the work has been dropped, and with it the sockets that it owns.
    pub(crate) async fn stop(&self) {
        self.stop.send_replace(());
        self.stop.closed().await;
    }
}
