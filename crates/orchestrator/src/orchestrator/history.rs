//! What can be asked of a node about the sandboxes that have ended.

use jiff::Timestamp;
use sandbox_model::{Ended, ExitReport, Resume, Sandbox, SandboxId};

use super::Orchestrator;
use crate::error::Result;

impl Orchestrator {
    /// Returns up to `count` ended sandboxes that are `wanted`, the latest first. To continue an earlier call, give
    /// the time and the id of its last sandbox as `after`.
    pub async fn ended(
        &self,
        after: Option<(Timestamp, SandboxId)>,
        count: usize,
        wanted: impl Fn(&Ended) -> bool,
    ) -> Result<Vec<Ended>> {
        self.0.history.list(after, count, wanted).await
    }

    /// Returns all that is known about how a sandbox ended.
    pub async fn exit_report(&self, id: &str) -> Result<ExitReport> {
        self.0.history.exit_report(&id.into()).await
    }

    /// Runs a sandbox that was lost, with its id and its tokens. It starts from the disk that its guest's reboot or
    /// panic left, or else from its last durable snapshot. What the sandbox did after
    /// [that moment](Ended::restore_point) is gone.
    pub async fn restore(&self, id: &str, how: Resume) -> Result<Sandbox> {
        let id = SandboxId::from(id);
        self.operate("restore", |parts| async move { parts.history.restore(&id, how).await }).await
    }

    /// Forgets a sandbox that has ended, with its log and all that was kept of its state.
    pub async fn forget(&self, id: &str) -> Result<()> {
        let id = SandboxId::from(id);
        self.run_to_end(|parts| async move { parts.history.forget(&id).await }).await
    }
}
