//! A blob: a file that is committed to the repository. Its object is named after the file's SHA-256, and is
//! laid out as:
//!
//! ```text
//! the file's bytes | checksum table: one little-endian CRC-32C for each 16 KiB of the file
//! ```
//!
//! The table lets any ranged read be checked. Data and table share one object, so they appear atomically.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::path::Path;

use crc_fast::crc32_iscsi as crc32c;
use object_store::{ObjectStoreExt, WriteMultipart};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Result, blocking, cannot};
use crate::layout::BLOBS;
use crate::objects::{Objects, failed};

/// The size of a piece, which is the part of a file that one checksum covers. A smaller read still has to
/// read and check a whole piece.
pub(crate) const PIECE: u64 = 16 << 10;
const CHECKSUM: u64 = size_of::<u32>() as u64;

const SMALLEST_PART: u64 = 8 << 20;
/// S3's limit on the number of parts in a multipart upload.
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

/// Identifies the content of a committed file: its digest, its size and the checksum of its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    #[serde(with = "hex")]
    pub(crate) sha256: [u8; 32],
    #[serde(deserialize_with = "crate::checked::size")]
    size: u64,
    /// The CRC-32C of the checksum table.
    crc32c: u32,
}

/// The checksum of each piece of a file.
#[derive(Clone, Default)]
pub(crate) struct Table(pub(crate) Vec<u8>);

impl Table {
    /// Reads `file` and computes its table. The file's bytes are also passed to `inspect`, in order.
    pub(crate) fn of(mut file: &File, mut inspect: impl FnMut(&[u8])) -> io::Result<Self> {
        let mut table = Vec::new();
        let mut buffer = Vec::new();
        while (&mut file).take(64 * PIECE).read_to_end(&mut buffer)? > 0 {
            table.extend(buffer.chunks(to_usize(PIECE)).flat_map(|it| crc32c(it).to_le_bytes()));
            inspect(&buffer);
            buffer.clear();
        }
        Ok(Self(table))
    }

    /// Returns the file offset of the first piece of `bytes` that fails its checksum. `offset` is where
    /// `bytes` lie in the file, and must be the start of a piece.
    pub(crate) fn find_damage(&self, bytes: &[u8], offset: u64) -> Option<u64> {
        let checksums = self.0.as_chunks().0.iter().skip(to_usize(offset / PIECE));
        let mut pieces = bytes.chunks(to_usize(PIECE)).zip(checksums);
        let damaged = pieces.position(|(piece, sum)| crc32c(piece).to_le_bytes() != *sum);
        damaged.map(|index| offset + index as u64 * PIECE)
    }
}

impl Blob {
    pub(crate) fn of(path: &Path) -> Result<(Self, Table)> {
        let mut hasher = Sha256::new();
        let mut size = 0;
        let table = File::open(path).and_then(|file| {
            Table::of(&file, |bytes| {
                hasher.update(bytes);
                size += bytes.len() as u64;
            })
        });
        let table = table.map_err(cannot("read", path))?;
        Ok((Self { sha256: hasher.finalize().into(), size, crc32c: crc32c(&table.0) }, table))
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn digest(&self) -> String {
        hex::encode(self.sha256)
    }

    pub(crate) fn path(&self) -> object_store::path::Path {
        format!("{BLOBS}/{}", self.digest()).into()
    }

    /// The range of the checksum table within the blob's object. The table is the last part of the object.
    pub(crate) fn table(&self) -> Range<u64> {
        self.size..self.size + self.size.div_ceil(PIECE) * CHECKSUM
    }

    pub(crate) fn has_table(&self, table: &Table) -> bool {
        crc32c(&table.0) == self.crc32c
    }

    /// Uploads the file at `source`, unless the repository already has this blob.
    pub(crate) async fn upload(
        &self,
        objects: &Objects,
        source: &Path,
        table: Table,
    ) -> Result<()> {
        let path = self.path();
        let length = self.table().end;
        if objects.size(&path).await? == Some(length) {
            return Ok(());
        }
        let file = File::open(source).map_err(cannot("open", source))?;
        let mut parts = Parts {
            reader: Some(file.chain(Cursor::new(table.0))),
            size: length.div_ceil(MAX_PARTS).max(SMALLEST_PART),
        };
        if length <= parts.size {
            return objects.put(&path, parts.next().await.map_err(cannot("read", source))?).await;
        }
        objects.check_mounted().await?;
        let upload = objects.store.put_multipart(&path).await.map_err(failed("write", &path))?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, to_usize(parts.size));
        let sent = async {
            for _ in 0..length.div_ceil(parts.size) {
                upload.wait_for_capacity(PARTS_AT_ONCE).await.map_err(failed("write", &path))?;
                upload.put(parts.next().await.map_err(cannot("read", source))?.into());
            }
            Ok(())
        };
        match sent.await {
            Ok(()) => upload.finish().await.map(drop).map_err(failed("write", &path)),
            Err(error) => {
                // A failure to abort is ignored, because the original error is the one to report.
                let _ = upload.abort().await;
                Err(error)
            }
        }
    }
}

/// Splits a reader into the parts of an upload. Each part is read on a thread that may block.
struct Parts<R> {
    reader: Option<R>,
    size: u64,
}

impl<R: Read + Send + 'static> Parts<R> {
    async fn next(&mut self) -> io::Result<Vec<u8>> {
        let mut reader = self.reader.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let size = self.size;
        let read = blocking(move || {
            let mut part = Vec::new();
            reader.by_ref().take(size).read_to_end(&mut part).map(|_| (reader, part))
        });
        let (reader, part) = read.await?;
        self.reader = Some(reader);
        Ok(part)
    }
}

pub(crate) fn to_usize(count: u64) -> usize {
    count.try_into().expect("hosts are 64-bit")
}
