//! Reads of one committed file. Every byte is checked at every read, wherever it came from.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use overlaybd_lite::{FileSource, Source};

use super::chunk_store::Key;
use super::page_checksums::PageChecksums;
use super::{CHUNK, Shared, chunks_of};
use crate::blob::{PIECE, Table, to_usize};
use crate::{Blob, Error};

/// How many times a read is tried before damage is reported. A retry cures damage in the cache, at a peer or on
/// the wire, so damage that persists is in the repository.
const TRIES: usize = 3;

/// A committed file, read through a [`Cache`](super::Cache). During an outage, a read blocks for up to the
/// repository's retry timeout.
pub struct CachedFile {
    cache: Arc<Shared>,
    name: String,
    blob: Blob,
    table: Table,
    pages: PageChecksums,
    uncached: bool,
    /// The blob's file in the repository, if it is read there directly because it is on the cache's
    /// filesystem.
    in_place: Option<FileSource>,
}

impl CachedFile {
    pub(super) fn open(
        cache: Arc<Shared>,
        name: &str,
        blob: Blob,
        uncached: bool,
    ) -> io::Result<Self> {
        let table = blob.table();
        let in_place =
            cache.in_place(&blob).map(|it| FileSource::from_file(it, name.into(), uncached));
        let in_place = in_place.transpose().map_err(io::Error::other)?;
        // The size comes from a document and may be wrong. So before allocating a large table, read the
        // object's last byte to check that it really is that long.
        if in_place.is_none() && table.end - table.start > CHUNK {
            cache.read(&blob.into(), table.end - 1, &mut [0], uncached)?;
        }
        let mut file = Self {
            cache,
            name: name.to_owned(),
            blob,
            table: Table::default(),
            pages: PageChecksums::new(0),
            uncached,
            in_place,
        };
        let check = |bytes: &[u8]| (!blob.has_table(&Table(bytes.into()))).then(|| blob.table());
        let mut bytes = vec![0; to_usize(table.end - table.start)];
        file.read_checked(&mut bytes, table.start, check)?;
        file.table = Table(bytes);
        file.pages = PageChecksums::new(blob.size());
        Ok(file)
    }

    /// Fills `bytes` from `offset` in the object, and fetches them again while `find_damage` reports damage.
    /// Fails after [`TRIES`] reports of damage at the same offset.
    fn read_checked(
        &self,
        bytes: &mut [u8],
        offset: u64,
        find_damage: impl Fn(&[u8]) -> Option<Range<u64>>,
    ) -> io::Result<()> {
        let mut damaged: Vec<u64> = Vec::new();
        loop {
            match &self.in_place {
                Some(file) => file.read_exact_at(bytes, offset)?,
                None => self.cache.read(&self.blob.into(), offset, bytes, self.uncached)?,
            }
            let Some(damage) = find_damage(bytes) else { return Ok(()) };
            self.cache.distrust_peers_with(self.blob);
            chunks_of(&damage)
                .for_each(|chunk| self.cache.chunk_store.discard(Key(self.blob.sha256, chunk)));
            damaged.push(damage.start);
            if damaged.iter().filter(|start| **start == damage.start).count() == TRIES {
                let file = self.name.clone();
                let object = self.blob.path().into();
                return Err(io::Error::other(Error::Corrupt {
                    file,
                    object,
                    offset: damage.start,
                }));
            }
            tracing::warn!(
                "{} does not match its checksum at byte {}; fetching it again",
                self.name,
                damage.start
            );
        }
    }
}

impl Source for CachedFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.blob.size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        const { assert!(CHUNK.is_multiple_of(PIECE)) };
        let end = offset.checked_add(buf.len() as u64).filter(|end| *end <= self.size());
        let end = end.ok_or(io::ErrorKind::UnexpectedEof)?;
        if self.pages.covers(offset..end) {
            let check = |bytes: &[u8]| self.pages.find_damage(bytes, offset).map(|at| at..at + 1);
            return self.read_checked(buf, offset, check);
        }
        let pieces = offset / PIECE * PIECE..end.next_multiple_of(PIECE).min(self.size());
        let check = |bytes: &[u8]| self.table.find_damage(bytes, pieces.start).map(|at| at..at + 1);
        let mut read_through = |bytes: &mut Vec<u8>| {
            bytes.resize(to_usize(pieces.end - pieces.start), 0);
            self.read_checked(bytes, pieces.start, check)?;
            // What is read uncached is cached by its reader, and so is not read again.
            if !self.uncached {
                self.pages.learn(bytes, pieces.start);
            }
            buf.copy_from_slice(&bytes[to_usize(offset - pieces.start)..][..buf.len()]);
            Ok(())
        };
        thread_local!(static SMALL: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        match pieces.end - pieces.start {
            ..=CHUNK => SMALL.with_borrow_mut(read_through),
            _ => read_through(&mut Vec::new()),
        }
    }
}
