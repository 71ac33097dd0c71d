//! From running to paused. If any of it fails, the sandbox runs on.

use super::Owner;
use crate::compact;
use crate::error::{Error, Result, warn_if_failed};
use crate::instance::check_flow;
use crate::lifecycle::{Event, Lifecycle, Rest, Scope};
use crate::link::Link;
use crate::log::{Incident, LogEntry};
use crate::sandbox::{Durable, Record};
use crate::store::Snapshot;

impl Owner {
    pub(super) async fn pause(&mut self, event: Event, mut paused: Lifecycle) -> Result<()> {
        let view = self.view.borrow().clone();
        let (healthy, _) =
            tokio::join!(self.check_in(), self.monitor.note_storage(&self.node, &view));
        if let Some(instance) = self.instance.as_ref().filter(|_| !healthy) {
            check_flow(self.node.storage.stalls(&instance.origin.id.to_string()).await?)?;
        }
        let disk_only = paused.saved == Scope::Filesystem;
        let shut = view.link.as_ref().filter(|_| disk_only).map(Link::shut_valve);
        match event {
            Event::Pause(asked) if !healthy && (asked.require_healthy || disk_only) => {
                return Err(Error::Unresponsive(self.record.sandbox.id.clone()));
            }
            Event::Pause(_) if disk_only => self.flush().await?,
            // A deadline cannot be refused, and what is not on the disk is in the memory.
            _ if disk_only && !(healthy && self.try_flush().await) => paused.saved = Scope::Full,
            _ => {}
        }

        let outcome = self.persist(paused, healthy).await;
        let Some(mut instance) = self.instance.take() else { return outcome };
        if outcome.is_err() {
            // A stalled guest was never frozen, and its engine may not answer.
            if !matches!(outcome, Err(Error::Stalled | Error::AwaitsRoom)) {
                warn_if_failed("thaw the guest", instance.vm.thaw().await.map_err(Into::into));
                instance.correct_clock().await;
            }
            self.instance = Some(instance);
            return outcome;
        }
        self.seat = instance.seat.take_if(|_| paused.is_idle());
        // Whoever sees the state finds it in the log.
        self.note(self.pause_entry(event, healthy)).await;
        self.show();
        instance.end(&self.node).await;
        drop(shut);
        Ok(())
    }

    fn pause_entry(&self, event: Event, healthy: bool) -> LogEntry {
        let paused = self.record.sandbox.lifecycle;
        let saved = if paused.saved == Scope::Full { "full" } else { "filesystem" };
        let cause = match event {
            Event::Tick => "timeout",
            Event::Rest(Rest::MemoryPressure) => "memory_pressure",
            Event::Rest(Rest::Idle) if self.is_moving => "move",
            Event::Rest(Rest::Idle) => "idle",
            _ => "request",
        };
        let entry = match event {
            Event::Rest(Rest::MemoryPressure) => {
                LogEntry::incident(Incident::MemoryPressure, "paused")
            }
            _ => LogEntry::lifecycle("paused"),
        };
        let entry = entry.with("mode", saved).with("cause", cause);
        if healthy { entry } else { entry.with("agent", "unresponsive").warning() }
    }

    /// Captures the guest, leaving it frozen, and durably records the sandbox as paused.
    async fn persist(&mut self, paused: Lifecycle, healthy: bool) -> Result<()> {
        let head = self.capture_for_good(paused.saved).await?;
        let (running, files) = (self.record.clone(), head.clone());
        let mut record =
            Record { head: head.id, epoch: running.epoch + 1, placement: None, ..running.clone() };
        record.durable = Some(Durable::now(head.id));
        (record.sandbox.lifecycle, record.sandbox.unresponsive_at_pause) = (paused, !healthy);
        let saved = self.node.blocking(move |node| {
            node.store.sync_files(&files)?;
            node.store.save(&record)?;
            let undo = |_: &Error| warn_if_failed("undo a pause", node.store.save(&running));
            node.store.sync_records().inspect_err(undo).map(|()| record)
        });
        self.record = self.node.metrics.step("sync", saved).await?;
        self.head = head;
        Ok(())
    }

    async fn capture_for_good(&mut self, scope: Scope) -> Result<Snapshot> {
        compact::make_room(&self.node, &self.head).await;
        let (guest, lineage) = (self.guest(), self.record.lineage.clone());
        let Some(instance) = &mut self.instance else { return Ok(self.head.clone()) };
        let frozen = instance.freeze(&self.node, scope).await?;
        let stored = instance.store(&self.node, frozen, &self.head, guest, lineage).await?;
        let snapshot = stored.snapshot.clone();
        if scope == Scope::Full {
            self.advance(stored).await?;
        }
        Ok(snapshot)
    }
}
