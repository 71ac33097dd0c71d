//! Writes layers front to back, from ranges in ascending order.
//!
//! It is all or nothing: files are handed over only by a successful `finish`, and the first error
//! removes them all.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::extent::Extent;
use crate::file::LayerFile;
use crate::format::{self, HEADER_LEN, MAX_ENTRY_BYTES};
use crate::range::{self, in_buffer, to_usize};
use crate::{CHUNK, Error, MAX_ENTRIES, Result, Sealed};

/// Makes sealed layers from ascending, sector-aligned ranges.
///
/// A writer that is dropped, or that has returned any error, leaves no file.
pub struct LayerWriter {
    dir: PathBuf,
    size: u64,
    max_entries: usize,
    /// The end of the last range.
    end: u64,
    open: Option<OpenLayer>,
    full: Vec<LayerFile>,
    failed: bool,
}

impl LayerWriter {
    /// Starts a diff of a `size`-byte image. Nothing is created in `dir` until the first range.
    pub fn new(dir: impl AsRef<Path>, size: u64) -> Self {
        let dir = dir.as_ref().to_owned();
        let max_entries = MAX_ENTRIES;
        Self { dir, size, max_entries, end: 0, open: None, full: Vec::new(), failed: false }
    }

    /// Lowers the limit on the entries in one layer, after which a new layer is begun. The default is
    /// [`MAX_ENTRIES`].
    #[must_use]
    #[doc(hidden)]
    pub fn with_max_entries(self, max_entries: usize) -> Self {
        Self { max_entries: max_entries.clamp(1, MAX_ENTRIES), ..self }
    }

    /// Stores `data` at `offset`.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        self.add(offset, data.len() as u64, Some(data))
    }

    /// Makes `len` bytes at `offset` read as zeros, whatever lies beneath. It stores no data.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        self.add(offset, len, None)
    }

    /// Seals and returns the layers. There are none if nothing was written, and several if the index has more
    /// entries than one layer may hold.
    pub fn finish(self) -> Result<Vec<Sealed>> {
        Ok(self.into_files()?.iter().map(LayerFile::keep).collect())
    }

    /// Like [`finish`](Self::finish), but each returned file is removed when it is dropped, unless `keep` is
    /// called on it.
    pub(crate) fn into_files(mut self) -> Result<Vec<LayerFile>> {
        if self.failed {
            return Err(Error::WriterFailed);
        }
        self.seal_open()?;
        Ok(self.full)
    }

    /// Adds `extents`, whose data `read` fetches by its offset in the image.
    pub(crate) fn copy(
        &mut self,
        extents: &[Extent],
        read: impl Fn(&mut [u8], u64) -> Result<()>,
    ) -> Result<()> {
        let mut buf = vec![0; to_usize(CHUNK)];
        for extent in extents {
            if extent.data.is_none() {
                self.zero(extent.start, extent.len())?;
                continue;
            }
            for chunk in range::split(extent.range(), CHUNK) {
                let buf = &mut buf[in_buffer(&chunk, chunk.start)];
                read(buf, chunk.start)?;
                self.write(chunk.start, buf)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, offset: u64, len: u64, data: Option<&[u8]>) -> Result<()> {
        if self.failed {
            return Err(Error::WriterFailed);
        }
        self.try_add(offset, len, data).inspect_err(|_| {
            self.failed = true;
            self.open = None;
            self.full.clear();
        })
    }

    fn try_add(&mut self, offset: u64, len: u64, data: Option<&[u8]>) -> Result<()> {
        format::check_size(self.size)?;
        let mut rest = range::sectors_within(offset, len, self.size)?;
        if offset < self.end {
            return Err(Error::OutOfOrder { offset, end: self.end });
        }
        self.end = rest.end;
        while !rest.is_empty() {
            let layer = match &mut self.open {
                Some(layer) => layer,
                none => none.insert(OpenLayer::create(&self.dir)?),
            };
            let Some(end) = layer.index(&rest, data.is_some(), self.max_entries) else {
                self.seal_open()?;
                continue;
            };
            if let Some(data) = data {
                layer.append(&data[in_buffer(&(rest.start..end), offset)])?;
            }
            rest.start = end;
        }
        Ok(())
    }

    fn seal_open(&mut self) -> Result<()> {
        if let Some(mut layer) = self.open.take() {
            layer.flush(&[])?;
            layer.file.seal(self.size, &layer.entries, layer.flushed)?;
            self.full.push(layer.file);
        }
        Ok(())
    }
}

impl fmt::Debug for LayerWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LayerWriter")
            .field("dir", &self.dir)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

/// The layer that is being filled.
struct OpenLayer {
    file: LayerFile,
    entries: Vec<Extent>,
    /// Buffered data, which is to be written at the offset `flushed` in the file.
    buffer: Vec<u8>,
    flushed: u64,
}

impl OpenLayer {
    fn create(dir: &Path) -> Result<Self> {
        let file = LayerFile::create(dir)?;
        Ok(Self { file, entries: Vec::new(), buffer: Vec::new(), flushed: HEADER_LEN })
    }

    /// Adds as much of `range` to the index as fits one entry, and returns the end of that part. Returns
    /// `None` if the index is full.
    fn index(&mut self, range: &Range<u64>, has_data: bool, max_entries: usize) -> Option<u64> {
        let at = self.flushed + self.buffer.len() as u64;
        let next =
            if has_data { Extent::stored(range.clone(), at) } else { Extent::zeros(range.clone()) };
        let grows = |last: &Extent| last.runs_into(&next) && last.len() < MAX_ENTRY_BYTES;
        if !self.entries.last().is_some_and(grows) {
            if self.entries.len() >= max_entries {
                return None;
            }
            self.entries.push(next);
        }
        let last = self.entries.last_mut()?;
        last.end = range.end.min(last.start + MAX_ENTRY_BYTES);
        Some(last.end)
    }

    fn append(&mut self, data: &[u8]) -> Result<()> {
        if self.buffer.len() + data.len() >= to_usize(CHUNK) {
            return self.flush(data);
        }
        self.buffer.extend_from_slice(data);
        Ok(())
    }

    /// Writes the buffer and then `more`. Passing `more` separately avoids copying it into the buffer.
    fn flush(&mut self, more: &[u8]) -> Result<()> {
        for bytes in [&self.buffer, more] {
            self.file.write_at(bytes, self.flushed)?;
            self.file.pace_write_back(bytes.len() as u64);
            self.flushed += bytes.len() as u64;
        }
        self.buffer.clear();
        Ok(())
    }
}
