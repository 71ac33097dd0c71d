//! Ends a sandbox, running or paused. The evidence for its exit report is gathered first, while the VM still exists.

use std::time::Duration;

use node_store::Snapshot;
use node_tasks::warn_if_failed;
use sandbox_model::{Cause, Reason, Scope};
use tokio::time::{sleep, timeout};
use vm_runtime::AfterCapture;

use super::{RETRY_INTERVAL, SandboxActor};
use crate::endings::{PendingEnding, warn_no_final_disk};
use crate::error::Result;
use crate::handle::Departure;

/// How long a kill waits for the guest to report its last commands.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a sandbox that is killed or has timed out gets to flush its disk, if that disk is to be kept.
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
        let mut final_disk = None;
        let mut _shut_valve = None;
        if self.deps.endings.keep_final_disk.is_some() {
            _shut_valve = self.vm.as_ref().map(|vm| vm.handle().valve().shut());
            final_disk =
                Box::pin(self.capture_final_disk()).await.inspect_err(warn_no_final_disk).ok();
        }
        let pending = PendingEnding::new(self.current_record(), cause, final_disk);
        if let Err(error) = self.save_ending(&pending).await {
            if let Some(vm) = &mut self.vm {
                warn_if_failed("thaw the guest", vm.thaw().await);
            }
            return Err(error);
        }
        self.depart(Departure::Ended(pending.ending.reason)).await;
        Ok(())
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

    async fn capture_final_disk(&mut self) -> Result<Snapshot> {
        let Some(vm) = &self.vm else { return Ok(self.head.clone()) };
        warn_if_failed("flush the final disk", vm.flush(LAST_FLUSH_TIMEOUT).await);
        let disk = self.capture_vm(Scope::Filesystem, true, AfterCapture::Kill).await?;
        self.deps.snapshots.sync(&disk).await?;
        Ok(disk)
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
        let pending =
            self.deps.endings.after_loss(self.current_record(), cause, vm.has_storage()).await;
        // A client must always be able to learn of a loss, so this is retried until it works. If this server ends
        // first, the next one finds the dead VM.
        while let failed @ Err(_) = self.save_ending(&pending).await {
            warn_if_failed("record a sandbox's end", failed);
            if self.deps.tasks.unless_closing(sleep(RETRY_INTERVAL)).await.is_err() {
                self.is_finished = true;
                return;
            }
        }
        self.depart(Departure::Ended(pending.ending.reason)).await;
    }

    async fn save_ending(&self, pending: &PendingEnding) -> Result<()> {
        let save = async {
            let Some(vm) = &self.vm else {
                self.deps.endings.record(&pending.ending, String::new()).await?;
                // Without a sync, a power cut would bring a paused sandbox back. A running one needs no sync: it would
                // still have ended, only with another reason.
                warn_if_failed("sync a sandbox's end", self.deps.records.sync().await);
                return Ok(());
            };
            self.deps.endings.record(&pending.ending, vm.handle().last_output().await).await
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
        }
        self.lingering = None;
        self.reservation = None;
    }
}
