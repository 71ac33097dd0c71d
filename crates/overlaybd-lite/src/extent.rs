//! Indexes in memory. An index is a sorted list of extents, which are non-empty and do not overlap.
//!
//! Unlike the index entries in a layer's file, extents are in bytes and of any length, so contiguous data
//! needs only one read.

use std::num::NonZeroU64;
use std::ops::Range;

/// A range of the image, and where its content is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// The offset of the data in its layer, which is never zero because the header comes first. With `None`,
    /// the extent reads as zeros.
    pub(crate) data: Option<NonZeroU64>,
    /// The layer's position in a stack; 0 outside of one.
    pub(crate) layer: u8,
}

impl Extent {
    pub(crate) fn zeros(range: Range<u64>) -> Self {
        Self { start: range.start, end: range.end, data: None, layer: 0 }
    }

    pub(crate) fn stored(range: Range<u64>, at: u64) -> Self {
        let data = NonZeroU64::new(at).expect("data lies past the header");
        Self { data: Some(data), ..Self::zeros(range) }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    pub(crate) fn len(&self) -> u64 {
        self.end - self.start
    }

    /// The range that the data occupies in its layer, or `None` for an extent of zeros.
    pub(crate) fn place(&self) -> Option<Range<u64>> {
        self.data.map(|at| at.get()..at.get() + self.len())
    }

    /// The part inside `range`, which must overlap or touch this extent.
    pub(crate) fn clip(&self, range: &Range<u64>) -> Self {
        let Range { start, end } = crate::range::overlap(&self.range(), range);
        let data = self.data.map(|at| at.saturating_add(start - self.start));
        Self { start, end, data, layer: self.layer }
    }

    /// Whether `next` carries on where this extent ends, in the image and in the layer.
    pub(crate) fn runs_into(&self, next: &Self) -> bool {
        self.end == next.start
            && self.layer == next.layer
            && self.data.map(|at| at.saturating_add(self.len())) == next.data
    }
}

/// Appends `next`, joining it to the last extent where it can.
pub(crate) fn push(index: &mut Vec<Extent>, next: Extent) {
    match index.last_mut() {
        Some(last) if last.runs_into(&next) => last.end = next.end,
        _ => index.push(next),
    }
}

/// The parts of `index` inside `range`.
pub(crate) fn lookup(index: &[Extent], range: Range<u64>) -> impl Iterator<Item = Extent> {
    let first = index.partition_point(|extent| extent.end <= range.start);
    index[first..].iter().map_while(move |extent| {
        (extent.start.max(range.start) < range.end).then(|| extent.clip(&range))
    })
}

/// `upper`, with `lower` showing through its gaps, in one pass over both.
pub(crate) fn overlay(mut lower: &[Extent], upper: &[Extent]) -> Vec<Extent> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut fill = |merged: &mut Vec<Extent>, gap: Range<u64>| {
        while let [extent, rest @ ..] = lower {
            if extent.start.max(gap.start) < extent.end.min(gap.end) {
                merged.push(extent.clip(&gap));
            }
            if extent.end > gap.end {
                break;
            }
            lower = rest;
        }
    };
    let mut at = 0;
    for extent in upper {
        fill(&mut merged, at..extent.start);
        merged.push(*extent);
        at = extent.end;
    }
    fill(&mut merged, at..u64::MAX);
    merged
}
