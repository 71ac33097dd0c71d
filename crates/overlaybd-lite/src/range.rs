//! Arithmetic on byte ranges. A caller's offset and length are checked here, once; inside the
//! crate, a range is known to lie within its image.

use std::ops::Range;

use crate::{Error, Result, SECTOR};

/// Returns the range of `len` bytes at `offset`, or an error if it passes the end of an image of `size`
/// bytes.
pub(crate) fn within(offset: u64, len: u64, size: u64) -> Result<Range<u64>> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(Error::OutOfRange { offset, len, size }),
    }
}

/// Like [`within`], for whole sectors only.
pub(crate) fn sectors_within(offset: u64, len: u64, size: u64) -> Result<Range<u64>> {
    if !offset.is_multiple_of(SECTOR) || !len.is_multiple_of(SECTOR) {
        return Err(Error::Unaligned { offset, len });
    }
    within(offset, len, size)
}

/// The smallest range of whole `unit`s around `range`.
pub(crate) fn widen(range: &Range<u64>, unit: u64) -> Range<u64> {
    range.start / unit * unit..range.end.next_multiple_of(unit)
}

/// What two overlapping ranges have in common.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Cuts `range` at every multiple of `unit`.
pub(crate) fn split(range: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    let mut at = range.start;
    std::iter::from_fn(move || {
        let start = at;
        at = range.end.min((at / unit + 1) * unit);
        (start < range.end).then_some(start..at)
    })
}

/// Where `range` lies in a buffer whose first byte is at offset `base`.
pub(crate) fn in_buffer(range: &Range<u64>, base: u64) -> Range<usize> {
    to_usize(range.start - base)..to_usize(range.end - base)
}

/// Converts a number that is bounded by the size of something in memory.
pub(crate) fn to_usize(n: u64) -> usize {
    usize::try_from(n).expect("bounded by the size of a buffer")
}
