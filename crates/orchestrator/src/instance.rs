//! A VM in its slot, from its start to its end. [`crate::capture`] has the way back to a snapshot.

use std::os::fd::AsFd;
use std::sync::Arc;

use envd_proto::control::Init;
use envd_proto::net::GUEST_MAC;
use sandbox_net::Policy;
use storaged::Image;
use vmm::{Context, EngineInfo, Origin, Spec, Vm};

use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::sandbox::{Placement, Record};
use crate::slot::Slot;
use crate::store::Snapshot;
use crate::turn::Turn;
use crate::{boot, greet};

pub(crate) struct Instance {
    pub(crate) slot: Slot,
    pub(crate) vm: Box<dyn Vm>,
    pub(crate) engine: EngineInfo,
    /// What the VM started from. It has that snapshot's memory file mapped until it ends.
    pub(crate) origin: Snapshot,
}

impl Instance {
    /// Starts a VM from `snapshot`, as the sandbox of `record`.
    pub(crate) async fn launch(
        node: &Arc<Node>,
        turn: Turn,
        snapshot: &Snapshot,
        record: &Record,
    ) -> Result<Self> {
        Self::start(node, turn, snapshot, &greet::identity(record), &record.sandbox.egress).await
    }

    /// Restores `snapshot`, or boots it if it has no memory. If this fails, nothing is left.
    pub(crate) async fn start(
        node: &Arc<Node>,
        turn: Turn,
        snapshot: &Snapshot,
        identity: &Init,
        egress: &Policy,
    ) -> Result<Self> {
        let origin = origin_of(node, snapshot).await?;
        let slot = node.metrics.step("network", Slot::create(node)).await?;
        let vm = match start_vm(node, &slot, snapshot, origin, egress).await {
            Ok(vm) => vm,
            Err(error) => {
                slot.destroy(node).await;
                return Err(error);
            }
        };
        let instance =
            Self { slot, vm, engine: node.engine.info().clone(), origin: snapshot.clone() };
        let greeting = greet::introduce(&instance.slot.link, &snapshot.guest.control_key, identity);
        let greeting =
            instance.vm.process().watch("reach the guest's agent", turn.patience, greeting);
        let step = if snapshot.has_memory() { "greet" } else { "boot" };
        let greeted = node.metrics.step(step, turn.spend(greeting)).await;
        match greeted.unwrap_or_else(|| Err(Error::NoSuchSandbox(identity.sandbox_id.clone()))) {
            Ok(()) => Ok(instance),
            Err(error) => {
                instance.end(node).await;
                Err(error)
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

    /// Ends the VM. Its slot is taken apart in the background, since nobody needs to wait for that.
    pub(crate) async fn end(self, node: &Arc<Node>) {
        let Self { slot, vm, origin, .. } = self;
        slot.link.ended.cancel();
        warn_if_failed("end a VM", vm.process().kill().await.map_err(Into::into));
        let shared = Arc::clone(node);
        node.tasks.spawn(async move {
            drop(vm);
            slot.destroy(&shared).await;
            drop(origin);
        });
    }
}

async fn origin_of(node: &Node, snapshot: &Snapshot) -> Result<Origin> {
    if !snapshot.has_memory() {
        let assets = boot::assets(node)?;
        return Ok(Origin::Boot {
            kernel: assets.kernel().into(),
            initramfs: assets.initramfs().into(),
        });
    }
    let (needed, available) = (&snapshot.provenance.engine, node.engine.info());
    if !available.restores(needed) {
        return Err(Error::WrongEngine {
            what: format!("snapshot {}", snapshot.id),
            needed: needed.clone().into(),
            available: available.clone().into(),
        });
    }
    // The file is named for the snapshot, so all that are restored from it share its cache.
    let image = Image { size: snapshot.machine.memory_bytes(), layers: snapshot.memory.clone() };
    let name = snapshot.id.to_string();
    let memory =
        node.metrics.step("export_memory", node.storage.export_memory(&name, image)).await?;
    Ok(Origin::Snapshot {
        memory,
        device_state: node.store.dir.join(snapshot.id.state_file_name()),
    })
}

async fn start_vm(
    node: &Node,
    slot: &Slot,
    snapshot: &Snapshot,
    origin: Origin,
    egress: &Policy,
) -> Result<Box<dyn Vm>> {
    // A restored guest's processes run from the first instant.
    slot.link.namespace.set_policy(egress).await?;
    let image = Image { size: snapshot.disk_size, layers: snapshot.disk.clone() };
    let network = slot.link.namespace.as_fd().try_clone_to_owned();
    let disk = node.storage.export_disk(&slot.id, image, &slot.dir);
    let spec = Spec {
        dir: slot.dir.clone(),
        machine: snapshot.machine,
        origin,
        disk: node.metrics.step("export_disk", disk).await?,
        network: network.cannot("share the network namespace")?,
        tap: sandbox_net::TAP_NAME.to_owned(),
        mac: GUEST_MAC,
        uid: slot.uid(),
    };
    Ok(node.metrics.step("vmm", node.engine.start(spec)).await?)
}
