//! Finds the pages of guest memory that changed, from outside a stopped QEMU.
//!
//! Guest memory is a private mapping, so the pages that the guest has written are exactly the mapping's
//! anonymous pages. Those cover every write since the VM started. Each page's hash is compared with the hash
//! that the page had when it was last stored, which leaves the changes since the last acknowledged capture.
//!
//! A page that the balloon gave back reverts to the snapshot's content without being noticed. The
//! guest has declared it free, so what is stored for it does not matter.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use xxhash_rust::xxh3::xxh3_128;

const PAGE: usize = 4096;
/// How many pages are looked at in one step.
const BATCH: usize = 512;

/// The hash of each page, by its number.
pub(crate) type Hashes = HashMap<u64, u128>;

/// A guest's memory, seen through the files under `/proc` of the process that maps it.
pub(crate) struct Mapping {
    pub(crate) pagemap: File,
    pub(crate) mem: File,
    /// The address range of guest memory in that process.
    pub(crate) addresses: Range<u64>,
}

impl Mapping {
    /// Copies into `image` the written pages whose hashes differ from those in `stored`, and returns their
    /// new hashes.
    pub(crate) fn copy_changes(&self, stored: &Hashes, image: &File) -> io::Result<Hashes> {
        image.set_len(self.addresses.end - self.addresses.start)?;
        let mut changed = Hashes::new();
        let mut buffer = vec![0; BATCH * PAGE];
        for batch in self.addresses.clone().step_by(BATCH * PAGE) {
            for (address, pages) in self.written_runs(batch)? {
                let run = &mut buffer[..pages * PAGE];
                self.mem.read_exact_at(run, address)?;
                let first = (address - self.addresses.start) / PAGE as u64;
                for (number, page) in (first..).zip(run.chunks_exact(PAGE)) {
                    let hash = xxh3_128(page);
                    if stored.get(&number) != Some(&hash) {
                        image.write_all_at(page, number * PAGE as u64)?;
                        changed.insert(number, hash);
                    }
                }
            }
        }
        Ok(changed)
    }

    /// The address and page count of each run of written pages in the batch at `start`.
    fn written_runs(&self, start: u64) -> io::Result<Vec<(u64, usize)>> {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        const FILE_BACKED: u64 = 1 << 61;

        let addresses = (start..self.addresses.end).step_by(PAGE).take(BATCH);
        let mut entries = vec![[0; 8]; addresses.clone().count()];
        self.pagemap.read_exact_at(entries.as_flattened_mut(), start / PAGE as u64 * 8)?;
        let mut runs: Vec<(u64, usize)> = Vec::new();
        for (address, entry) in addresses.zip(entries.into_iter().map(u64::from_ne_bytes)) {
            if entry & PRESENT_OR_SWAPPED == 0 || entry & FILE_BACKED != 0 {
                continue;
            }
            match runs.last_mut() {
                Some((first, pages)) if *first + (*pages * PAGE) as u64 == address => *pages += 1,
                _ => runs.push((address, 1)),
            }
        }
        Ok(runs)
    }
}

/// Creates an unnamed file in RAM that tracks holes page by page.
///
/// A memfd would not do: the host may back it with huge pages, and the unwritten rest of a huge page would
/// read as zeroed memory. So the file gets its own tmpfs, which is never attached to the mount tree.
pub(crate) fn sparse_file() -> io::Result<File> {
    let tmpfs = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&tmpfs, "huge", "never")?;
    mount::fsconfig_set_string(&tmpfs, "size", "100%")?;
    mount::fsconfig_create(&tmpfs)?;
    let root = mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(&root, ".", flags, Mode::RUSR | Mode::WUSR)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_differ_from_the_stored_ones_are_copied() {
        const PAGES: usize = BATCH + 3;
        let mut block = vec![1_u8; (PAGES + 1) * PAGE];
        let skip = block.as_ptr().align_offset(PAGE);
        let memory = &mut block[skip..][..PAGES * PAGE];
        let start = memory.as_ptr() as u64;
        let mapping = Mapping {
            pagemap: File::open("/proc/self/pagemap").unwrap(),
            mem: File::open("/proc/self/mem").unwrap(),
            addresses: start..start + memory.len() as u64,
        };
        let file = || tempfile::tempfile().unwrap();
        let stored = mapping.copy_changes(&Hashes::new(), &file()).unwrap();
        assert_eq!(stored.len(), PAGES);

        let last = PAGES - 1;
        memory[last * PAGE + 5] = 9;
        std::hint::black_box(&mut *memory);
        let image = file();
        let changed = mapping.copy_changes(&stored, &image).unwrap();

        assert_eq!(changed.into_keys().collect::<Vec<_>>(), [last as u64]);
        let mut page = [0; PAGE];
        image.read_exact_at(&mut page, (last * PAGE) as u64).unwrap();
        assert_eq!(page, memory[last * PAGE..]);
    }
}
