//! Empties the journals of the volumes that are mounted for writing.
//!
//! A sandbox ends without unmounting its volumes. If their journals were left full, every later mount would replay them,
//! and each reader would keep its own copy of the replayed blocks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};
use rustix::ioctl::{self, Opcode, Setter, opcode};

use crate::runtime::lock;

const EXT4_IOC_CHECKPOINT: Opcode = opcode::write::<u32>(b'f', 43);

#[derive(Default)]
pub(crate) struct Journals {
    mount_points: Mutex<Vec<PathBuf>>,
}

impl Journals {
    pub(crate) fn add(&self, mount_point: PathBuf) {
        lock(&self.mount_points).push(mount_point);
    }

    /// Call this after a sync. This blocks.
    pub(crate) fn empty_all(&self) {
        for mount_point in lock(&self.mount_points).clone() {
            // The workload may have unmounted it. No data depends on this.
            let _ = checkpoint(&mount_point);
        }
    }
}

#[expect(unsafe_code, reason = "this ioctl has no safe wrapper")]
fn checkpoint(mount_point: &Path) -> io::Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(mount_point, flags, Mode::empty())?;
    // SAFETY: the ioctl only reads a `u32` of flags, which is what it is given.
    Ok(unsafe { ioctl::ioctl(folder, Setter::<EXT4_IOC_CHECKPOINT, u32>::new(0)) }?)
}
