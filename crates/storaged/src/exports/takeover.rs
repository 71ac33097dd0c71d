//! Takes over the exports of a storage process that has died, or has made way for a new release.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use blockdev::{Export, Exporter};

use super::{Exports, lock};
use crate::devices::{DiskDevice, History, MemoryDevice};
use crate::disk_export::{DiskExport, Lower};
use crate::error::{Error, cannot, with_causes};
use crate::saved::{ExportFiles, SavedExport};

impl Exports {
    /// Serves again all that the saved state lists, and starts the mount. `block_devices` is called if one of
    /// the disks is a block device. Returns the paths of those.
    ///
    /// An export that cannot be taken over fails alone.
    pub(crate) fn take_over(
        &self,
        block_devices: impl FnOnce() -> io::Result<Box<dyn Exporter>>,
    ) -> Result<Vec<PathBuf>, Error> {
        if let Some(Err(error)) = self.saved.remote().map(|remote| self.files.connect(&remote)) {
            tracing::error!(error = with_causes(&error), "cannot connect to the repository again");
        }
        let mut on_devices = Vec::new();
        let mut memories = Vec::new();
        for name in self.saved.names() {
            let files = self.saved.files_of(&name).map_err(cannot("read the saved exports"))?;
            match files.export.load::<SavedExport>() {
                None => self.saved.forget(&name),
                Some(saved) if saved.device.is_some() => on_devices.push((name, saved, files)),
                Some(saved) if !saved.files.is_empty() => memories.push((name, saved.files)),
                Some(saved) => self.report(&name, self.take_over_file(&name, saved, files)),
            }
        }
        for (name, files) in memories {
            self.report(&name, self.memories.take_over(&name, &files));
        }
        self.mount.start().map_err(cannot("serve the FUSE mount"))?;
        if on_devices.is_empty() {
            return Ok(Vec::new());
        }

        let exporter = &block_devices();
        // Each device waits for the kernel to notice that its process has died, so they all do that at once.
        thread::scope(|scope| {
            for (name, saved, files) in on_devices {
                let path = saved.device.clone().unwrap_or_default();
                let recover = move |device: Arc<DiskDevice>| match exporter {
                    Ok(exporter) => exporter.recover(&path, device),
                    Err(error) => Err(io::Error::other(error.to_string())),
                };
                scope.spawn(move || {
                    self.report(&name, self.take_over_disk(&name, saved, files, recover))
                });
            }
        });
        Ok(lock(&self.disks).values().map(|disk| disk.export.path().to_owned()).collect())
    }

    /// Gives up an export that could not be taken over, and keeps the cause for the server to find.
    fn report(&self, name: &str, outcome: Result<(), Error>) {
        if let Err(error) = outcome {
            let history = Arc::<History>::default();
            history.note_fault(&error);
            lock(&self.lost).insert(name.to_owned(), history);
            self.saved.forget(name);
        }
    }

    fn take_over_file(
        &self,
        name: &str,
        saved: SavedExport,
        files: ExportFiles,
    ) -> Result<(), Error> {
        if saved.scratch.is_some() {
            return self
                .take_over_disk(name, saved, files, |device| self.mount.export(name, device));
        }
        let device = MemoryDevice::unopened(saved.image.size, History::new(&files));
        let stacks = Arc::clone(&self.memories.stacks);
        let opened = Arc::clone(&device);
        let image = saved.image.clone();
        in_background(move || opened.reopen(|| stacks.open(&image)))?;
        self.memories.take_over_file(name, &saved.image, device)
    }

    fn take_over_disk(
        &self,
        name: &str,
        saved: SavedExport,
        files: ExportFiles,
        export: impl FnOnce(Arc<DiskDevice>) -> io::Result<Box<dyn Export>>,
    ) -> Result<(), Error> {
        let scratch = saved.scratch.clone().unwrap_or_default();
        let device = DiskDevice::unopened(saved.image.size, History::new(&files));
        let may_have_lost_write = saved.device.is_some() && files.lost.load() == Some(true);
        let lower = Arc::new(Mutex::new(Lower { saved, file: files.export, shared_stack: None }));
        in_background({
            let stacks = Arc::clone(&self.disk_stacks);
            let device = Arc::clone(&device);
            let lower = Arc::clone(&lower);
            let scratch = scratch.clone();
            let journal = files.journal.path().map(PathBuf::from).unwrap_or_default();
            move || device.reopen(|| lock(&lower).recover(&stacks, &scratch, &journal))
        })?;
        let export = export(Arc::clone(&device)).map_err(cannot("export the disk again"))?;
        lock(&self.disks).insert(
            name.to_owned(),
            Arc::new(DiskExport { export, device, scratch, may_have_lost_write, lower }),
        );
        Ok(())
    }
}

fn in_background(open: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    thread::Builder::new()
        .name("reopen".into())
        .spawn(open)
        .map(drop)
        .map_err(cannot("start a thread"))
}
