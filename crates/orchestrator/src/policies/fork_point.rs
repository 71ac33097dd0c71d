//! Makes the snapshot that a child was forked from, its *fork point*, the child's restore point.
//!
//! A fork does not wait for a sync to disk, so a child starts with its parent's restore point. The fork point is synced
//! a moment later, or as soon as the child is lost.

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

/// Keeps the sync out of the way of the children's starts. If a child's VM ends sooner, this task does not sync.
const DELAY: Duration = Duration::from_secs(2);

/// After a short delay, syncs `fork_point` and makes it the child's restore point. `vm` is the child's first VM, which
/// started from that snapshot.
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
