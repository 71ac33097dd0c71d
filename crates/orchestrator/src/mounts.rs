//! Gives a sandbox's VM its volumes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use node_store::{Snapshot, Snapshots};
use node_tasks::{lock, warn_if_failed};
use sandbox_model::{Sandbox, SandboxId, VolumeAccess, VolumeMount};
use snapshot_repo::Manifest;
use vm_runtime::{Vm, VolumeToLoad, volume_drives_for};
use volume_store::{Volume, VolumeStore, Writer};

use crate::error::{Error, Result};

pub(crate) struct Mounter {
    pub(crate) node_id: Arc<str>,
    pub(crate) store: VolumeStore,
    pub(crate) snapshots: Snapshots,
    /// The mounts of the sandboxes that are being started, and so are not in the registry yet.
    pub(crate) starting: Mutex<HashMap<SandboxId, Vec<VolumeMount>>>,
}

/// While this exists, a sandbox that is being started counts as a user of its volumes.
pub(crate) struct Starting<'a> {
    mounter: &'a Mounter,
    id: SandboxId,
}

impl Drop for Starting<'_> {
    fn drop(&mut self) {
        lock(&self.mounter.starting).remove(&self.id);
    }
}

/// Fails unless a VM that starts from `origin` can be given volumes.
pub(crate) fn check_takes_volumes(origin: &Manifest) -> Result<()> {
    if volume_drives_for(origin) == 0 {
        return Err(Error::Invalid(
            "volumes need a later template than those of AgentENV 0.1.0: build the template again"
                .into(),
        ));
    }
    Ok(())
}

impl Mounter {
    /// Call this before `sandbox` becomes a volume's writer, and keep the result until the sandbox is in the registry.
    pub(crate) fn note_starting(&self, sandbox: &Sandbox) -> Starting<'_> {
        lock(&self.starting).insert(sandbox.id.clone(), sandbox.volumes.clone());
        Starting { mounter: self, id: sandbox.id.clone() }
    }

    /// What marks the sandbox `id`, which this node is starting, as a volume's writer.
    pub(crate) fn writer(&self, id: &SandboxId) -> Writer {
        Writer { sandbox: id.clone(), node: self.node_id.to_string(), is_done: false }
    }

    /// Readies the present content of each volume that `sandbox` has, and `origin` lacks.
    pub(crate) async fn missing(
        &self,
        sandbox: &Sandbox,
        origin: &Manifest,
    ) -> Result<Vec<VolumeToLoad>> {
        let mut missing = Vec::new();
        for mount in &sandbox.volumes {
            if !origin.volumes.iter().any(|present| mount.matches(present)) {
                check_takes_volumes(origin)?;
                let volume = self.store.find(&mount.volume).await.map_err(|error| match error {
                    // For an SDK, a 404 would mean that the sandbox is missing.
                    volume_store::Error::NoSuchVolume(_) => {
                        Error::VolumeDeleted(mount.name.clone())
                    }
                    other => other.into(),
                })?;
                missing.push(self.ready(mount, &volume).await?);
            }
        }
        Ok(missing)
    }

    /// Fails if `sandbox`, by going from the state `head` to `target`, would undo what others have written to a volume
    /// that it is the writer of.
    pub(crate) async fn check_rollback(
        &self,
        sandbox: &Sandbox,
        head: &Manifest,
        target: &Manifest,
    ) -> Result<()> {
        for mount in sandbox.volumes.iter().filter(|it| it.access == VolumeAccess::Writer) {
            let began_as = |state: &Manifest| {
                state.volumes.iter().find(|copy| mount.matches(copy)).map(|copy| copy.began_as)
            };
            let Some(content) = began_as(target) else { continue };
            if began_as(head) != Some(content)
                && self.store.find(&mount.volume).await?.content.manifest.id != content
            {
                return Err(Error::VolumeNewer(mount.name.clone()));
            }
        }
        Ok(())
    }

    /// Readies the content of `volume` for `mount`.
    pub(crate) async fn ready(&self, mount: &VolumeMount, volume: &Volume) -> Result<VolumeToLoad> {
        Ok(VolumeToLoad {
            id: mount.volume.clone(),
            name: mount.name.clone(),
            path: mount.path.clone(),
            read_only: mount.access == VolumeAccess::ReadOnly,
            content: self.store.check_out(volume).await?,
        })
    }

    /// Returns a VM that has just started, with its sandbox's head. If this fails, the VM is ended.
    pub(crate) async fn with_head(&self, vm: Box<dyn Vm>) -> Result<(Box<dyn Vm>, Snapshot)> {
        match self.first_head(vm.as_ref()).await {
            Ok(head) => Ok((vm, head)),
            Err(error) => {
                vm.end().await;
                Err(error)
            }
        }
    }

    /// Returns the VM's origin. If the VM has further volumes, this returns a snapshot of the origin's disk and all those
    /// volumes, which keeps their layers on this node.
    async fn first_head(&self, vm: &dyn Vm) -> Result<Snapshot> {
        let origin = vm.origin().clone();
        if vm.volumes().len() == origin.volumes.len() {
            return Ok(origin);
        }
        let guest = origin.guest_to_inherit();
        let mut head =
            Manifest::new(origin.machine, origin.disk_size, guest, origin.provenance.clone());
        head.parent = Some(origin.id);
        head.lineage.clone_from(&origin.lineage);
        head.disk.clone_from(&origin.disk);
        head.volumes = vm.volumes().to_vec();
        Ok(self.snapshots.add(head).await?)
    }

    /// Notes in each volume that `sandbox` was the writer of that it has ended. A failure is only logged: whoever wants
    /// the volume next then finds that out.
    pub(crate) async fn release(&self, sandbox: &Sandbox) {
        for mount in sandbox.volumes.iter().filter(|it| it.access == VolumeAccess::Writer) {
            warn_if_failed(
                "release a volume",
                self.store.release(&mount.volume, &sandbox.id).await,
            );
        }
    }
}
