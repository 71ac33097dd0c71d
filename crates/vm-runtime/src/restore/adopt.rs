//! Takes over the VMs that an earlier server left running, and explains those that died meanwhile.

use std::time::UNIX_EPOCH;

use node_store::Snapshot;
use sandbox_model::{Cause, Placement, Reason};
use sandbox_net::Policy;
use snapshot_repo::Manifest;
use storaged::Status;
use vmm::{Exit, Process};

use super::Launcher;
use crate::error::{Error, Result};
use crate::micro_vm::MicroVm;

/// What is left of a VM that has died.
pub struct Remains {
    /// Why it died.
    pub cause: Cause,
    /// Whether its disk is still exported, and so can be saved.
    pub has_disk: bool,
    /// The last output of its console and its VMM.
    pub console: String,
}

impl Launcher {
    /// Takes over a VM, or returns `None` if it is dead or has lost its disk. The guest of an adopted VM may
    /// be frozen.
    ///
    /// `origin` is the snapshot that the VM started from, `head` is its last acknowledged capture, or else
    /// has the disk of `origin` with the volumes that the VM has got since, and
    /// `exports` is the storage process's present status.
    pub async fn adopt(
        &self,
        sandbox_id: &str,
        placement: &Placement,
        origin: &Snapshot,
        head: &Snapshot,
        egress: &Policy,
        exports: &Status,
    ) -> Result<Option<MicroVm>> {
        let dir = self.slots.dir_of(&placement.slot);
        let Some(process) = Process::find(&dir)? else { return Ok(None) };
        if !exports.disks.contains(&placement.slot) {
            return Ok(None);
        }
        let engine = self.engines.main();
        if placement.engine.name != engine.info().name {
            let needed = Box::new(placement.engine.clone());
            return Err(Error::WrongEngine { needed, available: Box::new(engine.info().clone()) });
        }
        let adopted = async {
            let slot = self.slots.adopt(&placement.slot, &process).await?;
            slot.apply_policy(sandbox_id, Some(egress)).await?;
            let engine_vm = engine.adopt(&dir, process.clone()).await?;
            let mut vm = self.assemble(
                slot,
                engine_vm,
                placement.engine.clone(),
                origin,
                self.storage.died(),
            );
            vm.link.set_envd_revision(head.guest.envd_revision);
            vm.volume_drives = placement.volume_drives;
            if head.has_memory() {
                vm.base = Manifest::clone(head);
            } else {
                // The VM has not been captured yet, and `head` only adds volumes to what it started from.
                vm.base.volumes.clone_from(&head.volumes);
            }
            vm.base_disk = head.clone();
            // The last server may have died before it rebased the disk on `head`.
            if let Some(previous) = head.parent.filter(|_| head.id != origin.id) {
                vm.exported_bases.extend(self.capturer.snapshots.get(previous).await?);
            }
            Result::<_>::Ok(vm)
        };
        match adopted.await {
            Ok(vm) => Ok(Some(vm)),
            // A VM that is still alive must not be reported as dead, so return `None` only if it has just exited.
            Err(error) => match Process::find(&dir)? {
                Some(alive) => Err(Error::Unadoptable { pid: alive.pid(), source: error.into() }),
                None => Ok(None),
            },
        }
    }

    /// Finds out why a VM could not be [adopted](Self::adopt), and what is left of it. Call it after `adopt`
    /// has returned `None`.
    pub async fn examine(&self, placement: &Placement, exports: &Status) -> Result<Remains> {
        let dir = self.slots.dir_of(&placement.slot);
        let has_disk = exports.disks.contains(&placement.slot);
        let cause = if has_disk {
            Cause::of_exit(
                Exit::found_in(&dir),
                self.storage.fault(&dir, placement.origin, UNIX_EPOCH).await.map(|it| it.message),
            )
        } else if Process::find(&dir)?.is_some() {
            Cause::storage_died()
        } else {
            // Both processes are gone, so the host went down.
            Reason::NodeLost.into()
        };
        Ok(Remains { cause, has_disk, console: vmm::last_output(&dir) })
    }

    /// Removes all that earlier servers left, except for the `adopted` VMs, and for the `dead` ones whose disks are yet to
    /// be saved. The caller must not start a VM meanwhile.
    pub async fn remove_all_but(
        &self,
        adopted: impl Iterator<Item = &MicroVm>,
        dead: impl Iterator<Item = &Placement>,
    ) -> Result<()> {
        let in_use = Vec::from_iter(adopted.map(|vm| &vm.slot));
        self.slots.remove_all_but(&in_use, &Vec::from_iter(dead.map(|vm| &vm.slot))).await
    }
}
