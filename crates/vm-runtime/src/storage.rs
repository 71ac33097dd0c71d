//! The storage process, which serves every VM's disk and memory, and which may die and be replaced.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use node_tasks::lock;
use snapshot_repo::SnapshotId;
use tokio_util::sync::CancellationToken;

use crate::disks::Disk;

/// A client of the storage process that also tracks whether the process is alive. Clones share that state.
///
/// A VM's root disk is exported under its slot's id. The files that its memory is mapped from are known together
/// by its snapshot's id.
#[derive(Clone)]
pub struct StorageProcess {
    pub(crate) client: storaged::Client,
    died: Arc<Mutex<CancellationToken>>,
}

impl StorageProcess {
    pub(crate) fn new(client: storaged::Client) -> Self {
        Self { client, died: Arc::default() }
    }

    /// Notes that the process has died. Every running VM is lost.
    pub fn note_death(&self) {
        lock(&self.died).cancel();
    }

    /// Notes that a new process has taken its place.
    pub fn note_restart(&self) {
        *lock(&self.died) = CancellationToken::new();
    }

    /// Returns the token that is cancelled when the present process dies.
    pub(crate) fn died(&self) -> CancellationToken {
        lock(&self.died).clone()
    }

    /// Returns why I/O last failed on a disk of the slot at `slot_dir`, or else on the memory of `origin`. That memory
    /// outlasts its VMs, so an error there counts only if it has happened `since` then.
    pub(crate) async fn fault(
        &self,
        slot_dir: &Path,
        origin: SnapshotId,
        since: SystemTime,
    ) -> Option<storaged::Fault> {
        for disk in Disk::all_in(slot_dir) {
            if let of_disk @ Some(_) = self.client.fault(&disk.export).await.ok()? {
                return of_disk;
            }
        }
        let of_memory = self.client.fault(&origin.to_string()).await.ok()?;
        of_memory.filter(|fault| fault.at.is_none_or(|at| at >= since))
    }
}
