//! One sealed layer. Its whole structure is checked when it is opened, so a read can trust it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::blob::Blob;
use crate::extent::Extent;
use crate::format::{ENTRY_LEN, HEADER_LEN, Header, Meta};
use crate::range::to_usize;
use crate::{FileSource, LayerId, Result, Source};

/// An immutable block-level diff. Read it through a [`Stack`](crate::Stack).
pub struct Layer {
    id: LayerId,
    size: u64,
    pub(crate) blob: Blob,
    pub(crate) index: Arc<[Extent]>,
}

impl Layer {
    /// Opens a layer, which may be compressed as a ZFile, wrapped in a tar archive, or both.
    pub fn open(source: impl Source + 'static) -> Result<Self> {
        Self::load(Blob::open(Box::new(source))?)
    }

    /// Opens a local file, read through the page cache.
    pub fn open_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(FileSource::open(path)?)
    }

    fn load(blob: Blob) -> Result<Self> {
        if blob.len() < 2 * HEADER_LEN {
            return Err(blob.damaged("it is too short to hold a header and a trailer"));
        }
        let trailer_offset = blob.len() - HEADER_LEN;
        let [mut header, mut trailer] = [[0; size_of::<Header>()]; 2];
        blob.read_at(&mut header, 0)?;
        blob.read_at(&mut trailer, trailer_offset)?;
        let meta =
            Meta::decode(&header, &trailer, trailer_offset).map_err(|why| blob.damaged(why))?;

        let mut entries = vec![0; to_usize(meta.entry_count) * ENTRY_LEN];
        blob.read_at(&mut entries, meta.index_offset)?;
        let index = meta.decode_index(&entries).map_err(|why| blob.damaged(why))?;
        let size = meta.size.max(index.last().map_or(0, |last| last.end));
        Ok(Self { id: meta.id, size, blob, index: index.into() })
    }

    /// The id that the layer records; the nil UUID if another tool left it out.
    pub fn id(&self) -> LayerId {
        self.id
    }

    /// The [name](Source::name) of its source.
    pub fn name(&self) -> &str {
        self.blob.name()
    }

    /// The size of the image that the layer is a diff of, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// How many bytes of the image it holds data for, before compression. Zeroed ranges hold none.
    pub fn data_bytes(&self) -> u64 {
        self.index.iter().filter(|extent| extent.data.is_some()).map(Extent::len).sum()
    }
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layer")
            .field("id", &self.id)
            .field("name", &self.name())
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
