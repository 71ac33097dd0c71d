//! Records the end of a sandbox, and saves what can be saved of one whose VM has died.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use node_store::{Records, Snapshot, Snapshots};
use node_tasks::warn_if_failed;
use sandbox_model::{Cause, Ending, Record, RestorePoint, SandboxId, with_causes};
use template_builder::FinalDisks;
use vm_runtime::{Contents, Runtime};

use crate::error::Result;
use crate::metrics::EndingCounter;
use crate::mounts::Mounter;
use crate::origins::{IfUnflushed, Origins};

#[derive(Clone)]
pub(crate) struct Endings {
    /// For how long each ended sandbox's last disk is kept, if at all.
    pub(crate) keep_final_disk: Option<Duration>,
    pub(crate) records: Records,
    pub(crate) snapshots: Snapshots,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) origins: Origins,
    pub(crate) mounter: Arc<Mounter>,
    pub(crate) counter: EndingCounter,
}

/// An ending that is yet to be recorded.
pub(crate) struct PendingEnding {
    pub(crate) ending: Ending,
    /// Keeps the final disk from being freed until the ending, which names it, is in the database.
    _final_disk: Option<Snapshot>,
}

impl PendingEnding {
    pub(crate) fn new(record: Record, cause: Cause, final_disk: Option<Snapshot>) -> Self {
        let mut ending = Ending::new(record, cause);
        ending.final_disk = final_disk.as_ref().map(|disk| disk.id);
        Self { ending, _final_disk: final_disk }
    }
}

impl Endings {
    /// Moves a sandbox from the living to the ended, and counts it. `console` is its VM's last output.
    pub(crate) async fn record(&self, ending: &Ending, console: String) -> Result<()> {
        self.records.save_ending(ending.clone(), console).await?;
        self.counter.count(ending.reason);
        node_store::trace(&ending.log_entry());
        self.mounter.release(&ending.record.sandbox).await;
        Ok(())
    }

    /// Prepares the ending of a sandbox whose VM has died on a host that stayed up. `has_disk` says whether the VM's disk
    /// is still exported, and `salvaged` is its snapshot if that has been made. Whatever cannot be saved is logged, and
    /// does not hold up the end.
    pub(crate) async fn after_loss(
        &self,
        mut record: Record,
        cause: Cause,
        has_disk: bool,
        salvaged: Option<Snapshot>,
    ) -> PendingEnding {
        warn_if_failed("make a fork durable", self.secure_fork_point(&mut record).await);
        // Writes that have not reached their volume can still be fetched from the final disk.
        let wants_disk = self.keep_final_disk.is_some()
            || cause.reason.leaves_disk_to_boot()
            || record.sandbox.has_unsaved_writes();
        let mut final_disk = salvaged.filter(|_| wants_disk);
        if has_disk && wants_disk && final_disk.is_none() {
            final_disk = Box::pin(self.salvage_disk(&record))
                .await
                .inspect_err(warn_no_final_disk)
                .ok()
                .flatten();
        }
        PendingEnding::new(record, cause, final_disk)
    }

    /// A fork's child that is lost within moments has not made its [fork point](crate::policies::fork_point)
    /// durable yet. This does it now.
    async fn secure_fork_point(&self, record: &mut Record) -> Result<()> {
        let Some(placement) = &record.placement else { return Ok(()) };
        let origin = self.snapshots.get(placement.origin).await?;
        if let Some(origin) = origin.filter(|origin| record.started_from_newer_fork(origin)) {
            self.snapshots.sync(&origin).await?;
            record.restore_point = Some(RestorePoint::at_capture(&origin));
        }
        Ok(())
    }

    /// Makes a durable snapshot of the disk and the volumes that a dead VM has left.
    pub(crate) async fn salvage_disk(&self, record: &Record) -> Result<Option<Snapshot>> {
        let Some(placement) = &record.placement else { return Ok(None) };
        let Some(head) = self.snapshots.get(record.head).await? else { return Ok(None) };
        let contents =
            Contents { guest: record.guest_after(&head), lineage: record.lineage.clone() };
        let disk = self.runtime.salvage_disk(placement, &head, contents).await?;
        self.snapshots.sync(&disk).await?;
        Ok(Some(disk))
    }
}

pub(crate) fn warn_no_final_disk(error: &impl std::error::Error) {
    tracing::warn!(error = with_causes(error), "cannot keep the final disk");
}

#[async_trait]
impl FinalDisks for Endings {
    async fn find(&self, id: &str) -> template_builder::Result<Option<Snapshot>> {
        let Some(ending) = self.records.ending(&SandboxId::from(id)).await? else {
            return Ok(None);
        };
        let not_kept = || template_builder::Error::NoFinalDisk(id.to_owned());
        let mut disk = self
            .snapshots
            .get(ending.final_disk.ok_or_else(not_kept)?)
            .await?
            .ok_or_else(not_kept)?;
        // A sandbox that ended while paused may have left a snapshot with memory. Only its disk is wanted.
        if disk.has_memory() {
            let record = &ending.record;
            disk = self
                .origins
                .disk_only(&disk, record.sandbox.machine, record, IfUnflushed::LoseWrites)
                .await?;
        }
        self.snapshots.sync(&disk).await?;
        Ok(Some(disk))
    }
}
