//! Stores chunks on the local disk, one file each, and evicts the least recently used to make room.
//!
//! Chunk files are neither synced nor trusted. A reader notices a chunk that is torn, damaged or missing, and
//! fetches it again.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use rustix::fs::{Advice, Mode, OFlags, fadvise};
use rustix::process::{Resource, getrlimit};

use crate::blob::to_usize;

/// The disk space that a file uses is a multiple of this.
const BLOCK: u64 = 4096;
/// A chunk file's modification time restores the LRU order after a restart. Reads update it at most this
/// often.
const TOUCH_EVERY: Duration = Duration::from_secs(600);
/// The most chunk files that are kept open. They stay open because opening one costs as much as reading from it. The
/// limit is lowered to a quarter of `RLIMIT_NOFILE` if that is less.
const MAX_OPEN: u64 = 8192;
/// A full disk never shrinks the store below this size. With no cache at all, each small read would fetch a
/// whole chunk.
const MIN_SIZE: u64 = 16 << 20;

/// A blob's digest, and the number of a chunk of its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(pub(super) [u8; 32], pub(super) u64);

pub(super) struct ChunkStore {
    dir: PathBuf,
    /// The device number of the filesystem that holds `dir`.
    pub(super) device: u64,
    max_open: usize,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    limit: u64,
    /// How many bytes the store leaves free on its disk.
    margin: u64,
    /// The disk space in use, including that of chunks that are still being written.
    bytes: u64,
    clock: u64,
    entries: HashMap<Key, Entry>,
    /// The eviction order: each chunk's key, by its entry's `rank`. A read updates only the entry's `used`,
    /// and eviction re-ranks the stale entries that it meets.
    ranking: BTreeMap<u64, Key>,
    /// The chunks whose files are open, in the order of opening. It may also list chunks that have been
    /// evicted.
    opened: VecDeque<Key>,
}

struct Entry {
    bytes: u64,
    used: u64,
    rank: u64,
    touched: SystemTime,
    file: Option<Arc<File>>,
}

impl Key {
    fn parse(name: &str) -> Option<Self> {
        let (digest, number) = name.split_once('.')?;
        Some(Self(hex::FromHex::from_hex(digest).ok()?, number.parse().ok()?))
    }
}

impl Index {
    fn insert(&mut self, key: Key, bytes: u64, touched: SystemTime) {
        self.clock += 1;
        let used = self.clock;
        self.ranking.insert(used, key);
        self.entries.insert(key, Entry { bytes, used, rank: used, touched, file: None });
        self.bytes += bytes;
    }

    /// Marks a chunk as the most recently used.
    fn promote(&mut self, key: Key) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        entry.used = self.clock;
        Some(entry)
    }

    fn coldest(&mut self) -> Option<Key> {
        loop {
            let first = self.ranking.first_entry()?;
            let entry = self.entries.get_mut(first.get())?;
            if entry.rank == entry.used {
                return Some(*first.get());
            }
            let key = first.remove();
            entry.rank = entry.used;
            self.ranking.insert(entry.rank, key);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.ranking.remove(&entry.rank);
        self.bytes -= entry.bytes;
        Some(entry)
    }
}

impl ChunkStore {
    /// Opens the store in `dir`, and indexes the chunks that an earlier process left there.
    pub(super) fn open(dir: PathBuf, limit: u64) -> io::Result<Self> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(&dir)? {
            let entry = entry?;
            if let Some(key) = entry.file_name().to_str().and_then(Key::parse) {
                let metadata = entry.metadata()?;
                found.push((metadata.modified()?, key, metadata.len()));
            }
        }
        found.sort_by_key(|(touched, ..)| *touched);
        let mut index = Index::default();
        for (touched, key, length) in found {
            index.insert(key, length.next_multiple_of(BLOCK), touched);
        }
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let device = dir.metadata()?.dev();
        let chunk_store = Self {
            dir,
            device,
            max_open: to_usize(MAX_OPEN.min(allowed / 4)),
            index: index.into(),
        };
        chunk_store.set_limit(limit);
        Ok(chunk_store)
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().expect("not poisoned")
    }

    fn path(&self, Key(digest, number): Key) -> PathBuf {
        self.dir.join(format!("{}.{number}", hex::encode(digest)))
    }

    pub(super) fn limit(&self) -> u64 {
        self.index().limit
    }

    pub(super) fn bytes(&self) -> u64 {
        self.index().bytes
    }

    pub(super) fn set_limit(&self, limit: u64) {
        let mut index = self.index();
        index.limit = limit;
        self.make_room(&mut index, 0);
    }

    pub(super) fn leave_free(&self, bytes: u64) {
        self.index().margin = bytes;
    }

    pub(super) fn give_way(&self) {
        self.make_room(&mut self.index(), 0);
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.index().entries.contains_key(&key)
    }

    /// Fills `buffer` from `offset` in a chunk. Returns false if the chunk is absent or cannot be read.
    pub(super) fn read(&self, key: Key, offset: u64, buffer: &mut [u8], uncached: bool) -> bool {
        let mut index = self.index();
        let now = SystemTime::now();
        let Some(entry) = index.promote(key) else { return false };
        let is_stale = entry.touched + TOUCH_EVERY < now;
        let file = entry.file.clone();
        if is_stale {
            entry.touched = now;
        }
        drop(index);

        let read = file.map_or_else(|| self.open_chunk(key, !uncached), Ok).and_then(|file| {
            // If someone has deleted the chunk's file, treat it as missing. That closes the file and frees
            // its space.
            if rustix::fs::fstat(&file)?.st_nlink == 0 {
                return Err(io::ErrorKind::NotFound.into());
            }
            file.read_exact_at(buffer, offset)?;
            // The read has succeeded, so failures of these two calls are ignored.
            let _ = is_stale.then(|| file.set_modified(now));
            let _ = uncached.then(|| fadvise(&file, 0, None, Advice::DontNeed));
            Ok(())
        });
        read.inspect_err(|_| self.discard(key)).is_ok()
    }

    fn open_chunk(&self, key: Key, keep: bool) -> io::Result<Arc<File>> {
        let file =
            rustix::fs::open(self.path(key), OFlags::NOATIME | OFlags::CLOEXEC, Mode::empty());
        let file = Arc::new(File::from(file?));
        // Turn off readahead for an uncached read: the extra pages would be dropped before anyone read them.
        let _ = (!keep).then(|| fadvise(&file, 0, None, Advice::Random));
        let Index { entries, opened, .. } = &mut *self.index();
        if let Some(entry) = entries.get_mut(&key).filter(|entry| keep && entry.file.is_none()) {
            entry.file = Some(Arc::clone(&file));
            opened.push_back(key);
        }
        if opened.len() > self.max_open
            && let Some(oldest) = opened.pop_front().and_then(|key| entries.get_mut(&key))
        {
            oldest.file = None;
        }
        Ok(file)
    }

    /// Stores a chunk if possible. A failure is ignored, since the waiting readers get the chunk from memory.
    pub(super) fn put(&self, key: Key, chunk: &[u8]) {
        let bytes = (chunk.len() as u64).next_multiple_of(BLOCK);
        let mut index = self.index();
        if index.entries.contains_key(&key) || !self.make_room(&mut index, bytes) {
            return;
        }
        index.bytes += bytes;
        drop(index);

        let written = fs::write(self.path(key), chunk);
        let mut index = self.index();
        index.bytes -= bytes;
        index.remove(key);
        match written {
            Ok(()) => index.insert(key, bytes, SystemTime::now()),
            Err(_) => drop(fs::remove_file(self.path(key))),
        }
    }

    pub(super) fn discard(&self, key: Key) {
        self.evict(&mut self.index(), key);
    }

    pub(super) fn discard_all(&self, objects: &HashSet<[u8; 32]>) {
        let mut index = self.index();
        let keys =
            Vec::from_iter(index.entries.keys().copied().filter(|key| objects.contains(&key.0)));
        keys.into_iter().for_each(|key| self.evict(&mut index, key));
    }

    fn evict(&self, index: &mut Index, key: Key) {
        if index.remove(key).is_some() {
            // A file that cannot be removed is indexed again at the next start.
            let _ = fs::remove_file(self.path(key));
        }
    }

    fn make_room(&self, index: &mut Index, bytes: u64) -> bool {
        let disk = (index.margin > 0).then(|| rustix::fs::statvfs(&self.dir).ok()).flatten();
        let affordable = disk.map_or(u64::MAX, |disk| {
            (index.bytes + disk.f_bavail * disk.f_frsize).saturating_sub(index.margin)
        });
        while index.bytes + bytes > index.limit.min(affordable.max(MIN_SIZE)) {
            let Some(coldest) = index.coldest() else { return false };
            self.evict(index, coldest);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u8) -> Key {
        Key([0; 32], number.into())
    }

    fn full_store(dir: &tempfile::TempDir) -> ChunkStore {
        let chunk_store = ChunkStore::open(dir.path().into(), 4 * BLOCK).unwrap();
        (0..4).for_each(|number| chunk_store.put(key(number), &[number]));
        ChunkStore { max_open: 2, ..chunk_store }
    }

    fn read(chunk_store: &ChunkStore, number: u8) -> Option<u8> {
        let mut byte = [0];
        chunk_store.read(key(number), 0, &mut byte, false).then_some(byte[0])
    }

    #[test]
    fn chunks_go_in_the_order_of_their_last_reads() {
        let dir = tempfile::tempdir().unwrap();
        let chunk_store = full_store(&dir);
        [2, 0, 1, 0]
            .into_iter()
            .for_each(|number| assert_eq!(read(&chunk_store, number), Some(number)));
        for (new, evicted) in (4..).zip([3, 2, 1, 0]) {
            assert!(chunk_store.has(key(evicted)));
            chunk_store.put(key(new), &[new]);
            assert_eq!(read(&chunk_store, evicted), None);
        }
    }

    #[test]
    fn few_chunks_stay_open_and_one_that_is_deleted_is_let_go() {
        let dir = tempfile::tempdir().unwrap();
        let chunk_store = full_store(&dir);
        (0..4).for_each(|number| assert_eq!(read(&chunk_store, number), Some(number)));
        assert_eq!(chunk_store.index().entries.values().filter(|it| it.file.is_some()).count(), 2);

        fs::remove_file(chunk_store.path(key(3))).unwrap();
        assert_eq!(read(&chunk_store, 3), None);
        chunk_store.put(key(3), &[9]);
        assert_eq!(read(&chunk_store, 3), Some(9));
    }
}
