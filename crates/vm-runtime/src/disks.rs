//! Names a VM's exported disks: its root disk, and one for each of its volumes.
//!
//! Each disk has a folder for its writes, which is made before the disk is exported. So the slot's folder shows
//! which disks may exist.

use std::path::{Path, PathBuf};

use sandbox_model::MAX_VOLUMES;
use snapshot_repo::Manifest;

pub(crate) struct Disk {
    /// The name that the storage process knows it by. It is the path of `folder` among the slots, with a dot for a slash.
    pub(crate) export: String,
    pub(crate) folder: PathBuf,
}

impl Disk {
    pub(crate) fn root(slot_dir: &Path) -> Self {
        let slot = slot_dir.file_name().unwrap_or_default();
        Self { export: slot.to_string_lossy().into_owned(), folder: slot_dir.to_owned() }
    }

    pub(crate) fn volume(slot_dir: &Path, drive: usize) -> Self {
        let name = format!("drive{drive}");
        Self {
            export: format!("{}.{name}", Self::root(slot_dir).export),
            folder: slot_dir.join(name),
        }
    }

    /// The root disk, and then the disk of each of the volumes of `snapshot`.
    pub(crate) fn all_of(slot_dir: &Path, snapshot: &Manifest) -> Vec<Self> {
        let volumes = snapshot.volumes.iter().map(|mount| Self::volume(slot_dir, mount.drive));
        [Self::root(slot_dir)].into_iter().chain(volumes).collect()
    }

    /// Every disk that may be exported for a slot, with the root disk first.
    pub(crate) fn all_in(slot_dir: &Path) -> Vec<Self> {
        let volumes = (0..MAX_VOLUMES).map(|drive| Self::volume(slot_dir, drive));
        [Self::root(slot_dir)].into_iter().chain(volumes.filter(|it| it.folder.exists())).collect()
    }
}
