//! Gives a running VM a volume.
//!
//! No device can be added to a running VM. So each VM is booted with a few empty drives, and a volume is *loaded* into
//! one of those: its disk is exported, the VMM is told to serve that, and the guest learns the drive's new size.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use envd_proto::volume::{self, Drive};
use node_store::{Snapshot, images};
use node_tasks::warn_if_failed;
use sandbox_model::{MAX_VOLUMES, cannot};
use snapshot_repo::{Manifest, Mount};

use crate::disks::Disk;
use crate::error::{Error, Result};
use crate::interface::{PendingVolumes, VolumeToLoad};
use crate::micro_vm::MicroVm;

/// How long a guest has to mount a volume, which may involve replaying its journal from the repository.
const MOUNT_TIMEOUT: Duration = Duration::from_secs(45);

/// When in its life a VM mounts a volume.
pub(crate) enum Phase {
    /// Before any client can reach it.
    Starting,
    InUse,
}

/// How many drives for volumes a VM has that starts from `origin`.
pub fn volume_drives_for(origin: &Manifest) -> usize {
    if origin.has_memory() {
        origin.volume_drives.min(MAX_VOLUMES)
    } else if origin.guest.envd_revision == 0 {
        // Its envd could not mount one. Without the drives, its snapshots stay readable for nodes of its own release.
        0
    } else {
        MAX_VOLUMES
    }
}

/// Exports the disk of one of a VM's volumes, and returns its path.
pub(crate) async fn export(
    storage: &storaged::Client,
    slot_dir: &Path,
    mount: &Mount,
) -> Result<PathBuf> {
    let Disk { export, folder } = Disk::volume(slot_dir, mount.drive);
    fs::create_dir(&folder).map_err(cannot("create", &folder))?;
    Ok(storage.export_disk(&export, images::of_stack(mount.stack.clone()), &folder).await?)
}

/// The drive of `mount`, as envd knows it.
pub fn drive_of(mount: &Mount) -> Drive {
    Drive { position: mount.drive, size: mount.stack.size }
}

impl MicroVm {
    /// Loads each of `volumes` into a free drive, and has the guest mount it. No client may be using the VM yet.
    pub async fn add_volumes(&mut self, volumes: Vec<VolumeToLoad>) -> Result<()> {
        let loaded = self.load_all(volumes.into()).await?;
        self.mount_all(&loaded).await
    }

    /// This needs nothing of the guest, which may not have answered yet.
    pub(crate) async fn load_all(&mut self, volumes: PendingVolumes) -> Result<Vec<Mount>> {
        let mut loaded = Vec::new();
        for volume in volumes.receive().await? {
            loaded.push(self.load_into_free_drive(volume).await?);
        }
        Ok(loaded)
    }

    pub(crate) async fn mount_all(&self, loaded: &[Mount]) -> Result<()> {
        for mount in loaded {
            self.mount(mount, Phase::Starting).await?;
        }
        Ok(())
    }

    pub(crate) async fn load_into_free_drive(&mut self, volume: VolumeToLoad) -> Result<Mount> {
        let VolumeToLoad { id, name, path, read_only, content } = volume;
        // A drive is loaded only once in a VM's life, even if that failed.
        let is_free = |drive: &usize| !Disk::volume(&self.slot.dir, *drive).folder.exists();
        let drive = (0..self.volume_drives).find(is_free).ok_or(Error::NoFreeDrive)?;
        let (began_as, stack) = (content.id, content.disk_stack());
        let mount = Mount { drive, volume: id, name, began_as, path, read_only, stack };
        self.load(&mount, content).await?;
        self.base.volumes.push(mount.clone());
        Ok(mount)
    }

    /// Loads and mounts the volumes of the snapshot that the VM has just booted from.
    pub(crate) async fn mount_volumes_after_boot(&mut self) -> Result<()> {
        let origin = self.origin.clone();
        for mount in &origin.volumes {
            self.load(mount, origin.clone()).await?;
            match self.mount(mount, Phase::Starting).await {
                // The guest may have put a file at that path. It must still boot, and its copy is kept.
                refused @ Err(Error::MountRefused { .. }) => {
                    warn_if_failed("mount a volume", refused)
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// `source` has the layers of `mount`.
    async fn load(&mut self, mount: &Mount, source: Snapshot) -> Result<()> {
        self.exported_bases.push(source);
        let timings = &self.capturer.timings;
        let exported = export(&self.storage.client, &self.slot.dir, mount);
        let path = timings.step("export_volume", exported).await?;
        let load = self.engine_vm.load_drive(mount.drive, &path, self.disk_rate);
        Ok(timings.step("load_volume", load).await?)
    }

    pub(crate) async fn mount(&self, mount: &Mount, phase: Phase) -> Result<()> {
        let request = volume::Mount {
            drive: drive_of(mount),
            path: mount.path.clone(),
            read_only: mount.read_only,
            is_starting: matches!(phase, Phase::Starting),
        };
        let call = async {
            let mut envd = self.link.envd().await?;
            envd.mount(&self.link.control_key, &request).await.map_err(|error| match error {
                envd_client::Error::Refused { message, .. } => {
                    Error::MountRefused { volume: mount.name.clone(), message }
                }
                other => other.into(),
            })?;
            self.link.keep_for_reuse(envd).await
        };
        let call = self.link.vmm.watch("mount a volume", MOUNT_TIMEOUT, call);
        self.capturer.timings.step("mount_volume", call).await
    }
}
