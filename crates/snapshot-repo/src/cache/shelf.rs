//! Chunks on the local disk, one file each, of which the least recently used make room for new ones.
//!
//! Nothing here is synced or trusted. A chunk that is torn, damaged or missing is noticed by its
//! reader, and fetched again.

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

/// What a filesystem spends on a file is a multiple of this.
const BLOCK: u64 = 4096;
/// A file's time is its rank after a restart, and is brought up to date this seldom.
const TOUCH_EVERY: Duration = Duration::from_secs(600);
/// Opening a chunk costs as much as reading from it. So this many stay open, or a quarter of the
/// files that the process may have.
const MAX_OPEN: u64 = 8192;
/// It keeps this much however full its disk is, or each small read would fetch a whole chunk.
const LEAST_SIZE: u64 = 16 << 20;

/// A blob's digest, and the number of a chunk of its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key(pub(super) [u8; 32], pub(super) u64);

pub(super) struct Shelf {
    dir: PathBuf,
    /// The filesystem that it is on.
    pub(super) device: u64,
    max_open: usize,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    limit: u64,
    /// How many bytes it leaves free on its disk.
    margin: u64,
    /// With the chunks that are being written.
    bytes: u64,
    clock: u64,
    entries: HashMap<Key, Entry>,
    /// By the `rank` of each. A read leaves this alone, and an eviction brings it up to date.
    ranking: BTreeMap<u64, Key>,
    /// Each chunk that is open, oldest first, among some that have gone.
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

    /// Makes a chunk the one that was used last.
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
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let device = dir.metadata()?.dev();
        let shelf = Self {
            dir,
            device,
            max_open: to_usize(MAX_OPEN.min(allowed / 4)),
            index: index.into(),
        };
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

    pub(super) fn leave_free(&self, bytes: u64) {
        self.index().margin = bytes;
    }

    pub(super) fn give_way(&self) {
        self.make_room(&mut self.index(), 0);
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.index().entries.contains_key(&key)
    }

    /// Fills `buffer` from `offset` in a chunk, and says whether it could.
    pub(super) fn read(&self, key: Key, offset: u64, buffer: &mut [u8], uncached: bool) -> bool {
        let (mut index, now) = (self.index(), SystemTime::now());
        let Some(entry) = index.promote(key) else { return false };
        let (is_stale, file) = (entry.touched + TOUCH_EVERY < now, entry.file.clone());
        if is_stale {
            entry.touched = now;
        }
        drop(index);

        let read = file.map_or_else(|| self.open_chunk(key, !uncached), Ok).and_then(|file| {
            // Whoever deletes a chunk wants its space back.
            if rustix::fs::fstat(&file)?.st_nlink == 0 {
                return Err(io::ErrorKind::NotFound.into());
            }
            file.read_exact_at(buffer, offset)?;
            // The read has succeeded, whatever becomes of these.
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
        // What the kernel would read ahead is dropped again before anyone asks for it.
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

    pub(super) fn discard_all(&self, objects: &HashSet<[u8; 32]>) {
        let mut index = self.index();
        let keys =
            Vec::from_iter(index.entries.keys().copied().filter(|key| objects.contains(&key.0)));
        keys.into_iter().for_each(|key| self.evict(&mut index, key));
    }

    fn evict(&self, index: &mut Index, key: Key) {
        if index.remove(key).is_some() {
            // A file that stays is counted again at the next start.
            let _ = fs::remove_file(self.path(key));
        }
    }

    fn make_room(&self, index: &mut Index, bytes: u64) -> bool {
        let disk = (index.margin > 0).then(|| rustix::fs::statvfs(&self.dir).ok()).flatten();
        let affordable = disk.map_or(u64::MAX, |disk| {
            (index.bytes + disk.f_bavail * disk.f_frsize).saturating_sub(index.margin)
        });
        while index.bytes + bytes > index.limit.min(affordable.max(LEAST_SIZE)) {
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

    fn full_shelf(dir: &tempfile::TempDir) -> Shelf {
        let shelf = Shelf::open(dir.path().into(), 4 * BLOCK).unwrap();
        (0..4).for_each(|number| shelf.put(key(number), &[number]));
        Shelf { max_open: 2, ..shelf }
    }

    fn read(shelf: &Shelf, number: u8) -> Option<u8> {
        let mut byte = [0];
        shelf.read(key(number), 0, &mut byte, false).then_some(byte[0])
    }

    #[test]
    fn chunks_go_in_the_order_of_their_last_reads() {
        let dir = tempfile::tempdir().unwrap();
        let shelf = full_shelf(&dir);
        [2, 0, 1, 0].into_iter().for_each(|number| assert_eq!(read(&shelf, number), Some(number)));
        for (new, evicted) in (4..).zip([3, 2, 1, 0]) {
            assert!(shelf.has(key(evicted)));
            shelf.put(key(new), &[new]);
            assert_eq!(read(&shelf, evicted), None);
        }
    }

    #[test]
    fn few_chunks_stay_open_and_one_that_is_deleted_is_let_go() {
        let dir = tempfile::tempdir().unwrap();
        let shelf = full_shelf(&dir);
        (0..4).for_each(|number| assert_eq!(read(&shelf, number), Some(number)));
        assert_eq!(shelf.index().entries.values().filter(|it| it.file.is_some()).count(), 2);

        fs::remove_file(shelf.path(key(3))).unwrap();
        assert_eq!(read(&shelf, 3), None);
        shelf.put(key(3), &[9]);
        assert_eq!(read(&shelf, 3), Some(9));
    }
}
