//! Layers read as one image, through one merged index: a read costs the same at any depth.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::extent::{self, Extent};
use crate::range::{self, in_buffer, to_usize};
use crate::{Error, Layer, LayerWriter, MAX_LAYERS, Result, Sealed, format};

/// When scattered ranges are gathered, two that are at most this far apart in a layer are read together.
const LONGEST_GAP: u64 = 32 << 10;
/// No such read is much longer than this, so that its buffer stays in the CPU's cache.
const GATHER_STEP: u64 = 128 << 10;

/// An immutable image. Each byte comes from the topmost layer that covers it, and is zero if no layer does.
///
/// Clones share the index, and reads take no lock.
#[derive(Clone)]
pub struct Stack {
    size: u64,
    layers: Arc<[Arc<Layer>]>,
    index: Arc<[Extent]>,
}

/// A range of a stack's image that comes from one layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// The range of the image.
    pub range: Range<u64>,
    /// The layer's position in [`Stack::layers`].
    pub layer: usize,
    /// Whether the layer has zeroed the range, and so has no data for it.
    pub is_zeroed: bool,
}

impl Stack {
    /// Stacks `layers`, bottom first, into an image of `size` bytes. No layer may be larger.
    pub fn new(size: u64, layers: Vec<Arc<Layer>>) -> Result<Self> {
        format::check_size(size)?;
        Self { size, layers: Arc::default(), index: Arc::default() }.with(&layers)
    }

    /// This stack with `upper` on top, reusing the merged index.
    pub(crate) fn with(&self, upper: &[Arc<Layer>]) -> Result<Self> {
        let count = self.layers.len() + upper.len();
        if count > MAX_LAYERS {
            return Err(Error::TooManyLayers { count });
        }
        if let Some(layer) = upper.iter().find(|layer| layer.size() > self.size) {
            let name = layer.name().to_owned();
            return Err(Error::LayerTooLarge { name, layer_size: layer.size(), size: self.size });
        }
        Ok(Self {
            size: self.size,
            layers: self.layers.iter().chain(upper).cloned().collect(),
            index: overlay(Arc::clone(&self.index), merged_index(upper, self.layers.len())),
        })
    }

    /// The size of the image in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The layers, bottom first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// Finds where the data in `range` is stored. For each part, it returns a layer's position in
    /// [`layers`](Self::layers) and a range of that layer's source. Parts that read as zeros, and parts in
    /// compressed layers, are left out.
    pub fn locate(&self, range: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
        extent::lookup(&self.index, range).filter_map(|extent| {
            let position = usize::from(extent.layer);
            let start = self.layers[position].blob.place_of(extent.data?.get())?;
            Some((position, start..start + extent.len()))
        })
    }

    /// Says which layer each part of `range` comes from, in ascending order. What no layer covers is left out.
    pub fn parts(&self, range: Range<u64>) -> impl Iterator<Item = Part> {
        extent::lookup(&self.index, range).map(|extent| Part {
            range: extent.range(),
            layer: extent.layer.into(),
            is_zeroed: extent.data.is_none(),
        })
    }

    /// Returns the bytes of `ranges`, one after another. For many small ranges, this takes far fewer reads
    /// than [`read_at`](Self::read_at) would.
    pub fn gather(&self, ranges: &[Range<u64>]) -> Result<Vec<u8>> {
        // Each piece is a layer, a range of that layer, and the place for it in the result.
        let mut pieces = Vec::new();
        let mut length = 0;
        for range in ranges {
            range::within(range.start, range.end - range.start, self.size)?;
            pieces.extend(extent::lookup(&self.index, range.clone()).filter_map(|extent| {
                Some((extent.layer, extent.place()?, length + to_usize(extent.start - range.start)))
            }));
            length += to_usize(range.end - range.start);
        }
        pieces.sort_by_key(|(layer, place, _)| (*layer, place.start));
        let mut bytes = vec![0; length];
        let mut buffer = Vec::new();
        let are_read_together =
            |(layer, one, _): &(_, Range<u64>, _), (next_layer, next, _): &(_, Range<u64>, _)| {
                layer == next_layer
                    && next.start <= one.end + LONGEST_GAP
                    && one.start / GATHER_STEP == next.start / GATHER_STEP
            };
        for near in pieces.chunk_by(are_read_together) {
            let (layer, Range { start, .. }, _) = near[0];
            let end = near.iter().map(|(_, place, _)| place.end).fold(start, u64::max);
            buffer.resize(to_usize(end - start), 0);
            self.layers[usize::from(layer)].blob.read_at(&mut buffer, start)?;
            for (_, place, target) in near {
                let piece = &buffer[in_buffer(place, start)];
                bytes[*target..][..piece.len()].copy_from_slice(piece);
            }
        }
        Ok(bytes)
    }

    /// Fills `buf` from `offset`, at any alignment.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        let range = range::within(offset, buf.len() as u64, self.size)?;
        let mut filled = 0;
        for extent in extent::lookup(&self.index, range) {
            let Some(at) = extent.data else { continue };
            let part = in_buffer(&extent.range(), offset);
            buf[filled..part.start].fill(0);
            filled = part.end;
            self.layers[usize::from(extent.layer)].blob.read_at(&mut buf[part], at.get())?;
        }
        buf[filled..].fill(0);
        Ok(())
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack")
            .field("size", &self.size)
            .field("layers", &self.layers)
            .finish_non_exhaustive()
    }
}

/// Merges `layers`, given bottom first, into the fewest layers that have the same effect on top of any stack.
///
/// Overwritten data is dropped. Zeroed ranges are kept, as they may hide data in layers further down.
pub fn merge(layers: &[Arc<Layer>], dir: &Path) -> Result<Vec<Sealed>> {
    let size = layers.iter().map(|layer| layer.size()).max().unwrap_or(0);
    let stack = Stack::new(size, layers.to_vec())?;
    let mut writer = LayerWriter::new(dir, size);
    writer.copy(&stack.index, |buf, offset| stack.read_at(buf, offset))?;
    writer.finish()
}

/// Merges the indexes of `layers`, the first of which is at `position` in its stack. It splits them in halves
/// recursively, so each extent takes part in at most eight linear passes.
fn merged_index(layers: &[Arc<Layer>], position: usize) -> Arc<[Extent]> {
    match layers {
        [] => Arc::default(),
        [only] if position == 0 => Arc::clone(&only.index),
        [only] => {
            let layer = u8::try_from(position).expect("a stack has at most MAX_LAYERS");
            only.index.iter().map(|extent| Extent { layer, ..*extent }).collect()
        }
        _ => {
            let (lower, upper) = layers.split_at(layers.len() / 2);
            overlay(merged_index(lower, position), merged_index(upper, position + lower.len()))
        }
    }
}

fn overlay(lower: Arc<[Extent]>, upper: Arc<[Extent]>) -> Arc<[Extent]> {
    match (lower.is_empty(), upper.is_empty()) {
        (true, _) => upper,
        (_, true) => lower,
        _ => extent::overlay(&lower, &upper).into(),
    }
}
