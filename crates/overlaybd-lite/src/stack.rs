//! Layers read as one image, through one merged index: a read costs the same at any depth.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::extent::{self, Extent};
use crate::range::{self, in_buffer};
use crate::{Error, Layer, LayerWriter, MAX_LAYERS, Result, Sealed, format};

/// An immutable image. Each byte comes from the topmost layer that covers it, and is zero if no layer does.
///
/// Clones share the index, and reads take no lock.
#[derive(Clone)]
pub struct Stack {
    size: u64,
    layers: Arc<[Arc<Layer>]>,
    index: Arc<[Extent]>,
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
