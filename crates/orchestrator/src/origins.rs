//! Chooses the snapshot that a sandbox's VM starts from, its *origin*.
//!
//! Usually that is the snapshot which the client named. But the origin is a new snapshot, with the named one's
//! disk and no memory, if the named one has no memory, if the machine is to have another size, or if the
//! client asks for a reboot.

use std::sync::Arc;

use node_store::{Logs, Snapshot, Snapshots};
use sandbox_model::{LogEntry, Record, with_causes};
use snapshot_repo::Manifest;
use vm_runtime::{Error, Result, Runtime};
use vmm::Machine;

/// What to do if a guest cannot move its last writes from its memory to its disk.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfUnflushed {
    Fail,
    /// Go on without those writes, as when the client asks for a reboot to rescue a hung guest.
    LoseWrites,
}

#[derive(Clone)]
pub(crate) struct Origins {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) snapshots: Snapshots,
    pub(crate) logs: Logs,
}

impl Origins {
    /// Returns the origin for starting the sandbox of `record` from `source`, as a `machine`.
    pub(crate) async fn choose(
        &self,
        source: &Snapshot,
        machine: Machine,
        record: &Record,
        reboot: bool,
    ) -> Result<Snapshot> {
        if reboot {
            self.disk_only(source, machine, record, IfUnflushed::LoseWrites).await
        } else if source.has_memory() && source.machine == machine {
            Ok(source.clone())
        } else {
            self.disk_only(source, machine, record, IfUnflushed::Fail).await
        }
    }

    /// Like [`choose`](Self::choose), at the size that the record has, and without a reboot.
    pub(crate) async fn for_copy(&self, source: &Snapshot, record: &Record) -> Result<Snapshot> {
        self.choose(source, record.sandbox.machine, record, false).await
    }

    /// Returns a new snapshot that boots the disk of `source` as a `machine`.
    pub(crate) async fn disk_only(
        &self,
        source: &Snapshot,
        machine: Machine,
        record: &Record,
        if_unflushed: IfUnflushed,
    ) -> Result<Snapshot> {
        let flushed = self.flushed(source, record, if_unflushed).await?;
        let provenance = self.runtime.provenance().clone();
        let mut manifest =
            Manifest::new(machine, flushed.disk_size, source.guest_to_inherit(), provenance);
        manifest.parent = Some(source.id);
        manifest.disk.clone_from(&flushed.disk);
        manifest.volumes.clone_from(&flushed.volumes);
        manifest.flushed = true;
        manifest.lineage.clone_from(&record.lineage);
        Ok(self.snapshots.add(manifest).await?)
    }

    /// Returns a snapshot whose disk has all that the guest of `source` had written. If the guest cannot flush and
    /// `if_unflushed` is `LoseWrites`, this logs a warning and returns `source` as it is.
    pub(crate) async fn flushed(
        &self,
        source: &Snapshot,
        record: &Record,
        if_unflushed: IfUnflushed,
    ) -> Result<Snapshot> {
        match self.runtime.flush_snapshot(source, record.identity(&source.guest)).await {
            Err(Error::Unflushed(cause)) if if_unflushed == IfUnflushed::LoseWrites => {
                let entry = LogEntry::lifecycle(
                    "going on without the writes that the guest still held in memory",
                );
                self.logs
                    .add(record.id(), entry.with("error", with_causes(&cause)).warning())
                    .await;
                Ok(source.clone())
            }
            outcome => outcome,
        }
    }
}
