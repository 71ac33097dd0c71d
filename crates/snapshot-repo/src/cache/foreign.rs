//! Reads of a file that has no table of checksums, such as a layer in a registry.
//!
//! The cache does not trust its own disk, so it stores such a file in *frames*. A frame is a part of the file
//! followed by that part's CRC-32C, which is computed when the part is downloaded.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use crc_fast::crc32_iscsi as crc32c;
use overlaybd_lite::Source;
use sha2::{Digest, Sha256};

use super::chunk_store::Key;
use super::{CHUNK, Object, Origin, Shared, chunks_of};
use crate::blob::to_usize;
use crate::checked::MAX_FILE_SIZE;
use crate::error::{Error, Result};

const FRAME: u64 = 8 << 10;
const CHECKSUM: u64 = size_of::<u32>() as u64;
const CONTENT: u64 = FRAME - CHECKSUM;
const TRIES: usize = 3;

/// An immutable file that is stored outside the repository.
#[async_trait]
pub trait Foreign: Send + Sync {
    /// A name that is unique to this content, such as its digest.
    fn name(&self) -> &str;

    /// Its size in bytes.
    fn size(&self) -> u64;

    /// Fetches exactly `range`. The cache retries the call after an [outage](crate::Error::is_outage).
    async fn read(&self, range: Range<u64>) -> Result<Bytes>;
}

/// A [`Foreign`] file, read through a [`Cache`](super::Cache).
pub struct ForeignFile {
    cache: Arc<Shared>,
    file: Arc<dyn Foreign>,
    object: Object,
}

impl ForeignFile {
    pub(super) fn new(cache: Arc<Shared>, file: Arc<dyn Foreign>) -> Result<Self> {
        const { assert!(CHUNK.is_multiple_of(FRAME)) };
        if file.size() > MAX_FILE_SIZE {
            let cause = format!("{} cannot have {} bytes", file.name(), file.size());
            return Err(Error::Foreign { cause, passing: false });
        }
        let key = Sha256::digest(format!("{} in frames of {FRAME}", file.name())).into();
        let len = file.size() + file.size().div_ceil(CONTENT) * CHECKSUM;
        Ok(Self {
            cache,
            object: Object { key, len, origin: Origin::Foreign(Arc::clone(&file)) },
            file,
        })
    }

    /// Starts to fetch the start and the end of the file, which are read when it is opened as a layer.
    pub fn expect_layer(&self) {
        let len = self.object.len;
        let tail = len - (len / 512).min(4 << 20).max(len.min(FRAME))..len;
        self.cache.request(&self.object, [0].into_iter().chain(chunks_of(&tail)).collect());
    }

    fn discard(&self, range: &Range<u64>) {
        chunks_of(range)
            .for_each(|chunk| self.cache.chunk_store.discard(Key(self.object.key, chunk)));
    }
}

/// Fetches `range` of the framed form of `file`, and adds the checksums. `range` must cover whole frames.
pub(super) async fn read_framed(file: &dyn Foreign, range: Range<u64>) -> Result<Bytes> {
    let bytes = file
        .read(range.start / FRAME * CONTENT..file.size().min(range.end.div_ceil(FRAME) * CONTENT))
        .await?;
    let frames = bytes.chunks(to_usize(CONTENT)).map(|it| [it, &crc32c(it).to_le_bytes()].concat());
    Ok(Vec::from_iter(frames).concat().into())
}

fn unframed(bytes: &[u8]) -> Option<Vec<u8>> {
    let contents = bytes.chunks(to_usize(FRAME)).map(|frame| {
        let (content, sum) = frame.split_last_chunk()?;
        (crc32c(content).to_le_bytes() == *sum).then_some(content)
    });
    contents.collect::<Option<Vec<_>>>().map(|all| all.concat())
}

impl Source for ForeignFile {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(buf.len() as u64).filter(|end| *end <= self.size());
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        let frames = offset / CONTENT * FRAME..self.object.len.min(end.div_ceil(CONTENT) * FRAME);
        let mut bytes = vec![0; to_usize(frames.end - frames.start)];
        for _ in 0..TRIES {
            self.cache.read(&self.object, frames.start, &mut bytes, false)?;
            if let Some(content) = unframed(&bytes) {
                buf.copy_from_slice(&content[to_usize(offset % CONTENT)..][..buf.len()]);
                return Ok(());
            }
            self.discard(&frames);
        }
        Err(io::Error::other("the cache's disk keeps damaging it"))
    }

    fn distrust(&self) {
        self.cache.chunk_store.discard_all(&[self.object.key].into());
    }
}
