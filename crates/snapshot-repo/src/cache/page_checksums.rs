//! The checksums of single pages of a file, which are learnt from pieces that have passed their own check.
//!
//! The repository has one checksum for each piece of four pages. With that alone, a read of one page would have to
//! copy and check all four. Each guest has a cache of its own, so the host sees the same page read many times.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use crc_fast::crc32_iscsi as crc32c;

use crate::blob::to_usize;

const PAGE: usize = 4096;
/// Memory is allocated for this many pages at a time, once one of them has been read.
const GROUP: usize = 1024;
/// A page that really has this checksum is always read with its piece.
const UNKNOWN: u32 = 0;

pub(super) struct PageChecksums(Box<[OnceLock<Box<[AtomicU32; GROUP]>>]>);

impl PageChecksums {
    pub(super) fn new(file_size: u64) -> Self {
        Self((0..to_usize(file_size).div_ceil(PAGE * GROUP)).map(|_| OnceLock::new()).collect())
    }

    /// Notes the checksums of `bytes`, which are known to be right, and start at a page's `offset`.
    pub(super) fn learn(&self, bytes: &[u8], offset: u64) {
        for (page, number) in bytes.chunks_exact(PAGE).zip(to_usize(offset) / PAGE..) {
            let group = self.0[number / GROUP]
                .get_or_init(|| Box::new([UNKNOWN; GROUP].map(AtomicU32::new)));
            if self.get(number) == UNKNOWN {
                group[number % GROUP].store(crc32c(page), Ordering::Relaxed);
            }
        }
    }

    /// Whether `range` is made of whole pages whose checksums are all known.
    pub(super) fn covers(&self, range: Range<u64>) -> bool {
        let Range { start, end } = to_usize(range.start)..to_usize(range.end);
        start.is_multiple_of(PAGE)
            && end.is_multiple_of(PAGE)
            && (start / PAGE..end / PAGE).all(|number| self.get(number) != UNKNOWN)
    }

    /// Returns the offset of the first page in `bytes` that is wrong. The pages must be [covered](Self::covers).
    pub(super) fn find_damage(&self, bytes: &[u8], offset: u64) -> Option<u64> {
        let mut pages = bytes.chunks(PAGE).zip(to_usize(offset) / PAGE..);
        let damaged = pages.find(|(page, number)| crc32c(page) != self.get(*number));
        damaged.map(|(_, number)| (number * PAGE) as u64)
    }

    fn get(&self, number: usize) -> u32 {
        self.0[number / GROUP]
            .get()
            .map_or(UNKNOWN, |group| group[number % GROUP].load(Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_that_were_learnt_are_checked_and_damage_in_them_is_found() {
        let checksums = PageChecksums::new(5 << 20);
        let mut bytes = Vec::from_iter((0..=250).cycle().take(2 * PAGE + 100));
        let start = (4 << 20) - 4096;
        checksums.learn(&bytes, start);
        let ranges = [0..8192, 4096..8192, 0..512, 512..4096, 4096..12288];
        let covered = ranges.map(|it| checksums.covers(start + it.start..start + it.end));
        assert_eq!(covered, [true, true, false, false, false]);

        assert_eq!(checksums.find_damage(&bytes[..2 * PAGE], start), None);
        bytes[PAGE + 7] ^= 1;
        assert_eq!(checksums.find_damage(&bytes[..2 * PAGE], start), Some(4 << 20));
    }
}
