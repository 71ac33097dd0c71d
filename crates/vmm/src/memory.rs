//! Reads the pages that a guest has written, from outside its VMM.
//!
//! Guest memory is a private mapping, so the pages that were written since the VM started are exactly the
//! mapping's anonymous pages. A page that the balloon gave back is no longer among them. The guest has declared
//! it free, so what is stored for it does not matter.

#![expect(clippy::cast_possible_truncation, reason = "on x86-64 a `usize` has 64 bits")]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use xxhash_rust::xxh3::xxh3_128;

use crate::Process;
use crate::write_tracker::WriteTracker;

/// The size of a page of guest memory, in bytes.
pub const PAGE_BYTES: usize = 4096;
/// The same, for offsets and addresses.
pub const PAGE: u64 = PAGE_BYTES as u64;
/// The most bytes that are read at once.
const LONGEST_RUN: u64 = 1 << 20;
/// How many bytes of memory one read of `pagemap` describes.
const SCAN_STEP: u64 = 32 << 20;
/// How many written pages are compared, to estimate how many of them all have changed.
const SAMPLES: usize = 64;

/// The bits of an entry in `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const PROTECTED: u64 = 1 << 57;

/// The hashes of some pages of a guest's memory, by their offsets in it.
#[derive(Clone, Debug, Default)]
pub struct PageHashes(HashMap<u64, u128>);

impl PageHashes {
    /// The hash of a page's content.
    pub fn of(page: &[u8]) -> u128 {
        xxh3_128(page)
    }

    /// The hash of the page at `offset`, if it is known.
    pub fn get(&self, offset: u64) -> Option<u128> {
        self.0.get(&offset).copied()
    }

    /// Sets the hash of the page at `offset`.
    pub fn set(&mut self, offset: u64, hash: u128) {
        self.0.insert(offset, hash);
    }

    /// Takes over all the hashes of `newer`.
    pub fn update(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }

    fn has(&self, offset: u64, page: &[u8]) -> bool {
        self.get(offset).is_some_and(|hash| hash == Self::of(page))
    }
}

/// A part of a guest's memory that is contiguous in its VMM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Where it starts in the VMM.
    pub address: u64,
    /// Which part of the guest's memory it is, as offsets in a snapshot's memory file.
    pub range: Range<u64>,
}

impl Region {
    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.len()
    }

    /// The part of this region that is in `range`, if there is one.
    fn clip(&self, range: &Range<u64>) -> Option<Self> {
        let range = range.start.max(self.range.start)..range.end.min(self.range.end);
        (!range.is_empty())
            .then(|| Self { address: self.address + range.start - self.range.start, range })
    }
}

/// A guest's memory, in the process of its VMM. Every method that reads it blocks.
pub struct GuestMemory {
    vmm: Process,
    regions: Vec<Region>,
    pub(crate) tracker: Option<WriteTracker>,
}

impl GuestMemory {
    /// `regions` must cover the guest's memory exactly once.
    pub fn new(vmm: Process, regions: Vec<Region>) -> Self {
        Self { vmm, regions, tracker: None }
    }

    /// Returns a sparse image of the written pages, apart from those whose hashes are in `known`. The guest
    /// must be frozen.
    pub fn copy_changes(&self, known: &PageHashes) -> io::Result<File> {
        let image = self.new_image()?;
        self.copy(&self.written_runs(0)?, known, &image).map(|()| image)
    }

    /// Estimates how many bytes [`copy_changes`](Self::copy_changes) would copy. The guest may run.
    pub fn estimate_changes(&self, known: &PageHashes) -> io::Result<u64> {
        let runs = self.written_runs(0)?;
        let written: u64 = runs.iter().map(Region::len).sum();
        let step = ((written / PAGE) as usize).div_ceil(SAMPLES).max(1);
        let pages =
            runs.iter().flat_map(|run| run.addresses().zip(run.range.clone()).step_by(PAGE_BYTES));
        let memory = File::open(self.vmm.proc_path("mem"))?;
        let mut page = [0; PAGE_BYTES];
        let mut changed = 0;
        for (address, offset) in pages.step_by(step) {
            memory.read_exact_at(&mut page, address)?;
            changed += u64::from(!known.has(offset, &page));
        }
        Ok(changed * step as u64 * PAGE)
    }

    /// The parts of the VMM's memory that hold `range` of the guest's.
    pub(crate) fn locate(&self, range: &Range<u64>) -> impl Iterator<Item = Region> {
        self.regions.iter().filter_map(move |region| region.clip(range))
    }

    pub(crate) fn all_addresses(&self) -> impl Iterator<Item = Range<u64>> {
        self.regions.iter().map(Region::addresses)
    }

    pub(crate) fn new_image(&self) -> io::Result<File> {
        let image = sparse_file()?;
        image.set_len(self.regions.iter().map(Region::len).sum()).map(|()| image)
    }

    /// The runs of written pages that are not [protected](WriteTracker::protect).
    pub(crate) fn unprotected_runs(&self) -> io::Result<Vec<Region>> {
        self.written_runs(PROTECTED)
    }

    /// Copies the pages of `runs` to their places in `image`, apart from those whose hashes are in `known`.
    pub(crate) fn copy(&self, runs: &[Region], known: &PageHashes, image: &File) -> io::Result<()> {
        let memory = File::open(self.vmm.proc_path("mem"))?;
        let mut buffer = vec![0; LONGEST_RUN as usize];
        for run in runs {
            let bytes = &mut buffer[..run.len() as usize];
            memory.read_exact_at(bytes, run.address)?;
            let pages = run.range.clone().step_by(PAGE_BYTES).zip(bytes.chunks(PAGE_BYTES));
            let are_known = Vec::from_iter(pages.map(|(offset, page)| known.has(offset, page)));
            let mut start = 0;
            for alike in are_known.chunk_by(PartialEq::eq) {
                let end = start + alike.len() * PAGE_BYTES;
                if !alike[0] {
                    image.write_all_at(&bytes[start..end], run.range.start + start as u64)?;
                }
                start = end;
            }
        }
        Ok(())
    }

    /// Finds the written pages whose entries in `pagemap` have none of the bits `excluded`.
    fn written_runs(&self, excluded: u64) -> io::Result<Vec<Region>> {
        let pagemap = File::open(self.vmm.proc_path("pagemap"))?;
        let mut runs = Vec::<Region>::new();
        let mut entries = Vec::new();
        let steps = self.regions.iter().flat_map(|region| {
            let starts = region.range.clone().step_by(SCAN_STEP as usize);
            starts.filter_map(|start| region.clip(&(start..start + SCAN_STEP)))
        });
        for step in steps {
            entries.resize((step.len() / PAGE) as usize, [0; 8]);
            pagemap.read_exact_at(entries.as_flattened_mut(), step.address / PAGE * 8)?;
            for (index, entry) in (0..).zip(entries.iter().copied().map(u64::from_ne_bytes)) {
                if entry & (PRESENT | SWAPPED) == 0 || entry & (FILE_BACKED | excluded) != 0 {
                    continue;
                }
                let address = step.address + index * PAGE;
                let offset = step.range.start + index * PAGE;
                match runs.last_mut() {
                    Some(run)
                        if index > 0 && run.range.end == offset && run.len() < LONGEST_RUN =>
                    {
                        run.range.end += PAGE;
                    }
                    _ => runs.push(Region { address, range: offset..offset + PAGE }),
                }
            }
        }
        Ok(runs)
    }
}

/// Creates an unnamed file in RAM that tracks holes page by page.
///
/// A memfd would not do: the host may back it with huge pages, and the unwritten rest of a huge page would
/// read as zeroed memory. So the file gets its own tmpfs, which is never attached to the mount tree.
fn sparse_file() -> io::Result<File> {
    let tmpfs = mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&tmpfs, "huge", "never")?;
    mount::fsconfig_set_string(&tmpfs, "size", "100%")?;
    mount::fsconfig_create(&tmpfs)?;
    let root = mount::fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(&root, ".", flags, Mode::RUSR | Mode::WUSR)?.into())
}
