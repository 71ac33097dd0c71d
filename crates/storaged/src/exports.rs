//! The live exports, by name.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use blockdev::{Device, Export, Exporter};
use blockdev_fuse::Mount;
use overlaybd_lite::{Disk, Layer, LayerId, Stack, merge};
use snapshot_repo::WorkingSet;

use crate::caching::Caching;
use crate::devices::{DiskDevice, History, MemoryDevice};
use crate::error::{Error, cannot};
use crate::files::Files;
use crate::protocol::{Fault, Image, Stalls, Status};
use crate::stacks::Stacks;

/// How many sealed layers may wait in a disk's scratch folder before they are merged.
const MAX_UNTAKEN: usize = 8;

pub(crate) struct Exports {
    pub(crate) files: Arc<Files>,
    disks: Mutex<HashMap<String, Arc<DiskExport>>>,
    memories: Mutex<HashMap<String, MemoryExport>>,
    disk_stacks: Stacks,
    memory_stacks: Stacks,
    preferred: Option<Box<dyn Exporter>>,
    fall_back: bool,
    mount: Mount,
}

struct MemoryExport {
    export: Box<dyn Export>,
    history: Arc<History>,
}

pub(crate) struct DiskExport {
    export: Box<dyn Export>,
    device: Arc<DiskDevice>,
    scratch: PathBuf,
    /// Keeps the disk's lower stack alive in [`Stacks`], so that other disks on the same image share it.
    lower: Mutex<Arc<Stack>>,
}

impl Exports {
    pub(crate) fn new(mount: Mount, layers: &Path) -> Self {
        let files = Arc::new(Files::new(layers));
        Self {
            disks: Mutex::default(),
            memories: Mutex::default(),
            disk_stacks: Stacks::new(files.clone(), Caching::InLayers),
            memory_stacks: Stacks::new(files.clone(), Caching::InExport),
            files,
            preferred: None,
            fall_back: true,
            mount,
        }
    }

    pub(crate) fn prefer(&mut self, exporter: Box<dyn Exporter>, fall_back: bool) {
        self.preferred = Some(exporter);
        self.fall_back = fall_back;
    }

    fn exporter(&self) -> &dyn Exporter {
        self.preferred.as_deref().unwrap_or(&self.mount)
    }

    pub(crate) fn status(&self) -> Status {
        Status {
            disk_export: self.exporter().kind(),
            disks: lock(&self.disks).keys().cloned().collect(),
            memories: lock(&self.memories).keys().cloned().collect(),
            cache_size: self.files.cache().map_or(0, |cache| cache.size()),
            peer_address: self.files.peer_address(),
        }
    }

    pub(crate) fn add_disk(
        &self,
        name: String,
        image: &Image,
        scratch: &Path,
    ) -> Result<PathBuf, Error> {
        if lock(&self.disks).contains_key(&name) {
            return Err(cannot("export the disk")(std::io::ErrorKind::AlreadyExists.into()));
        }
        let lower = self.disk_stacks.open(image)?;
        let device =
            Arc::new(DiskDevice(Disk::new(Stack::clone(&lower), scratch)?, Arc::default()));
        let export = self.export(&name, device.clone()).map_err(cannot("export the disk"))?;
        let path = export.path().to_owned();
        lock(&self.disks).insert(
            name,
            Arc::new(DiskExport {
                export,
                device,
                scratch: scratch.to_owned(),
                lower: lower.into(),
            }),
        );
        Ok(path)
    }

    fn export(&self, name: &str, device: Arc<dyn Device>) -> std::io::Result<Box<dyn Export>> {
        match self.exporter().export(name, Arc::clone(&device)) {
            Err(error) if self.preferred.is_some() && self.fall_back => {
                tracing::warn!(%error, "cannot export a disk through {}; using FUSE", self.exporter().kind());
                self.mount.export(name, device)
            }
            outcome => outcome,
        }
    }

    pub(crate) fn disk(&self, name: &str) -> Result<Arc<DiskExport>, Error> {
        lock(&self.disks).get(name).cloned().ok_or_else(|| Error::NoSuchDisk(name.to_owned()))
    }

    pub(crate) fn rebase_disk(&self, name: &str, image: &Image) -> Result<(), Error> {
        let disk = self.disk(name)?;
        let lower = self.disk_stacks.open(image)?;
        disk.device.0.rebase(Stack::clone(&lower))?;
        *lock(&disk.lower) = lower;
        Ok(())
    }

    pub(crate) fn add_memory(&self, name: String, image: &Image) -> Result<PathBuf, Error> {
        let history = Arc::<History>::default();
        let device = Arc::new(MemoryDevice(self.memory_stacks.open(image)?, history.clone()));
        let mut memories = lock(&self.memories);
        if !memories.contains_key(&name) {
            let export =
                self.mount.export_memory(&name, device).map_err(cannot("export the memory"))?;
            memories.insert(name.clone(), MemoryExport { export, history });
        }
        Ok(memories[&name].export.path().to_owned())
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
        let Some(cache) = self.files.cache() else { return Ok(()) };
        self.disk_stacks.expect(disk);
        let mut wanted = Vec::new();
        for (stacks, image, ranges) in
            [(&self.memory_stacks, memory, &set.memory), (&self.disk_stacks, disk, &set.disk)]
        {
            let stack = stacks.open(image)?;
            let blobs = Vec::from_iter(image.layers.iter().map(|id| self.files.blob(*id)));
            let parts = ranges.iter().flat_map(|range| stack.locate(range.clone()));
            wanted.extend(parts.filter_map(|(position, range)| Some((blobs[position]?, range))));
        }
        cache.prefetch(wanted);
        Ok(())
    }

    fn history(&self, name: &str) -> Option<Arc<History>> {
        let of_disk = self.disk(name).ok().map(|disk| disk.device.1.clone());
        of_disk.or_else(|| lock(&self.memories).get(name).map(|memory| memory.history.clone()))
    }

    pub(crate) fn working_set(&self, memory: &str, disk: &str) -> WorkingSet {
        let touched = |name| self.history(name).map(|it| it.touched.ranges()).unwrap_or_default();
        let mut set = WorkingSet::default();
        set.memory = touched(memory);
        set.disk = touched(disk);
        set
    }

    pub(crate) fn stalls(&self, name: &str) -> Stalls {
        self.history(name).map(|history| history.stalls()).unwrap_or_default()
    }

    pub(crate) fn fault(&self, name: &str) -> Option<Fault> {
        self.history(name)?.fault()
    }

    pub(crate) fn abandon(&self, name: &str) {
        self.history(name).inspect(|history| history.abandon());
    }

    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        self.abandon(name);
        let disk = lock(&self.disks).remove(name);
        let memory = lock(&self.memories).remove(name);
        let mut exports =
            disk.iter().map(|disk| &disk.export).chain(memory.iter().map(|it| &it.export));
        exports.try_for_each(|export| export.close()).map_err(cannot("remove the export"))
    }

    pub(crate) fn remove_all(&self) -> Result<(), Error> {
        let Status { disks, memories, .. } = self.status();
        disks.iter().chain(&memories).map(|name| self.remove(name)).fold(Ok(()), Result::and)
    }
}

impl DiskExport {
    pub(crate) fn flush(&self) -> Result<(), Error> {
        self.export.flush().map_err(cannot("flush the disk"))
    }

    /// Flushes the disk, then swaps its writable layer. Without the flush, the frozen layer would lack the
    /// writes that are still in the host's page cache.
    pub(crate) fn freeze(&self) -> Result<(), Error> {
        self.flush()?;
        Ok(self.device.0.freeze()?)
    }

    pub(crate) fn seal(&self) -> Result<Image, Error> {
        let mut layers = self.device.0.seal()?;
        let file = |layer: &Layer| self.scratch.join(layer.id().file_name());
        let untaken = layers.iter().rev().take_while(|layer| file(layer).exists()).count();
        if untaken > MAX_UNTAKEN {
            let merged = layers.split_off(layers.len() - untaken);
            for sealed in merge(&merged, &self.scratch)? {
                layers.push(Layer::open_file(sealed.path)?.into());
            }
            self.device.0.rebase(Stack::new(self.device.size(), layers.clone())?)?;
            merged
                .iter()
                .try_for_each(|layer| fs::remove_file(file(layer)))
                .map_err(cannot("remove a merged layer"))?;
        }
        Ok(Image::new(self.device.size(), layers.iter().map(|layer| layer.id()).collect()))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}
