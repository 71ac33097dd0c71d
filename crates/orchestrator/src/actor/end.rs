//! Ends a sandbox, running or paused. The evidence for its exit report is gathered first, while the VM still exists.

use std::time::Duration;

use node_store::Snapshot;
use node_tasks::{ShuttingDown, warn_if_failed};
use sandbox_model::{Cause, Reason, Record, Scope, WriteBack};
use tokio::time::{sleep, timeout};
use vm_runtime::{AfterCapture, Remains};

use super::{RETRY_INTERVAL, SandboxActor};
use crate::endings::{PendingEnding, warn_no_final_disk};
use crate::error::Result;
use crate::handle::Departure;
use crate::origins::IfUnflushed;

/// How long a kill waits for the guest to report its last commands.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a sandbox that is killed or has timed out gets to flush its disks, if any of them is to be kept.
const LAST_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

impl SandboxActor {
    /// Ends a sandbox that is paused, or whose VM is alive. If this fails, the sandbox goes on as it was.
    pub(super) async fn end(&mut self, reason: Reason) -> Result<()> {
        self.try_to_end(reason).await.inspect_err(|_| self.handle.reset_kill_request())
    }

    async fn try_to_end(&mut self, reason: Reason) -> Result<()> {
        // Renewing the claim marks the repository's copy as outdated. Otherwise the loss of this node could bring the
        // sandbox back from there, as paused.
        if self.record.is_publishable() {
            self.renew_claim(&mut self.record.clone()).await?;
        }
        if timeout(LAST_REPORT_TIMEOUT, self.poll_guest()).await.is_err() {
            tracing::info!("ending it without the guest's last report");
        }
        let cause = self.cause_of_end(reason).await;
        let mut record = self.current_record();
        let is_discarding = self.handle.is_discard_requested();
        if is_discarding {
            record.sandbox.note_write_back(WriteBack::Discarded);
        }
        let writes_back = record.sandbox.writes_a_volume() && !is_discarding;
        let needs_disks = self.deps.endings.keep_final_disk.is_some() || writes_back;
        let _shut_valve =
            self.vm.as_ref().filter(|_| needs_disks).map(|vm| vm.handle().valve().shut());
        let saved = async {
            let mut final_disk = None;
            if needs_disks {
                final_disk = Box::pin(self.save_disks(&mut record, writes_back)).await?;
            }
            record.sandbox.incidents = self.handle.incidents_so_far();
            let pending = PendingEnding::new(record, cause, final_disk);
            self.save_ending(&pending, self.last_output().await).await.map(|()| pending)
        };
        match saved.await {
            Ok(pending) => self.depart(Departure::Ended(pending.ending.reason)).await,
            Err(error) => {
                self.thaw_after_failure(&error).await;
                self.show();
                return Err(error);
            }
        }
        Ok(())
    }

    /// Returns the sandbox's final disk if that is to be kept. With `writes_back`, this first writes its volumes back, and
    /// fails if it cannot, since that may work later.
    async fn save_disks(
        &mut self,
        record: &mut Record,
        writes_back: bool,
    ) -> Result<Option<Snapshot>> {
        let (last_state, is_flushed) = match self.capture_last_state().await {
            Err(error) if writes_back => return Err(error),
            Err(error) => {
                warn_no_final_disk(&error);
                return Ok(None);
            }
            Ok(captured) => captured,
        };
        if writes_back {
            // A guest that did not flush for its pause may have writes that are only in its memory.
            let disks =
                self.deps.origins.flushed(&last_state, record, IfUnflushed::LoseWrites).await?;
            record.sandbox.volumes = self.write_back(&disks, is_flushed && disks.flushed).await?;
        }
        if self.deps.endings.keep_final_disk.is_none() {
            return Ok(None);
        }
        let synced = self.deps.snapshots.sync(&last_state).await.inspect_err(warn_no_final_disk);
        Ok(synced.ok().map(|()| last_state))
    }

    /// If a sandbox's time ran out while it waited for storage or for memory, the host is to blame, unless the
    /// sandbox had caused that shortage itself.
    async fn cause_of_end(&self, reason: Reason) -> Cause {
        let incidents = &self.handle.incidents;
        let is_own_fault = incidents.is_to_blame_for_shortage();
        let Some(vm) = &self.vm else {
            let has_only_timed_out = reason == Reason::HostOutOfMemory && is_own_fault;
            return if has_only_timed_out { Reason::TimedOut } else { reason }.into();
        };
        match incidents.check_storage(vm.handle().as_ref()).await.check_not_stalled() {
            Err(vm_runtime::Error::WriteStalled) if is_own_fault => reason.into(),
            Err(stall) if reason == Reason::TimedOut => {
                Cause::new(Reason::StorageFailure, stall.to_string())
            }
            _ => reason.into(),
        }
    }

    /// Also returns false if a running guest did not flush.
    async fn capture_last_state(&mut self) -> Result<(Snapshot, bool)> {
        let Some(vm) = &self.vm else { return Ok((self.head.clone(), true)) };
        let flushed = vm.flush(LAST_FLUSH_TIMEOUT).await;
        let is_flushed = flushed.is_ok();
        warn_if_failed("flush the final disk", flushed);
        Ok((self.capture_vm(Scope::Filesystem, true, AfterCapture::Kill).await?, is_flushed))
    }

    /// Ends a sandbox whose VM has exited, or has lost its storage.
    pub(super) async fn record_exit(&mut self) {
        let Some(vm) = &self.vm else { return };
        let mut cause = vm.cause_of_loss().await;
        if cause.reason == Reason::HostOutOfMemory
            && self.handle.incidents.is_to_blame_for_shortage()
        {
            cause.reason = Reason::UsedUpHostMemory;
        }
        warn_if_failed("end a VM", vm.kill().await);
        let remains =
            Remains { cause, has_disk: vm.has_storage(), console: self.last_output().await };
        self.record_loss(remains).await;
    }

    /// Ends a sandbox whose VM has died. If this server ends first, the next one finds what is left of that VM.
    pub(super) async fn record_loss(&mut self, remains: Remains) {
        match self.save_loss(remains).await {
            Ok(reason) => self.depart(Departure::Ended(reason)).await,
            Err(ShuttingDown) => self.is_finished = true,
        }
    }

    async fn save_loss(&mut self, remains: Remains) -> Result<Reason, ShuttingDown> {
        let Remains { cause, has_disk, console } = remains;
        let mut salvaged = None;
        if has_disk && self.record.sandbox.writes_a_volume() {
            salvaged = Box::pin(self.write_back_after_loss()).await?;
        }
        let record = self.current_record();
        let pending = self.deps.endings.after_loss(record, cause, has_disk, salvaged).await;
        // A client must always be able to learn of a loss, so this is retried until it works.
        while let failed @ Err(_) = self.save_ending(&pending, console.clone()).await {
            warn_if_failed("record a sandbox's end", failed);
            self.deps.tasks.unless_closing(sleep(RETRY_INTERVAL)).await?;
        }
        Ok(pending.ending.reason)
    }

    async fn last_output(&self) -> String {
        let Some(vm) = &self.vm else { return String::new() };
        vm.handle().last_output().await
    }

    async fn save_ending(&self, pending: &PendingEnding, console: String) -> Result<()> {
        let save = async {
            self.deps.endings.record(&pending.ending, console).await?;
            // Without a sync, a power cut would bring a paused sandbox back, and a writer's ending would not say that its
            // writes are saved. Any other sandbox would still have ended, only with another reason.
            if self.record.placement.is_none() || self.record.sandbox.writes_a_volume() {
                warn_if_failed("sync a sandbox's end", self.deps.records.sync().await);
            }
            Ok(())
        };
        self.deps.timings.step("record", save).await
    }

    /// Takes the sandbox off the node's list, ends its VM, and lets the actor finish.
    pub(super) async fn depart(&mut self, departure: Departure) {
        self.is_finished = true;
        let _ = self.handle.departure.set(departure);
        self.deps.registry.remove(&self.handle);
        if let Some(vm) = self.vm.take() {
            vm.end().await;
        } else if let Some(dead_vm) = &self.record.placement {
            self.deps.runtime.remove_remains(dead_vm).await;
        }
        self.lingering = None;
        self.reservation = None;
    }
}
