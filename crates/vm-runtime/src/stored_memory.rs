//! Knows what the last snapshot has in each page of a VM's memory, so that the next one need not store it again.
//!
//! An engine reports a page as changed if it was written, even with the bytes that it had. Under KVM, even a read
//! can count as a write.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use linux_raw_sys::general::{__NR_cachestat, cachestat, cachestat_range};
use vmm::{Layout, PAGE, PAGE_BYTES, PageHashes, Source};

/// The default knows nothing, which suits a VM that an earlier server started.
#[derive(Clone, Default)]
pub(crate) struct StoredMemory {
    /// The pages that were copied in when the VM started, or have been captured since.
    pub(crate) hashes: Arc<PageHashes>,
    /// What all other pages are mapped from.
    sources: Arc<[Source]>,
}

impl StoredMemory {
    /// For a memory of `size` bytes that is all of `file`, or else all zeros.
    pub(crate) fn of_whole(file: Option<PathBuf>, size: u64) -> Self {
        let source = Source { file, is_cold: false, ranges: std::iter::once(0..size).collect() };
        Self { hashes: Arc::default(), sources: [source].into() }
    }

    pub(crate) fn of_layout(layout: &Layout) -> Self {
        let offsets = layout.copies.iter().flat_map(|range| range.clone().step_by(PAGE_BYTES));
        let mut hashes = PageHashes::default();
        for (offset, page) in offsets.zip(layout.copied_bytes.chunks(PAGE_BYTES)) {
            hashes.set(offset, PageHashes::of(page));
        }
        Self { hashes: Arc::new(hashes), sources: layout.sources.as_slice().into() }
    }

    /// Notes that a snapshot with these pages is now the last one.
    pub(crate) fn update(&mut self, captured: PageHashes) {
        Arc::make_mut(&mut self.hashes).update(captured);
    }

    /// Begins to compare the pages of a capture. This blocks.
    pub(crate) fn comparison(&self) -> Comparison<'_> {
        let open = |source: &Source| File::open(source.file.as_ref()?).ok();
        Comparison {
            stored: self,
            files: self.sources.iter().map(open).collect(),
            seen: PageHashes::default(),
        }
    }
}

pub(crate) struct Comparison<'a> {
    stored: &'a StoredMemory,
    /// The file of each source.
    files: Vec<Option<File>>,
    /// The hashes of all pages that have been compared.
    pub(crate) seen: PageHashes,
}

impl Comparison<'_> {
    /// Whether `page` may differ from what is stored at `offset`.
    pub(crate) fn is_changed(&mut self, offset: u64, page: &[u8]) -> bool {
        let hash = PageHashes::of(page);
        self.seen.set(offset, hash);
        match self.stored.hashes.get(offset) {
            Some(stored) => stored != hash,
            None => self.mapped_page(offset).is_none_or(|mapped| mapped != page),
        }
    }

    /// Returns `None` unless the host has the page cached, so that a pause fetches nothing from the repository.
    fn mapped_page(&self, offset: u64) -> Option<[u8; PAGE_BYTES]> {
        let mut sources = self.stored.sources.iter().zip(&self.files);
        let (source, file) = sources.find(|(source, _)| contains(&source.ranges, offset))?;
        let mut page = [0; PAGE_BYTES];
        if source.file.is_some() {
            file.as_ref()
                .filter(|file| is_cached(file, offset))?
                .read_exact_at(&mut page, offset)
                .ok()?;
        }
        Some(page)
    }
}

fn contains(ascending: &[Range<u64>], offset: u64) -> bool {
    let next = ascending.partition_point(|range| range.end <= offset);
    ascending.get(next).is_some_and(|range| range.contains(&offset))
}

/// Whether the host's page cache has the page of `file` at `offset`.
#[expect(unsafe_code, reason = "cachestat has no safe wrapper")]
fn is_cached(file: &File, offset: u64) -> bool {
    let range = cachestat_range { off: offset, len: PAGE };
    let mut found = cachestat {
        nr_cache: 0,
        nr_dirty: 0,
        nr_writeback: 0,
        nr_evicted: 0,
        nr_recently_evicted: 0,
    };
    // SAFETY: the call reads the first structure and writes the second, and both are of the types that it expects.
    unsafe {
        libc::syscall(__NR_cachestat.into(), file.as_raw_fd(), &raw const range, &raw mut found, 0)
    };
    found.nr_cache > 0
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_that_differs_from_the_stored_one_is_changed() {
        let page = |byte| [byte; PAGE_BYTES];
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, page(1).repeat(3)).unwrap();
        let source = |file, range| Source { file, is_cold: false, ranges: Vec::from([range]) };
        let mut stored = StoredMemory::of_layout(&Layout {
            sources: vec![
                source(Some(file.path().into()), 0..2 * PAGE),
                source(None, 2 * PAGE..3 * PAGE),
            ],
            copies: Vec::from([PAGE..2 * PAGE]),
            copied_bytes: page(2).into(),
        });
        let compare = |stored: &StoredMemory, bytes: [u8; 3]| {
            let mut comparison = stored.comparison();
            let changed =
                [0, 1, 2].map(|n| comparison.is_changed(n as u64 * PAGE, &page(bytes[n])));
            (changed, comparison.seen)
        };
        assert_eq!(compare(&stored, [1, 2, 0]).0, [false; 3]);
        let (changed, seen) = compare(&stored, [0, 1, 1]);
        assert_eq!(changed, [true; 3]);

        stored.update(seen);
        assert_eq!(compare(&stored, [0, 1, 1]).0, [false; 3]);
        assert_eq!(compare(&stored, [1, 2, 0]).0, [true; 3]);
        assert_eq!(compare(&StoredMemory::default(), [0; 3]).0, [true; 3]);
    }
}
