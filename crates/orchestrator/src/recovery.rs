//! Finds a node's sandboxes again when it opens, from the database and from the processes that are running.

use jiff::Timestamp;
use node_store::{Collector, Logs, Records, Snapshot, Snapshots};
use node_tasks::Tasks;
use sandbox_model::{Incident, IncidentKind, LogEntry, Placement, Reason, Record};
use snapshot_repo::SnapshotId;
use storaged::Status;
use tracing::Instrument;
use vm_runtime::{Launcher, MicroVm, Remains};

use crate::endings::{Endings, PendingEnding};
use crate::error::{Error, Result};
use crate::gate::Carrier;
use crate::handle::span_of;
use crate::open_requests::{EarlierMarker, Fate};
use crate::ownership::Ownership;
use crate::policies::earlier_requests;
use crate::publisher::Publisher;
use crate::supervisor::Supervisor;

pub(crate) struct Recovery<'a> {
    /// What the storage process exports at this moment.
    pub(crate) exports: Status,
    pub(crate) records: &'a Records,
    pub(crate) logs: &'a Logs,
    pub(crate) tasks: &'a Tasks,
    pub(crate) snapshots: &'a Snapshots,
    pub(crate) collector: &'a Collector,
    pub(crate) launcher: &'a Launcher,
    pub(crate) endings: &'a Endings,
    pub(crate) ownership: &'a Ownership,
    pub(crate) publisher: &'a Publisher,
    pub(crate) supervisor: &'a Supervisor,
}

/// A sandbox that has survived.
struct Survivor {
    record: Record,
    head: Snapshot,
    vm: Option<MicroVm>,
}

/// A volume's writer whose VM has died, and whose writes are still on that VM's drives.
struct DeadWriter {
    record: Record,
    head: Snapshot,
    remains: Remains,
}

enum Found {
    Survivor(Box<Survivor>),
    DeadWriter(Box<DeadWriter>),
    Ended,
}

impl Recovery<'_> {
    pub(crate) async fn run(self) -> Result<()> {
        let records = self.records.all().await?;
        self.ownership.check_membership(records.len()).await?;
        let mut survivors = Vec::new();
        let mut dead_writers = Vec::new();
        for record in records {
            match self.find(record).await? {
                Found::Survivor(survivor) => survivors.push(*survivor),
                Found::DeadWriter(writer) => dead_writers.push(*writer),
                Found::Ended => {}
            }
        }
        let adopted = survivors.iter().filter_map(|survivor| survivor.vm.as_ref());
        let dead = dead_writers.iter().filter_map(|writer| writer.record.placement.as_ref());
        self.launcher.remove_all_but(adopted, dead).await?;
        self.collector.remove_stray_exports().await?;
        let departed = self.records.uploaded_and_gone().await?;

        // Nothing can fail from here on, so only now does any task start to act on the sandboxes.
        departed.into_iter().for_each(|id| self.publisher.withdraw(id));
        let mut markers = self.supervisor.markers.of_earlier_servers();
        for survivor in survivors {
            let own_markers = markers.remove(survivor.record.id()).unwrap_or_default();
            self.adopt(survivor, own_markers).await;
        }
        for DeadWriter { record, head, remains } in dead_writers {
            self.supervisor.adopt_dead_writer(record, head, remains);
        }
        let of_the_departed = markers.into_values().flatten();
        of_the_departed
            .filter(|marker| marker.fate() == Fate::Broken)
            .for_each(|marker| marker.remove());
        Ok(())
    }

    async fn adopt(
        &self,
        Survivor { mut record, head, vm }: Survivor,
        markers: Vec<EarlierMarker>,
    ) {
        // The actor acts on such a deadline at once, so the incident has to be in the record before that.
        if vm.is_some() && record.sandbox.lifecycle.deadline <= Timestamp::now() {
            let message = "its deadline passed while no server ran";
            Incident::now(IncidentKind::ServerDown, message).add_to(&mut record.sandbox.incidents);
            self.logs.add(record.id(), LogEntry::incident(IncidentKind::ServerDown, message)).await;
        }
        let sandbox = self.supervisor.adopt(record, head, vm.map(|vm| Box::new(vm) as _)).await;
        for marker in markers {
            sandbox.gate.add_earlier_marker(marker.clone());
            if marker.fate() == Fate::StillOpen {
                let open = sandbox.gate.enter(Carrier::RetiredServer).await;
                self.tasks.spawn_until_closing(earlier_requests::follow(
                    sandbox.clone(),
                    marker,
                    open,
                ));
            }
        }
        sandbox.note_disturbed_requests();
    }

    /// Finds a sandbox again, with its VM if it was running. If that VM died while no server ran, this records the
    /// sandbox's end, unless that has to wait for a write-back. Its last snapshot is older than what its client last saw,
    /// so it must not pass for a paused sandbox.
    async fn find(&self, record: Record) -> Result<Found> {
        let head = self.snapshot(record.head).await?;
        let Some(placement) = record.placement.clone() else {
            return Ok(Found::Survivor(Box::new(Survivor { record, head, vm: None })));
        };
        if let Some(vm) = self.adopt_vm(&record, &placement, &head).await? {
            return Ok(Found::Survivor(Box::new(Survivor { record, head, vm: Some(vm) })));
        }
        let span = span_of(record.id());
        let remains = self.launcher.examine(&placement, &self.exports).await?;
        if remains.has_disk && record.sandbox.writes_a_volume() {
            return Ok(Found::DeadWriter(Box::new(DeadWriter { record, head, remains })));
        }
        // After a power cut, only what was already durable can be trusted.
        let pending = if remains.cause.reason == Reason::NodeLost {
            PendingEnding::new(record, remains.cause, None)
        } else {
            self.endings.after_loss(record, remains.cause, remains.has_disk, None).await
        };
        self.endings.record(&pending.ending, remains.console).instrument(span).await?;
        Ok(Found::Ended)
    }

    async fn adopt_vm(
        &self,
        record: &Record,
        placement: &Placement,
        head: &Snapshot,
    ) -> Result<Option<MicroVm>> {
        let origin = self.snapshot(placement.origin).await?;
        let sandbox = record.id().clone();
        let adopted = self
            .launcher
            .adopt(record.id(), placement, &origin, head, &record.sandbox.egress, &self.exports)
            .await;
        adopted.map_err(|error| match error {
            vm_runtime::Error::WrongEngine { needed, available, .. } => {
                Error::WrongEngine { sandbox, needed, available }
            }
            vm_runtime::Error::Unadoptable { pid, source, .. } => {
                Error::Adoption { sandbox, pid, source }
            }
            other => other.into(),
        })
    }

    /// The database's foreign keys promise that a snapshot which a record names is there.
    async fn snapshot(&self, id: SnapshotId) -> Result<Snapshot> {
        let missing = || node_store::Error::Database(format!("snapshot {id} is missing").into());
        Ok(self.snapshots.get(id).await?.ok_or_else(missing)?)
    }
}
