//! Puts a writer's copies into their volumes when it ends.
//!
//! Every copy is uploaded before any volume is switched to its new content, so that a failure most likely changes nothing.
//! Between those two steps the record is marked. So if the sandbox then ends without a complete write-back, its ending
//! does not claim that the volumes have their old content.

use std::time::Duration;

use node_store::Snapshot;
use node_tasks::ShuttingDown;
use sandbox_model::{ErrorKind, Record, VolumeAccess, VolumeMount, WriteBack};
use tokio::time::timeout;

use super::SandboxActor;
use crate::error::Result;

/// How soon a writer whose VM has died tries again to write its volumes back.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

impl SandboxActor {
    /// Replaces each volume that the sandbox writes with its copy in `last_state`. `is_flushed` says whether those copies
    /// have all that the guest had written. Returns the sandbox's mounts, with the outcomes.
    pub(super) async fn write_back(
        &mut self,
        last_state: &Snapshot,
        is_flushed: bool,
    ) -> Result<Vec<VolumeMount>> {
        let store = self.deps.mounter.store.clone();
        let mut mounts = self.record.sandbox.volumes.clone();
        let mut uploads = Vec::new();
        for mount in mounts.iter_mut().filter(|it| it.access == VolumeAccess::Writer) {
            // Without a copy, it was rolled back while paused, to a state from before it had the volume.
            mount.write_back = Some(WriteBack::Saved);
            if let Some(copy) = last_state.volumes.iter().find(|copy| mount.matches(copy)) {
                let content = store.content_of(copy.stack.clone()).await?;
                uploads.push((mount, store.upload(content).await?));
            }
        }

        let mark = |record: &mut Record| record.sandbox.note_write_back(WriteBack::Interrupted);
        self.update(mark).await?;
        self.deps.records.sync().await?;

        for (mount, (content, _kept)) in uploads {
            if !store.write_back(&mount.volume, self.record.id(), &content).await? {
                // The sandbox was taken for lost, and is no longer the writer.
                mount.write_back = Some(WriteBack::Lost);
            } else if !is_flushed {
                mount.write_back = Some(WriteBack::Unflushed);
            }
        }
        Ok(mounts)
    }

    /// Writes back what a dead VM has left on its drives, and returns the snapshot of those if one could be made. This
    /// waits for a repository that is down and for a disk that is full, until a client asks to discard the writes.
    pub(super) async fn write_back_after_loss(&mut self) -> Result<Option<Snapshot>, ShuttingDown> {
        let mut salvaged = None;
        while !self.handle.is_discard_requested() {
            let Err(error) = self.salvage_and_write_back(&mut salvaged).await else {
                return Ok(salvaged);
            };
            tracing::warn!(
                error = error.with_causes(),
                "cannot write a lost sandbox's volumes back"
            );
            let may_pass = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::DiskFull);
            if !may_pass && !self.deps.tasks.is_closing() {
                return Ok(salvaged);
            }
            let wait = timeout(RETRY_INTERVAL, self.handle.discard_requested());
            let _ = self.deps.tasks.unless_closing(wait).await?;
        }
        self.record.sandbox.note_write_back(WriteBack::Discarded);
        Ok(salvaged)
    }

    /// `salvaged` keeps the snapshot of the dead VM's drives from one attempt to the next.
    async fn salvage_and_write_back(&mut self, salvaged: &mut Option<Snapshot>) -> Result<()> {
        if salvaged.is_none() {
            *salvaged = self.deps.endings.salvage_disk(&self.current_record()).await?;
        }
        if let Some(last_state) = salvaged {
            self.record.sandbox.volumes = self.write_back(last_state, false).await?;
        }
        Ok(())
    }
}
