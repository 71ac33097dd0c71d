//! The live exports, by name.

mod takeover;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use blockdev::{Device, Export, Exporter, Kind};
use blockdev_fuse::Mount;
use overlaybd_lite::{Disk, LayerId, Stack, merge};
use snapshot_repo::WorkingSet;

use crate::devices::{DiskDevice, History};
use crate::disk_export::{DiskExport, Lower};
use crate::error::{Error, cannot};
use crate::files::Files;
use crate::memories::Memories;
use crate::protocol::{Fault, Image, Remote, Stalls, Status};
use crate::saved::{SavedExport, SavedState};
use crate::stacks::{Caching, Stacks};

pub(crate) struct Exports {
    pub(crate) files: Arc<Files>,
    disks: Mutex<HashMap<String, Arc<DiskExport>>>,
    pub(crate) memories: Memories,
    /// The exports that could not be taken over. Each history has the cause as its fault.
    lost: Mutex<HashMap<String, Arc<History>>>,
    disk_stacks: Arc<Stacks>,
    preferred: Option<Box<dyn Exporter>>,
    fall_back: bool,
    mount: Arc<Mount>,
    saved: Arc<SavedState>,
}

impl Exports {
    pub(crate) fn new(mount: Mount, layers: &Path, saved: SavedState) -> Self {
        let files = Arc::new(Files::new(layers));
        let mount = Arc::new(mount);
        let saved = Arc::new(saved);
        Self {
            disks: Mutex::default(),
            memories: Memories::new(files.clone(), mount.clone(), saved.clone()),
            lost: Mutex::default(),
            disk_stacks: Arc::new(Stacks::new(files.clone(), Caching::InLayers)),
            files,
            preferred: None,
            fall_back: true,
            mount,
            saved,
        }
    }

    pub(crate) fn connect(&self, remote: &Remote) -> Result<(), Error> {
        self.files.connect(remote)?;
        self.saved.save_remote(remote).map_err(cannot("save the repository's settings"))
    }

    pub(crate) fn prefer(&mut self, exporter: Box<dyn Exporter>, fall_back: bool) {
        self.preferred = Some(exporter);
        self.fall_back = fall_back;
    }

    fn exporter(&self) -> &dyn Exporter {
        self.preferred.as_deref().unwrap_or(&*self.mount)
    }

    pub(crate) fn status(&self) -> Status {
        Status {
            disk_export: self.exporter().kind(),
            disks: lock(&self.disks).keys().cloned().collect(),
            memories: self.memories.names(),
            cache_size: self.files.cache().map_or(0, |cache| cache.size()),
            peer_address: self.files.peer_address(),
            exports_id: self.saved.id(),
            program: crate::program_id(),
        }
    }

    pub(crate) fn add_disk(
        &self,
        name: String,
        image: &Image,
        scratch: &Path,
    ) -> Result<PathBuf, Error> {
        match self.disk(&name) {
            // The client repeats its request if the last storage process died before it answered.
            Ok(disk) if disk.scratch == scratch => return Ok(disk.export.path().to_owned()),
            Ok(_) => {
                return Err(cannot("export the disk")(std::io::ErrorKind::AlreadyExists.into()));
            }
            Err(_) => {}
        }
        let disk =
            self.open_disk(&name, image, scratch).inspect_err(|_| self.saved.forget(&name))?;
        let path = disk.export.path().to_owned();
        lock(&self.disks).insert(name, Arc::new(disk));
        Ok(path)
    }

    fn open_disk(&self, name: &str, image: &Image, scratch: &Path) -> Result<DiskExport, Error> {
        let stack = self.disk_stacks.open(image)?;
        let files = self.saved.files_of(name).map_err(cannot("save the export"))?;
        let mut disk = Disk::new(Stack::clone(&stack), scratch)?;
        if let Some(journal) = files.journal.path() {
            disk = disk.with_journal(journal)?;
        }
        let device = DiskDevice::unopened(image.size, History::new(&files));
        device.set_content(Ok(disk));
        let (export, kind) =
            self.export(name, device.clone()).map_err(cannot("export the disk"))?;
        let saved = SavedExport {
            scratch: Some(scratch.to_owned()),
            device: (kind != Kind::Fuse).then(|| export.path().to_owned()),
            ..SavedExport::of(image)
        };
        files
            .export
            .save(&saved)
            .inspect_err(|_| drop(export.close()))
            .map_err(cannot("save the export"))?;
        let lower =
            Arc::new(Mutex::new(Lower { saved, file: files.export, shared_stack: Some(stack) }));
        Ok(DiskExport {
            export,
            device,
            scratch: scratch.to_owned(),
            may_have_lost_write: false,
            lower,
        })
    }

    fn export(
        &self,
        name: &str,
        device: Arc<dyn Device>,
    ) -> std::io::Result<(Box<dyn Export>, Kind)> {
        match self.exporter().export(name, Arc::clone(&device)) {
            Err(error) if self.preferred.is_some() && self.fall_back => {
                tracing::warn!(%error, "cannot export a disk through {}; using FUSE", self.exporter().kind());
                Ok((self.mount.export(name, device)?, Kind::Fuse))
            }
            outcome => Ok((outcome?, self.exporter().kind())),
        }
    }

    pub(crate) fn disk(&self, name: &str) -> Result<Arc<DiskExport>, Error> {
        lock(&self.disks).get(name).cloned().ok_or_else(|| Error::NoSuchDisk(name.to_owned()))
    }

    pub(crate) fn rebase_disk(&self, name: &str, image: &Image) -> Result<(), Error> {
        self.disk(name)?.rebase(image, self.disk_stacks.open(image)?)
    }

    pub(crate) fn merge(&self, layers: &[LayerId], into: &Path) -> Result<Vec<LayerId>, Error> {
        let layers = self.disk_stacks.layers(&Image::new(0, layers.into()))?;
        Ok(merge(&layers, into)?.iter().map(|layer| layer.id).collect())
    }

    pub(crate) fn measure(&self, image: &Image) -> Result<u64, Error> {
        Ok(self.disk_stacks.layers(image)?.iter().map(|layer| layer.size()).max().unwrap_or(0))
    }

    pub(crate) fn prefetch(
        &self,
        memory: &Image,
        disk: &Image,
        set: &WorkingSet,
    ) -> Result<(), Error> {
        if self.files.cache().is_none() {
            return Ok(());
        }
        self.disk_stacks.expect(disk);
        let memory_stack = self.memories.stacks.open(memory)?;
        let disk_stack = self.disk_stacks.open(disk)?;
        self.files.prefetch([
            (memory, &*memory_stack, &set.memory[..]),
            (disk, &*disk_stack, &set.disk[..]),
        ]);
        Ok(())
    }

    /// The histories of a disk, or of the files of a memory.
    fn histories(&self, name: &str) -> Vec<Arc<History>> {
        let mut histories = self.memories.histories(name);
        histories.extend(self.disk(name).map(|disk| disk.device.history.clone()));
        histories.extend(lock(&self.lost).get(name).cloned());
        histories
    }

    pub(crate) fn working_set(&self, memory: &str, disk: &str) -> WorkingSet {
        let mut set = WorkingSet::default();
        set.memory = self.memories.touched(memory);
        set.disk = self.disk(disk).map(|it| it.device.history.touched.ranges()).unwrap_or_default();
        set
    }

    pub(crate) fn troubled(&self) -> Vec<String> {
        let Status { disks, memories, .. } = self.status();
        let is_troubled = |name: &String| self.histories(name).iter().any(|it| it.is_troubled());
        let lost = Vec::from_iter(lock(&self.lost).keys().cloned());
        disks.into_iter().chain(memories).filter(is_troubled).chain(lost).collect()
    }

    pub(crate) fn stalls(&self, name: &str) -> Stalls {
        let each = Vec::from_iter(self.histories(name).iter().map(|history| history.stalls()));
        Stalls {
            read: each.iter().any(|stalls| stalls.read),
            write: each.iter().any(|stalls| stalls.write),
            disk: each.iter().any(|stalls| stalls.disk),
        }
    }

    pub(crate) fn fault(&self, name: &str) -> Option<Fault> {
        self.histories(name).iter().filter_map(|history| history.fault()).max_by_key(|it| it.at)
    }

    pub(crate) fn abandon(&self, name: &str) {
        if let Ok(disk) = self.disk(name) {
            disk.device.history.abandon();
        }
    }

    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        self.abandon(name);
        lock(&self.lost).remove(name);
        let Some(disk) = lock(&self.disks).remove(name) else { return self.memories.remove(name) };
        self.saved.forget(name);
        disk.export.close().map_err(cannot("remove the export"))
    }

    pub(crate) fn remove_all(&self) -> Result<(), Error> {
        let Status { disks, memories, .. } = self.status();
        let removed = disks.iter().chain(&memories).map(|name| self.remove(name));
        removed.fold(Ok(()), Result::and).and(self.memories.close_unused(0))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}
