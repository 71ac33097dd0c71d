//! Export disks and guest memory as FUSE files.
//!
//! One [`Mount`] holds any number of files, of two kinds, so that each byte is cached only once:
//!
//! - A **disk** bypasses the page cache. Its data is cached in the layers beneath, which many disks
//!   share.
//! - A **memory** file is read-only and stays in the page cache, which all the VMs that map it
//!   share.
//!
//! ```no_run
//! # fn example(snapshot: std::sync::Arc<dyn blockdev::Device>) -> std::io::Result<()> {
//! let mount = blockdev_fuse::Mount::new("/run/exports".as_ref())?;
//! let memory = mount.export_memory("snapshot-1", snapshot)?;
//! println!("map {} privately", memory.path().display());
//! # Ok(())
//! # }
//! ```

mod filesystem;
mod table;
mod worker_pool;

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blockdev::{Device, Export, Exporter, Kind};
use fuser::{BackgroundSession, Config, INodeNo, MountOption, Notifier, SessionACL};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use crate::filesystem::Files;
use crate::table::{Role, Table};
use crate::worker_pool::WorkerPool;

/// A mounted folder of exports, which only root can enter. Dropping it unmounts it.
pub struct Mount {
    dir: PathBuf,
    table: Arc<Table>,
    workers: Arc<WorkerPool>,
    session: BackgroundSession,
}

impl Mount {
    /// Mounts on `dir`, in place of any mount that a dead process left there.
    pub fn new(dir: &Path) -> io::Result<Self> {
        detach(dir)?;
        fs::create_dir_all(dir)?;
        let mut config = Config::default();
        config.mount_options = vec![
            MountOption::FSName("aenv".into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
        ];
        // A jailed VMM has a uid of its own, and is given its files by bind mounts.
        config.acl = SessionACL::All;
        let cpus = std::thread::available_parallelism()?.get();
        let threads = (2 * cpus).clamp(32, 128);
        config.n_threads = Some(threads);
        let table = Arc::<Table>::default();
        let workers = Arc::new(WorkerPool::new(threads, cpus + 6));
        let files = Files::new(Arc::clone(&table), Arc::clone(&workers));
        let session = fuser::spawn_mount(files, dir, &config)?;
        Ok(Self { dir: dir.to_owned(), table, workers, session })
    }

    /// Exports `device` as a read-only memory file, which stays in the page cache for all the VMs that map it.
    /// Fails if the mount already has a file called `name`.
    pub fn export_memory(
        &self,
        name: &str,
        device: Arc<dyn Device>,
    ) -> io::Result<Box<dyn Export>> {
        self.add(name, Role::Memory, device)
    }

    fn add(&self, name: &str, role: Role, device: Arc<dyn Device>) -> io::Result<Box<dyn Export>> {
        self.table.insert(name, role, device)?;
        Ok(Box::new(File {
            name: name.to_owned(),
            path: self.dir.join(name),
            table: Arc::clone(&self.table),
            notifier: self.session.notifier(),
        }))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.workers.shut_down();
    }
}

impl Exporter for Mount {
    fn kind(&self) -> Kind {
        Kind::Fuse
    }

    fn export(&self, name: &str, device: Arc<dyn Device>) -> io::Result<Box<dyn Export>> {
        self.add(name, Role::Disk, device)
    }
}

/// Checks that this process may use FUSE.
pub fn check() -> io::Result<()> {
    OpenOptions::new().read(true).write(true).open("/dev/fuse").map(drop)
}

/// Removes the mount on `dir`, if there is one, whether or not the process that serves it is alive.
pub fn detach(dir: &Path) -> io::Result<()> {
    match unmount(dir, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

struct File {
    name: String,
    path: PathBuf,
    table: Arc<Table>,
    notifier: Notifier,
}

impl Export for File {
    fn path(&self) -> &Path {
        &self.path
    }

    /// There is nothing to flush. The host caches no writes, so each has either reached the device or
    /// returned an error to the writer.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn close(&self) -> io::Result<()> {
        self.table.remove(&self.name);
        // Invalidating the directory entry makes the kernel drop the inode, and with it the cached pages.
        match self.notifier.inval_entry(INodeNo::ROOT, self.name.as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}
