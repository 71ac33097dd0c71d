//! From running to paused. If any part of it fails, the sandbox runs on.

use envd_proto::resume::Position;
use node_tasks::warn_if_failed;
use sandbox_model::{
    AutoPause, Event, IncidentKind, Lifecycle, LogEntry, Record, RestorePoint, Scope,
};
use vm_runtime::{AfterCapture, VmHandle};

use super::SandboxActor;
use crate::error::{Error, Result};

/// The most streams whose positions a paused sandbox's record keeps. It bounds what a client can add to the record.
const MAX_BROKEN_STREAMS: usize = 4096;

impl SandboxActor {
    /// `paused` is the lifecycle that follows `event`.
    pub(super) async fn pause(&mut self, event: Event, mut paused: Lifecycle) -> Result<()> {
        let _pausing = self.handle.gate.hold_back_for_pause();
        let guest = self.vm.as_ref().expect("only a running sandbox is paused").handle();
        let (is_responsive, storage, may_linger) = tokio::join!(
            self.poll_guest(),
            self.handle.incidents.check_storage(guest.as_ref()),
            self.may_linger(event)
        );
        if !is_responsive {
            // If storage is what keeps the guest from answering, the guest is not to blame.
            storage.check_not_stalled()?;
        }
        let _shut_valve = (paused.saved == Scope::Filesystem).then(|| guest.valve().shut());
        paused.saved = self.prepare_guest(event, paused.saved, is_responsive).await?;
        let is_flushed = paused.saved == Scope::Full && is_responsive && self.flush_writer().await;

        if let Err(error) = self.save_as_paused(paused, is_responsive, is_flushed).await {
            self.thaw_after_failure(&error).await;
            return Err(error);
        }
        let vm = self.vm.take();
        self.note_broken_connections(event, guest.as_ref()).await;
        // The entry comes first, so that whoever sees the new state finds it in the log.
        self.log(self.pause_entry(event, is_responsive)).await;
        self.show();
        match vm {
            Some(vm) if may_linger && is_responsive && self.head.has_memory() => {
                self.lingering = vm.linger().await;
            }
            Some(vm) => vm.end().await,
            None => {}
        }
        Ok(())
    }

    /// Whether the VM may be kept after the pause for `event`.
    async fn may_linger(&self, event: Event) -> bool {
        let Some(vm) = &self.vm else { return false };
        let is_for_memory = matches!(event, Event::AutoPause(AutoPause::MemoryPressure));
        // envd would take the end of an open request for its client's hanging up.
        if is_for_memory || self.is_moving || self.handle.gate.has_open_requests() {
            return false;
        }
        vm.may_linger().await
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

    /// Flushes the guest of a volume's writer, so that neither a read of that volume nor the sandbox's end has to run the
    /// guest again. Returns whether it did.
    async fn flush_writer(&self) -> bool {
        // An open request could write, and be answered, between the flush and the freeze.
        self.record.sandbox.writes_a_volume()
            && !self.handle.gate.has_open_requests()
            && self.try_flush().await
    }

    /// Captures the guest, leaves it frozen, and durably records the sandbox as paused.
    async fn save_as_paused(
        &mut self,
        paused: Lifecycle,
        is_responsive: bool,
        is_flushed: bool,
    ) -> Result<()> {
        let head = self.capture_vm(paused.saved, is_flushed, AfterCapture::StayFrozen).await?;
        // A VM cannot build on a capture without memory. If such a pause fails, the VM builds on its previous capture.
        if head.has_memory() {
            self.make_head(head.clone()).await?;
        }
        let mut record = Record {
            head: head.id,
            epoch: self.record.epoch + 1,
            placement: None,
            ..self.current_record()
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

    pub(super) async fn note_broken_stream(&mut self, timeline: u32, at: Position) -> Result<()> {
        if self.vm.is_some() {
            return Err(Error::Running(self.id()));
        }
        let noted = &self.record.delivered_output;
        let is_news =
            noted.get(&at.pid).map_or(noted.len() < MAX_BROKEN_STREAMS, |it| *it < at.offset);
        if !is_news || timeline != self.record.sandbox.timeline {
            return Ok(());
        }
        // If the save fails, a resume by this server still has the position.
        self.record.delivered_output.insert(at.pid, at.offset);
        warn_if_failed("save a stream's position", self.update(|_| {}).await);
        self.show();
        Ok(())
    }

    pub(super) async fn thaw_after_failure(&mut self, error: &Error) {
        // A guest that is stalled on storage was never frozen, and its engine may not answer.
        if matches!(error, Error::Runtime(cause) if cause.is_stall()) {
            return;
        }
        if let Some(vm) = &mut self.vm {
            warn_if_failed("thaw the guest", vm.thaw().await);
            vm.handle().correct_clock().await;
        }
    }

    /// Records an incident if the node's own pause has broken a request, or a connection of the guest's to the
    /// outside. A client that asked for a pause, or set a deadline, has broken those itself.
    async fn note_broken_connections(&self, event: Event, guest: &dyn VmHandle) {
        let incidents = &self.handle.incidents;
        let is_for_memory = matches!(event, Event::AutoPause(AutoPause::MemoryPressure));
        let (kind, cause) = if self.is_moving {
            (IncidentKind::Drain, "a move")
        } else if is_for_memory && !incidents.is_to_blame_for_shortage() {
            (IncidentKind::MemoryPressure, "a pause to spare the host's memory")
        } else {
            return;
        };
        if self.handle.gate.has_unresumable_requests() {
            incidents.add(kind, &format!("{cause} broke its open requests")).await;
        } else if guest.has_outbound_connections().await {
            incidents.add(kind, &format!("{cause} broke its connections to the outside")).await;
        }
    }

    fn pause_entry(&self, event: Event, is_responsive: bool) -> LogEntry {
        let mode =
            if self.record.sandbox.lifecycle.saved == Scope::Full { "full" } else { "filesystem" };
        let cause = match event {
            Event::Tick => "timeout",
            Event::AutoPause(AutoPause::MemoryPressure) => "memory_pressure",
            Event::AutoPause(_) if self.is_moving => "move",
            Event::AutoPause(_) => "idle",
            _ => "request",
        };
        let entry = LogEntry::lifecycle("paused").with("mode", mode).with("cause", cause);
        if is_responsive { entry } else { entry.with("agent", "unresponsive").warning() }
    }
}
