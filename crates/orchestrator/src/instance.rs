//! A VM in its slot, from its start to its end. [`crate::capture`] has the way back to a snapshot.

use std::sync::Arc;

use envd_proto::control::Init;
use futures_util::future::OptionFuture;
use sandbox_net::Policy;
use snapshot_repo::{Manifest, Provenance, SnapshotId};
use storaged::{Image, Stalls};
use tokio_util::sync::CancellationToken;
use vmm::{Cgroup, EngineInfo, Origin, Spec, Vm};

use crate::admission::Seat;
use crate::ending::Cause;
use crate::error::{Error, Result, warn_if_failed};
use crate::log::LogEntry;
use crate::node::Node;
use crate::prefetch::{self, Recording};
use crate::sandbox::{Placement, Record};
use crate::slot::{self, Slot};
use crate::standby::{self, Standby};
use crate::store::Snapshot;
use crate::turn::Turn;
use crate::{build, compact, greet, prefault};

pub(crate) struct Instance {
    pub(crate) slot: Slot,
    pub(crate) vm: Box<dyn Vm>,
    pub(crate) engine: EngineInfo,
    /// What the VM started from. It has that snapshot's memory file mapped until it ends.
    pub(crate) origin: Snapshot,
    pub(crate) recording: Option<Recording>,
    pub(crate) seat: Option<Seat>,
    /// Cancelled if the process that serves its disk and its memory dies.
    pub(crate) storage: CancellationToken,
}

/// What follows if the start command or the ready command fails after a boot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfServiceFails {
    /// The start fails with the cause.
    Refuse,
    /// The sandbox runs, and its log has a warning.
    Warn,
}

impl IfServiceFails {
    /// For a boot of a copy of `source`. One without memory has no other way to its files, and its
    /// workload may well have broken the service.
    pub(crate) fn for_copy_of(source: &Manifest) -> Self {
        if source.has_memory() { Self::Refuse } else { Self::Warn }
    }
}

impl Instance {
    /// Starts a VM from `snapshot`, as the sandbox of `record`. After a boot it also runs the template's
    /// start command, and waits until that is ready. It gives any warning for the sandbox's log, since a new
    /// sandbox has no log yet.
    pub(crate) async fn launch(
        node: &Arc<Node>,
        turn: Turn,
        snapshot: &Snapshot,
        record: &Record,
        if_failed: IfServiceFails,
    ) -> Result<(Self, Option<LogEntry>)> {
        let identity = greet::identity(record, &snapshot.guest);
        let abandoned = turn.abandoned.clone();
        let instance = Self::start(node, turn, snapshot, &identity, &record.sandbox.egress).await?;
        if snapshot.has_memory() {
            return Ok((instance, None));
        }
        let id = &record.sandbox.id;
        let started = tokio::select! {
            started = Box::pin(build::start_after_boot(node, &instance, &identity)) => started,
            () = abandoned.cancelled() => Err(Error::NoSuchSandbox(id.clone())),
            () = node.closing.cancelled() => Err(Error::ShuttingDown),
        };
        match started {
            Ok(()) => Ok((instance, None)),
            Err(Error::Invalid(failure)) if if_failed == IfServiceFails::Warn => {
                let entry = LogEntry::lifecycle("running without its template's service");
                Ok((instance, Some(entry.with("error", failure).warning())))
            }
            Err(error) => {
                instance.end(node).await;
                Err(error)
            }
        }
    }

    /// Restores `snapshot`, or boots it if it has no memory. If this fails, nothing is left.
    pub(crate) async fn start(
        node: &Arc<Node>,
        turn: Turn,
        snapshot: &Snapshot,
        identity: &Init,
        egress: &Policy,
    ) -> Result<Self> {
        let disk = prefetch::disk_of(snapshot);
        Self::start_on(node, turn, snapshot, disk, identity, Some(egress)).await
    }

    /// The same on any disk, which only a [blank](Init::blank) guest can bear. With no policy,
    /// its traffic is held back until it gets one.
    pub(crate) async fn start_on(
        node: &Arc<Node>,
        mut turn: Turn,
        snapshot: &Snapshot,
        disk: Image,
        identity: &Init,
        egress: Option<&Policy>,
    ) -> Result<Self> {
        let engine = node.engine_for(snapshot)?;
        let (seat, storage) = (turn.seat.take(), node.storage_life().clone());
        if storage.is_cancelled() {
            return Err(Error::StorageRestarting);
        }
        // A start can fail of its death before the node has heard of that.
        let unless_storage_died = |error: Error| {
            if !storage.is_cancelled() && node.storage.is_running() {
                return error;
            }
            tracing::warn!(error = error.with_causes(), "a start failed while storage was down");
            Error::StorageRestarting
        };
        let Standby { slot, cgroup, vmm } = standby::take(node, engine).await?;
        let process = vmm.process().clone();
        let started = async {
            let spec = fit_out(node, &slot, cgroup, snapshot, disk, egress).await?;
            Ok(node.metrics.step("vmm", vmm.start(spec)).await?)
        };
        let vm = match started.await {
            Ok(vm) => vm,
            Err(error) => {
                warn_if_failed("end a VMM", slot::kill(node, &slot.id, &process).await);
                let error = explained(node, &slot, snapshot, error).await;
                let error = blamed_on_host(&node.provenance_with(engine), snapshot, error);
                slot.destroy(node).await;
                return Err(unless_storage_died(error));
            }
        };
        let (mut engine, origin) = (engine.info().clone(), snapshot.clone());
        if snapshot.has_memory() {
            // A guest keeps the processor that it was booted with.
            engine.cpu_template.clone_from(&snapshot.provenance.engine.cpu_template);
        }
        let storage = storage.clone();
        let mut instance = Self { slot, vm, engine, origin, recording: None, seat, storage };
        let greeting = greet::introduce(&instance.slot.link, &snapshot.guest.control_key, identity);
        let greeting =
            instance.vm.process().watch("reach the guest's agent", turn.patience, greeting);
        let step = if snapshot.has_memory() { "greet" } else { "boot" };
        let greeted = node.metrics.step(step, turn.spend(greeting)).await;
        match greeted.unwrap_or_else(|| Err(Error::NoSuchSandbox(identity.sandbox_id.clone()))) {
            Ok(()) => {
                instance.recording = prefetch::record(node, &instance.slot, snapshot);
                prefault::learn(node, snapshot, &instance.slot.id);
                compact::look_ahead(node, snapshot);
                standby::replenish(node);
                Ok(instance)
            }
            Err(error) => {
                let error = explained(node, &instance.slot, snapshot, error).await;
                instance.end(node).await;
                Err(unless_storage_died(error))
            }
        }
    }

    pub(crate) fn placement(&self) -> Placement {
        Placement {
            slot: self.slot.id.clone(),
            origin: self.origin.id,
            engine: self.engine.clone(),
        }
    }

    /// Waits until the VM has exited, or has lost its storage.
    pub(crate) fn lost(&self) -> impl Future<Output = ()> + use<> {
        let (process, storage) = (self.vm.process().clone(), self.storage.clone());
        async move { _ = storage.run_until_cancelled(process.exited()).await }
    }

    /// Why it is [lost](Instance::lost).
    pub(crate) async fn cause_of_loss(&self, node: &Node) -> Cause {
        let fault = storage_fault(node, &self.slot.id, self.origin.id).await;
        // A VM can fall a moment before its storage is seen to have.
        if node.storage.fault(&self.slot.id).await.is_err() || self.storage.is_cancelled() {
            return Cause::storage_died();
        }
        Cause::of_exit(self.vm.process().exit(), fault)
    }

    pub(crate) async fn kill(&self, node: &Node) -> Result<()> {
        slot::kill(node, &self.slot.id, self.vm.process()).await
    }

    /// Ends the VM. Its slot is taken apart in the background, since nobody needs to wait for that.
    pub(crate) async fn end(self, node: &Arc<Node>) {
        self.slot.link.ended.cancel();
        warn_if_failed("end a VM", node.metrics.step("end_vm", self.kill(node)).await);
        let Self { slot, vm, origin, recording, seat, .. } = self;
        drop(seat);
        let shared = Arc::clone(node);
        node.tasks.spawn(async move {
            drop(vm);
            OptionFuture::from(recording).await;
            shared.metrics.step("clear", slot.destroy(&shared)).await;
            drop(origin);
        });
    }
}

async fn origin_of(node: &Node, slot: &Slot, snapshot: &Snapshot) -> Result<Origin> {
    let in_slot = async |file: String| {
        let path = slot.dir.join(&file);
        node.storage.copy(&file, &path).await.map(|()| path)
    };
    if !snapshot.has_memory() {
        let [kernel, initramfs] = snapshot.guest.boot_file_names();
        let (kernel, initramfs) = match node.config.assets.as_ref() {
            Some(own) if own.fingerprint() == snapshot.guest.assets => {
                (own.kernel().into(), own.initramfs().into())
            }
            _ => tokio::try_join!(in_slot(kernel), in_slot(initramfs))?,
        };
        return Ok(Origin::Boot { kernel, initramfs });
    }
    // The file is named for the snapshot, so all that are restored from it share its cache.
    let name = snapshot.id.to_string();
    let memory = node.storage.export_memory(&name, prefetch::memory_of(snapshot));
    let memory = node.metrics.step("export_memory", memory);
    let (memory, device_state) = tokio::try_join!(memory, in_slot(snapshot.id.state_file_name()))?;
    prefault::start(node, snapshot, &memory);
    Ok(Origin::Snapshot { memory, device_state })
}

/// Why the storage process last failed the VM in `slot`, if it has.
pub(crate) async fn storage_fault(node: &Node, slot: &str, origin: SnapshotId) -> Option<String> {
    let of_disk = node.storage.fault(slot).await.ok()?;
    if of_disk.is_some() { of_disk } else { node.storage.fault(&origin.to_string()).await.ok()? }
}

/// Fails if a guest is waiting for its storage.
pub(crate) fn check_flow(stalls: Stalls) -> Result<()> {
    match stalls {
        Stalls { write: true, .. } => Err(Error::AwaitsRoom),
        Stalls { read: true, .. } => Err(Error::Stalled),
        _ => Ok(()),
    }
}

async fn explained(node: &Node, slot: &Slot, origin: &Snapshot, error: Error) -> Error {
    match storage_fault(node, &slot.id, origin.id).await {
        Some(fault) if matches!(error, Error::Engine(_) | Error::Guest(_)) => {
            Error::Unreadable { fault, source: error.into() }
        }
        _ => error,
    }
}

/// An engine may refuse a snapshot from another kind of host for a reason that no check foresaw. Another
/// node may then still restore it.
fn blamed_on_host(host: &Provenance, snapshot: &Snapshot, error: Error) -> Error {
    let origin = &snapshot.provenance;
    match error {
        Error::Engine(vmm::Error::Refused { .. } | vmm::Error::Exited { .. })
            if snapshot.has_memory() && !host.is_like(origin) =>
        {
            Error::Incompatible(format!(
                "it was captured by {} on {} under Linux {}, and this node's engine refuses it ({})",
                origin.engine,
                origin.cpu,
                origin.host_kernel,
                error.with_causes()
            ))
        }
        other => other,
    }
}

/// Gives a slot all that depends on the VM which is to run in it.
async fn fit_out(
    node: &Arc<Node>,
    slot: &Slot,
    cgroup: Option<Cgroup>,
    snapshot: &Snapshot,
    disk: Image,
    egress: Option<&Policy>,
) -> Result<Spec> {
    let (machine, namespace) = (snapshot.machine, &slot.link.namespace);
    // A restored guest's processes run from the first instant.
    let policy = async {
        match egress {
            Some(policy) => namespace.set_policy(policy).await,
            None => namespace.hold().await,
        }
    };
    let limits = node.blocking(move |_| Ok(cgroup.iter().try_for_each(|it| it.limit(machine))?));
    let disk =
        node.metrics.step("export_disk", node.storage.export_disk(&slot.id, disk, &slot.dir));
    // Each runs to its end, so that nothing is made after the slot has been cleared.
    let (origin, disk, policy, limits) =
        tokio::join!(origin_of(node, slot, snapshot), disk, policy, limits);
    policy?;
    limits?;
    let mut spec = Spec::new(machine, origin?, disk?);
    spec.disk_rate = node.config.disk_rate;
    Ok(spec)
}
