//! Makes the snapshot that a child was forked from, its *fork point*, the child's restore point.
//!
//! A fork waits for no disk, so a child starts with its parent's restore point. The fork point is synced a moment
//! later, or as soon as the child is lost.

use std::sync::Arc;
use std::time::Duration;

use node_store::Snapshots;
use node_tasks::warn_if_failed;
use sandbox_model::RestorePoint;
use snapshot_repo::SnapshotId;
use tokio::time::sleep;
use vm_runtime::VmHandle;

use crate::error::Result;
use crate::handle::SandboxHandle;

/// Keeps the sync out of the way of the children's starts. A child that ends sooner causes no sync.
const DELAY: Duration = Duration::from_secs(2);

/// `vm` is the child's first VM, and `fork_point` is the snapshot that it started from.
pub(crate) async fn secure_soon(
    child: SandboxHandle,
    vm: Arc<dyn VmHandle>,
    fork_point: SnapshotId,
    snapshots: Snapshots,
) {
    if vm.ended().run_until_cancelled(sleep(DELAY)).await.is_some() {
        warn_if_failed("make a fork durable", secure(&child, fork_point, &snapshots).await);
    }
}

async fn secure(
    child: &SandboxHandle,
    fork_point: SnapshotId,
    snapshots: &Snapshots,
) -> Result<()> {
    let Some(snapshot) = snapshots.get(fork_point).await? else { return Ok(()) };
    snapshots.sync(&snapshot).await?;
    match child.note_restore_point(None, RestorePoint::at_capture(&snapshot)).await {
        Err(error) if error.is_gone() => Ok(()),
        outcome => outcome,
    }
}
