//! Brings a sandbox to life on this node: saves its record, starts its actor, and attaches the policies that watch it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use node_store::Snapshot;
use node_tasks::warn_if_failed;
use sandbox_model::{LogEntry, Record, Sandbox, SandboxId};
use tracing::Instrument;
use vm_runtime::{PendingVolumes, Remains, Vm, VmSpec};

use crate::actor::{self, Dependencies, IfServiceFails, Initial, SandboxActor, check_service};
use crate::admission::{Admitted, Reservation};
use crate::error::Result;
use crate::gate::RequestGate;
use crate::handle::{SandboxHandle, span_of};
use crate::monitor::Monitor;
use crate::open_requests::Markers;
use crate::policies::{fork_point, idle, network_notices, polling};
use crate::pulse::Pulse;

pub(crate) struct Supervisor {
    pub(crate) deps: Arc<Dependencies>,
    pub(crate) markers: Markers,
    pub(crate) pulse: Arc<Pulse>,
    /// This field and the next two are the [`Config`](crate::Config)'s settings of the same names.
    pub(crate) max_lifetime: Option<Duration>,
    pub(crate) metrics_interval: Option<Duration>,
    pub(crate) reclaim_after: Option<Duration>,
}

/// A sandbox that is to be started: a new one, a fork's child, or a lost one that is restored.
///
/// The caller keeps the snapshot of the record's restore point until the start has returned.
pub(crate) struct Start {
    pub(crate) record: Record,
    /// How long it runs, counting from when its guest has answered.
    pub(crate) timeout: Duration,
    /// The log entry that says why it started.
    pub(crate) log_entry: LogEntry,
}

impl Supervisor {
    /// Starts a sandbox in a new VM from `origin`. `volumes` are those that the sandbox has, and `origin` lacks. If this
    /// fails, nothing is left of the sandbox.
    pub(crate) async fn start(
        &self,
        start: Start,
        origin: &Snapshot,
        volumes: PendingVolumes,
        admitted: Admitted,
        if_service_fails: IfServiceFails,
    ) -> Result<Sandbox> {
        let mut spec =
            VmSpec::new(start.record.identity(&origin.guest), start.record.sandbox.egress.clone());
        spec.volumes = volumes;
        let vm = self.deps.runtime.restore(admitted.permit, origin, spec).await?;
        let (vm, warning) = check_service(vm, if_service_fails).await?;
        let sandbox = self.start_in(start, vm, admitted.reservation).await?;
        if let Some(warning) = warning {
            self.deps.logs.add(&sandbox.id, warning).instrument(span_of(&sandbox.id)).await;
        }
        Ok(sandbox)
    }

    /// Starts a sandbox in a VM whose guest has just been given the sandbox's identity and volumes. If this fails, the VM
    /// is ended.
    pub(crate) async fn start_in(
        &self,
        start: Start,
        vm: Box<dyn Vm>,
        reservation: Reservation,
    ) -> Result<Sandbox> {
        let Start { mut record, timeout, log_entry } = start;
        let (vm, head) = self.deps.mounter.with_head(vm).await?;
        let now = Timestamp::now();
        let lifecycle = &mut record.sandbox.lifecycle;
        lifecycle.end_of_life =
            lifecycle.end_of_life.or(self.max_lifetime.and_then(|age| now.checked_add(age).ok()));
        *lifecycle = lifecycle.run_for(timeout, now);
        record.place(vm.placement(), vm.origin(), head.id);

        let _listing = self.deps.registry.lock_listing(record.id()).await;
        let is_restored = record.sandbox.restores > 0;
        if let Err(error) = self.claim_and_save(&mut record, is_restored).await {
            vm.end().await;
            return Err(error);
        }
        let sandbox = record.sandbox.clone();
        let monitor = Monitor::new(&sandbox, self.deps.logs.clone());
        if is_restored {
            warn_if_failed(
                "find the log's place",
                monitor.skip_old_events(vm.handle().as_ref()).await,
            );
        }
        self.deps.logs.add(&sandbox.id, log_entry).instrument(span_of(&sandbox.id)).await;
        self.spawn(Initial {
            record,
            head,
            vm: Some(vm),
            reservation: Some(reservation),
            monitor,
            gate: self.new_gate(&sandbox.id),
            // The first pause gives the record an epoch (version) above any that the repository has, so 0 will do.
            published_epoch: 0,
            may_be_frozen: false,
            remains: None,
        });
        Ok(sandbox)
    }

    /// Takes over a sandbox whose record is already saved: from the last server, or from another node.
    pub(crate) async fn adopt(
        &self,
        record: Record,
        head: Snapshot,
        vm: Option<Box<dyn Vm>>,
    ) -> SandboxHandle {
        // These say which versions of the record were uploaded. If they cannot be read, at worst
        // one upload is repeated.
        let epochs = self.deps.records.epochs(record.id()).await.ok().flatten().unwrap_or_default();
        let needs_reservation = vm.is_some() || record.sandbox.lifecycle.is_idle();
        self.spawn(Initial {
            reservation: needs_reservation
                .then(|| self.deps.admission.reservations.force(record.sandbox.machine)),
            monitor: Monitor::new(&record.sandbox, self.deps.logs.clone()),
            gate: self.new_gate(record.id()),
            published_epoch: epochs.finished,
            may_be_frozen: vm.is_some(),
            remains: None,
            record,
            head,
            vm,
        })
    }

    /// Takes over a writer whose VM died while no server ran, until its volumes have its writes.
    pub(crate) fn adopt_dead_writer(&self, record: Record, head: Snapshot, remains: Remains) {
        self.spawn(Initial {
            reservation: None,
            monitor: Monitor::new(&record.sandbox, self.deps.logs.clone()),
            gate: self.new_gate(record.id()),
            published_epoch: 0,
            may_be_frozen: false,
            remains: Some(remains),
            record,
            head,
            vm: None,
        });
    }

    fn new_gate(&self, id: &SandboxId) -> RequestGate {
        RequestGate::new(self.markers.path_for(id), self.pulse.clone())
    }

    /// The record of a restored sandbox is synced, or a power cut would bring back its ending.
    async fn claim_and_save(&self, record: &mut Record, is_restored: bool) -> Result<()> {
        self.deps.claims.claim_new(record).await?;
        actor::save(&self.deps, record, is_restored).await
    }

    fn spawn(&self, initial: Initial) -> SandboxHandle {
        let tasks = &self.deps.tasks;
        let idle_timeout = initial.record.sandbox.lifecycle.idle_timeout;
        let forked_vm =
            initial.vm.as_ref().filter(|vm| initial.record.started_from_newer_fork(vm.origin()));
        let forked_vm = forked_vm.map(|vm| (vm.handle(), vm.origin().id));
        let handle = SandboxActor::spawn(&self.deps, initial);

        tasks.spawn_until_closing(network_notices::keep_logging(
            handle.clone(),
            self.deps.logs.clone(),
        ));
        if let Some(interval) = self.metrics_interval {
            tasks.spawn_until_closing(polling::keep_polling(handle.clone(), interval));
        }
        if let Some(timeout) = idle_timeout {
            tasks.spawn_until_closing(idle::pause_when_idle(handle.clone(), timeout));
        } else if let Some(period) = self.reclaim_after {
            tasks.spawn_until_closing(idle::reclaim_when_idle(handle.clone(), period));
        }
        if let Some((vm, origin)) = forked_vm {
            tasks.spawn_until_closing(fork_point::secure_soon(
                handle.clone(),
                vm,
                origin,
                self.deps.snapshots.clone(),
            ));
        }
        // This task outlives the request that started the sandbox, so it is not logged under that request.
        let span = tracing::error_span!(parent: None, "sandbox", sandbox_id = handle.id.as_str());
        tasks.spawn_until_closing(
            Arc::clone(&self.deps.publisher).follow(handle.clone()).instrument(span),
        );
        handle
    }
}
