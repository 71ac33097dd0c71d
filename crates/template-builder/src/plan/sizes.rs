//! Completes the size that a client asks for with the node's defaults, and checks it against the limits.

use std::ops::RangeInclusive;

use sandbox_model::Size;
use vmm::Machine;

use crate::error::{Error, Result};
use crate::recipe::Shape;

const DISK_MIB: RangeInclusive<u32> = 256..=4 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) default: Machine,
    pub(crate) largest: Machine,
    /// In bytes.
    pub(crate) default_disk: u64,
}

impl Sizes {
    /// Checks `shape` against the limits. Returns its vCPUs and memory, with the node's defaults for what it
    /// leaves out.
    pub(crate) fn check(self, shape: Shape) -> Result<Machine> {
        let (least, most) = DISK_MIB.into_inner();
        if let Some(mib) = shape.disk_mib.filter(|mib| !DISK_MIB.contains(mib)) {
            return Err(Error::Invalid(format!(
                "the limit on a disk in MiB is from {least} to {most}, not {mib}"
            )));
        }
        if let Some(mib) = shape.min_free_mib.filter(|mib| *mib > most / 2) {
            return Err(Error::Invalid(format!(
                "the limit on free disk in MiB is {}, not {mib}",
                most / 2
            )));
        }
        self.machine(shape, None)
    }

    /// `inherited` is the size of the template that the build starts from, if it starts from one.
    pub(crate) fn machine(self, shape: Shape, inherited: Option<Machine>) -> Result<Machine> {
        let mut size = Size::default();
        size.cpus = shape.cpus;
        size.memory_mib = shape.memory_mib;
        Ok(size.applied_to(inherited.unwrap_or(self.default), self.largest)?)
    }

    /// The size in bytes of an image's disk. Unless `shape` sets it, this is the default size, or a whole
    /// multiple of that if more free space is asked for. Few sizes are used because only disks of one size
    /// share layers.
    pub(crate) fn disk_size(self, shape: Shape) -> u64 {
        let bytes = |mib: u32| u64::from(mib) << 20;
        let with_free_space = shape.min_free_mib.map_or(0, bytes) + self.default_disk / 2;
        shape.disk_mib.map_or(with_free_space.next_multiple_of(self.default_disk), bytes)
    }
}
