//! Notes which parts of an image are read first.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

const BLOCK: u64 = 16 << 10;
/// Recording stops at 96 MiB, which is enough for a guest to come up and start a large program. Later reads
/// depend on the workload.
const MAX_BLOCKS: usize = 6144;

#[derive(Default)]
pub(crate) struct Touched(Mutex<BTreeSet<u64>>);

impl Touched {
    pub(crate) fn add(&self, offset: u64, length: usize) {
        let mut blocks = self.0.lock().expect("not poisoned");
        if blocks.len() < MAX_BLOCKS {
            blocks.extend(offset / BLOCK..(offset + length as u64).div_ceil(BLOCK));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().expect("not poisoned").is_empty()
    }

    /// Returns the recorded ranges in ascending order, with adjacent ones joined.
    pub(crate) fn ranges(&self) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for start in self.0.lock().expect("not poisoned").iter().map(|block| block * BLOCK) {
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end += BLOCK,
                _ => ranges.push(start..start + BLOCK),
            }
        }
        ranges
    }
}
