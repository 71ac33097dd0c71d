//! Chunks on the local disk, one file each, of which the least recently used make room for new ones.
//!
//! Nothing here is synced or trusted. A chunk that is torn, damaged or missing is noticed by its
//! reader, and fetched again.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use rustix::fs::{Advice, fadvise};

/// What a filesystem spends on a file is a multiple of this.
const BLOCK: u64 = 4096;
/// A file's time is its rank after a restart, and is brought up to date this seldom.
const TOUCH_EVERY: Duration = Duration::from_secs(600);

/// A blob's digest, and the number of a chunk of its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(pub(super) [u8; 32], pub(super) u64);

pub(super) struct Shelf {
    dir: PathBuf,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    limit: u64,
    /// With the chunks that are being written.
    bytes: u64,
    clock: u64,
    entries: HashMap<Key, Entry>,
    by_use: BTreeMap<u64, Key>,
}

struct Entry {
    bytes: u64,
    used: u64,
    touched: SystemTime,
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
        self.by_use.insert(self.clock, key);
        self.entries.insert(key, Entry { bytes, used: self.clock, touched });
        self.bytes += bytes;
    }

    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.by_use.remove(&entry.used);
        self.bytes -= entry.bytes;
        Some(entry)
    }
}

impl Shelf {
    /// Finds the chunks that an earlier process left in `dir`.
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
        let shelf = Self { dir, index: index.into() };
        shelf.set_limit(limit);
        Ok(shelf)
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

    pub(super) fn has(&self, key: Key) -> bool {
        self.index().entries.contains_key(&key)
    }

    /// Fills `buffer` from `offset` in a chunk, and says whether it could.
    pub(super) fn read(&self, key: Key, offset: u64, buffer: &mut [u8], uncached: bool) -> bool {
        let (mut index, now) = (self.index(), SystemTime::now());
        let Some(Entry { bytes, touched, .. }) = index.remove(key) else { return false };
        let is_stale = touched + TOUCH_EVERY < now;
        index.insert(key, bytes, if is_stale { now } else { touched });
        drop(index);

        let read = File::open(self.path(key)).and_then(|file| {
            file.read_exact_at(buffer, offset)?;
            // The read has succeeded, whatever becomes of these.
            let _ = is_stale.then(|| file.set_modified(now));
            let _ = uncached.then(|| fadvise(&file, 0, None, Advice::DontNeed));
            Ok(())
        });
        read.inspect_err(|_| self.discard(key)).is_ok()
    }

    /// Keeps a chunk if there is a way to. Its readers have it in memory anyway.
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

    pub(super) fn discard_all(&self, object: [u8; 32]) {
        let mut index = self.index();
        let keys = Vec::from_iter(index.entries.keys().copied().filter(|key| key.0 == object));
        keys.into_iter().for_each(|key| self.evict(&mut index, key));
    }

    fn evict(&self, index: &mut Index, key: Key) {
        if index.remove(key).is_some() {
            // A file that stays is counted again at the next start.
            let _ = fs::remove_file(self.path(key));
        }
    }

    fn make_room(&self, index: &mut Index, bytes: u64) -> bool {
        while index.bytes + bytes > index.limit {
            let Some((_, &coldest)) = index.by_use.first_key_value() else { return false };
            self.evict(index, coldest);
        }
        true
    }
}
