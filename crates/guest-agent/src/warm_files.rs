//! The files that a template keeps in its memory, so that all of its sandboxes share one copy of them.
//!
//! Dropping these from a sandbox's cache would give the host nothing back, and the next read would make a copy
//! that the sandbox alone has.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use memmap2::{Advice, Mmap};
use rustix::fs::{Mode, OFlags};
use walkdir::WalkDir;

use crate::error::{Context, Result};
use crate::limits::machine_memory;
use crate::runtime::lock;

/// Each file is a mapping while caches are dropped, and Linux allows a process 65,530 of those.
const MAX_FILES: usize = 60_000;
const PAGE: usize = 4096;

/// Every method blocks.
#[derive(Default)]
pub(crate) struct WarmFiles(Mutex<Vec<WarmFile>>);

struct WarmFile {
    path: PathBuf,
    /// In bytes, rounded up to whole pages.
    size: u64,
    version: Version,
}

/// An inode's number, and the seconds and nanoseconds of its last change.
type Version = (u64, i64, i64);

impl WarmFiles {
    /// Reads the files at and under `path`, apart from those that there is no room for. Returns whether it read all.
    pub(crate) fn load(&self, path: &Path) -> Result<bool> {
        let mut files = lock(&self.0);
        let taken = files.iter().map(|file| file.size).sum();
        let mut room = (machine_memory() / 2).saturating_sub(taken);
        let mut has_all = true;
        let target = path.canonicalize().at("warm", path)?;
        for entry in WalkDir::new(target).same_file_system(true).sort_by_file_name() {
            let entry = entry.map_err(io::Error::from).at("warm", path)?;
            let found = entry.metadata().map_err(io::Error::from).at("warm", entry.path())?;
            let size = found.len().next_multiple_of(PAGE as u64);
            if !found.is_file() || size == 0 {
                continue;
            }
            if size > room || files.len() == MAX_FILES {
                has_all = false;
                continue;
            }
            room -= size;
            let mapping = open(entry.path()).and_then(|file| map(&file));
            mapping.and_then(|it| it.advise(Advice::PopulateRead)).at("warm", entry.path())?;
            files.push(WarmFile { path: entry.into_path(), size, version: version_of(&found) });
        }
        Ok(has_all)
    }

    /// Drops all of the kernel's caches, apart from the pages of unchanged warm files.
    pub(crate) fn drop_other_caches(&self) -> io::Result<()> {
        let map_if_unchanged = |warm: &WarmFile| {
            let file = open(&warm.path).ok()?;
            file.metadata().ok().filter(|found| version_of(found) == warm.version)?;
            map_cached_pages(&file).ok()
        };
        // The kernel spares every page that is mapped.
        let _mappings = Vec::from_iter(lock(&self.0).iter().filter_map(map_if_unchanged));
        fs::write("/proc/sys/vm/drop_caches", "3")
    }
}

fn version_of(file: &Metadata) -> Version {
    (file.ino(), file.mtime(), file.mtime_nsec())
}

/// The workload may have put a FIFO in a file's place, so this never waits. Nor does it change the file's times.
fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

#[expect(unsafe_code, reason = "mapping a file is unsafe in general")]
fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: nothing ever looks at the mapping's bytes, so it does not matter if the file changes.
    unsafe { Mmap::map(file) }
}

/// Maps a file, and brings into the mapping those of its pages that are cached. It reads no others.
#[expect(unsafe_code, reason = "mincore has no safe wrapper")]
fn map_cached_pages(file: &File) -> io::Result<Mmap> {
    let mapping = map(file)?;
    mapping.advise(Advice::Random)?;
    let mut states = vec![0_u8; mapping.len().div_ceil(PAGE)];
    // SAFETY: the range is that of the mapping, and `states` has a byte for each of its pages.
    if unsafe { libc::mincore(mapping.as_ptr() as _, mapping.len(), states.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut start = 0;
    for alike in states.chunk_by(|one, next| one & 1 == next & 1) {
        let length = (alike.len() * PAGE).min(mapping.len() - start);
        if alike[0] & 1 == 1 {
            mapping.advise_range(Advice::PopulateRead, start, length)?;
        }
        start += length;
    }
    Ok(mapping)
}
