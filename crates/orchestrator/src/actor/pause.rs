//! From running to paused. If any part of it fails, the sandbox runs on.

use node_tasks::warn_if_failed;
use sandbox_model::{AutoPause, Event, Incident, Lifecycle, LogEntry, Record, RestorePoint, Scope};
use vm_runtime::AfterCapture;

use super::SandboxActor;
use crate::error::{Error, Result};

impl SandboxActor {
    /// `paused` is the lifecycle that follows `event`.
    pub(super) async fn pause(&mut self, event: Event, mut paused: Lifecycle) -> Result<()> {
        let guest = self.vm.as_ref().expect("only a running sandbox is paused").handle();
        let (is_responsive, storage) =
            tokio::join!(self.poll_guest(), self.handle.monitor.check_storage(guest.as_ref()));
        if !is_responsive {
            // If storage is what keeps the guest from answering, the guest is not to blame.
            storage.check_not_stalled()?;
        }
        let _shut_valve = (paused.saved == Scope::Filesystem).then(|| guest.valve().shut());
        paused.saved = self.prepare_guest(event, paused.saved, is_responsive).await?;

        if let Err(error) = self.save_as_paused(paused, is_responsive).await {
            self.thaw_after_failure(&error).await;
            return Err(error);
        }
        let vm = self.vm.take();
        // The entry comes first, so that whoever sees the new state finds it in the log.
        self.log(self.pause_entry(event, is_responsive)).await;
        self.show();
        if let Some(vm) = vm {
            vm.end().await;
        }
        Ok(())
    }

    /// Flushes the guest if only its disk is to be saved. Returns what the pause will in fact save.
    async fn prepare_guest(
        &self,
        event: Event,
        wanted: Scope,
        is_responsive: bool,
    ) -> Result<Scope> {
        let is_disk_only = wanted == Scope::Filesystem;
        if let Event::Pause(request) = event {
            if !is_responsive && (request.require_healthy || is_disk_only) {
                return Err(Error::Unresponsive(self.id()));
            }
            if is_disk_only {
                self.flush().await?;
            }
        } else if is_disk_only && !(is_responsive && self.try_flush().await) {
            // A deadline cannot be refused. The writes that did not reach the disk are in the memory, so keep that.
            return Ok(Scope::Full);
        }
        Ok(wanted)
    }

    /// Captures the guest, leaves it frozen, and durably records the sandbox as paused.
    async fn save_as_paused(&mut self, paused: Lifecycle, is_responsive: bool) -> Result<()> {
        let head = self.capture_vm(paused.saved, false, AfterCapture::StayFrozen).await?;
        // A VM cannot build on a capture without memory. If such a pause fails, the VM builds on its previous capture.
        if head.has_memory() {
            self.make_head(head.clone()).await?;
        }
        let mut record = Record {
            head: head.id,
            epoch: self.record.epoch + 1,
            placement: None,
            ..self.record.clone()
        };
        record.restore_point = Some(RestorePoint::now(head.id));
        record.sandbox.lifecycle = paused;
        record.sandbox.unresponsive_at_pause = !is_responsive;

        let records = &self.deps.records;
        let make_durable = async {
            self.deps.snapshots.sync(&head).await?;
            records.save(record.clone()).await?;
            let synced = records.sync().await;
            if synced.is_err() {
                warn_if_failed("undo a pause", records.save(self.record.clone()).await);
            }
            synced
        };
        self.deps.timings.step("sync", make_durable).await?;
        self.record = record;
        self.head = head;
        Ok(())
    }

    async fn thaw_after_failure(&mut self, error: &Error) {
        // A guest that is stalled on storage was never frozen, and its engine may not answer.
        if matches!(error, Error::Runtime(cause) if cause.is_stall()) {
            return;
        }
        if let Some(vm) = &mut self.vm {
            warn_if_failed("thaw the guest", vm.thaw().await);
            vm.handle().correct_clock().await;
        }
    }

    fn pause_entry(&self, event: Event, is_responsive: bool) -> LogEntry {
        let mode =
            if self.record.sandbox.lifecycle.saved == Scope::Full { "full" } else { "filesystem" };
        let routine = LogEntry::lifecycle("paused");
        let (entry, cause) = match event {
            Event::Tick => (routine, "timeout"),
            Event::AutoPause(AutoPause::MemoryPressure) => {
                (LogEntry::incident(Incident::MemoryPressure, "paused"), "memory_pressure")
            }
            Event::AutoPause(_) if self.is_moving => (routine, "move"),
            Event::AutoPause(_) => (routine, "idle"),
            _ => (routine, "request"),
        };
        let entry = entry.with("mode", mode).with("cause", cause);
        if is_responsive { entry } else { entry.with("agent", "unresponsive").warning() }
    }
}
