//! Reads committed files on demand, and keeps what was read on the local disk, up to a limit.
//!
//! The unit is a chunk of a blob's object. A chunk is on the shelf, or in flight, or neither, and
//! whoever wants one that is in flight waits for that fetch. They get its bytes from memory, so
//! reading goes on with a cache of any size, or a full disk.

mod file;
mod foreign;
mod peers;
mod shelf;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::fs::{Advice, fadvise};
use tokio::runtime::Handle;

pub use self::file::CachedFile;
pub use self::foreign::{Foreign, ForeignFile};
pub use self::peers::Peers;
use self::shelf::{Key, Shelf};
use crate::blob::{Table, to_usize};
use crate::error::{Error, Result, blocking, cannot};
use crate::{Blob, Repository};

const CHUNK: u64 = 256 << 10;
/// The most chunks in one request.
const LONGEST_RUN: u64 = 32;
/// Fetching this many unwanted chunks costs less than another request.
const WIDEST_GAP: u64 = 2;
const RETRY: Duration = Duration::from_secs(1);

/// The parts of committed files that were read lately. All of its calls block.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    shelf: Shelf,
    repository: Mutex<Repository>,
    runtime: Handle,
    flights: Mutex<HashMap<Key, Arc<Flight>>>,
    peers: Mutex<Option<Arc<dyn Peers>>>,
    /// The blobs that are read from the repository alone.
    distrusted: Mutex<HashSet<Blob>>,
    reads_in_place: AtomicBool,
}

/// What is read in chunks.
#[derive(Clone)]
struct Object {
    key: [u8; 32],
    len: u64,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    Repository(Blob),
    Foreign(Arc<dyn Foreign>),
}

impl From<Blob> for Object {
    fn from(blob: Blob) -> Self {
        Self { key: blob.sha256, len: blob.table().end, origin: Origin::Repository(blob) }
    }
}

/// One request, for a run of chunks.
struct Flight {
    chunks: Range<u64>,
    outcome: OnceLock<Result<Bytes, Arc<Error>>>,
}

/// Wakes a flight's readers if its task is dropped, as when the runtime ends.
struct Underway(Arc<Flight>);

impl Drop for Underway {
    fn drop(&mut self) {
        let (object, cause) = ("a file".into(), "the cache's runtime has ended".into());
        let _ = self.0.outcome.set(Err(Error::Store { action: "read", object, cause }.into()));
    }
}

fn chunks_of(bytes: &Range<u64>) -> Range<u64> {
    if bytes.is_empty() { 0..0 } else { bytes.start / CHUNK..bytes.end.div_ceil(CHUNK) }
}

impl Cache {
    /// Opens a cache of at most `limit` bytes in `dir`, with whatever an earlier one left there.
    /// Its requests run on `runtime`, whose own threads must not call it.
    pub fn open(dir: &Path, limit: u64, repository: Repository, runtime: Handle) -> Result<Self> {
        let shelf = Shelf::open(dir.to_owned(), limit).map_err(cannot("open", dir))?;
        Ok(Self(Arc::new(Shared {
            shelf,
            repository: repository.into(),
            runtime,
            flights: Mutex::default(),
            peers: Mutex::default(),
            distrusted: Mutex::default(),
            reads_in_place: AtomicBool::new(false),
        })))
    }

    /// Changes the limit, and the way to the repository, also for the files that are open.
    pub fn reconfigure(&self, limit: u64, repository: Repository) {
        *lock(&self.0.repository) = repository;
        self.0.shelf.set_limit(limit);
    }

    /// Has a repository that is a folder on the cache's own disk be read where it is, and not copied.
    pub fn read_in_place(&self) {
        self.0.reads_in_place.store(true, Ordering::Relaxed);
    }

    /// Has the cache shrink, rather than leave its disk with less than `bytes` free.
    pub fn leave_free(&self, bytes: u64) {
        self.0.shelf.leave_free(bytes);
    }

    /// Shrinks now, if others have taken the space that it is to [leave free](Self::leave_free).
    pub fn give_way(&self) {
        self.0.shelf.give_way();
    }

    /// Drops what it has of the files with these digests, which a collection has deleted.
    pub fn forget(&self, digests: &[String]) {
        let keys = digests.iter().filter_map(|digest| hex::FromHex::from_hex(digest).ok());
        self.0.shelf.discard_all(&keys.collect());
    }

    /// How much of the disk it takes, in bytes.
    pub fn size(&self) -> u64 {
        self.0.shelf.bytes()
    }

    /// Opens the committed file `name`. With `uncached`, its reads leave nothing in the page cache.
    pub fn file(&self, name: &str, blob: Blob, uncached: bool) -> io::Result<CachedFile> {
        CachedFile::open(Arc::clone(&self.0), name, blob, uncached)
    }

    /// Opens a file that is not the repository's, to be read in the same way.
    pub fn foreign(&self, file: impl Foreign + 'static) -> Result<ForeignFile> {
        ForeignFile::new(Arc::clone(&self.0), Arc::new(file))
    }

    /// Starts to fetch what opening a layer reads: its header, and its index, trailer and checksums.
    pub fn expect_layer(&self, blob: Blob) {
        if self.0.in_place(&blob).is_some() {
            return;
        }
        let likely_index = (blob.size() / 256).min(4 << 20);
        // The size is only a document's word so far.
        let end = blob.table().end.min(blob.size() + LONGEST_RUN * CHUNK);
        let tail = blob.size().saturating_sub(likely_index + 4096)..end;
        self.0.request(&blob.into(), [0].into_iter().chain(chunks_of(&tail)).collect());
    }

    /// Fetches ranges of files, all at once and in few requests, and up to half of the cache's limit.
    /// A failure is left for a reader to meet.
    pub fn prefetch(&self, wanted: impl IntoIterator<Item = (Blob, Range<u64>)>) {
        let (mut chunks, mut room) =
            (HashMap::<Blob, BTreeSet<u64>>::new(), self.0.shelf.limit() / 2 / CHUNK);
        let mut in_place = HashMap::new();
        for (blob, range) in wanted {
            if let Some(file) = in_place.entry(blob).or_insert_with(|| self.0.in_place(&blob)) {
                let length = NonZeroU64::new(range.end - range.start);
                let _ = length.map(|it| fadvise(file, range.start, Some(it), Advice::WillNeed));
                continue;
            }
            for chunk in chunks_of(&range) {
                if room == 0 {
                    break;
                }
                room -= u64::from(chunks.entry(blob).or_default().insert(chunk));
            }
        }
        let flights: Vec<_> = chunks
            .into_iter()
            .flat_map(|(blob, chunks)| self.0.request(&blob.into(), chunks))
            .collect();
        flights.into_iter().for_each(|flight| _ = flight.outcome.wait());
    }

    /// Takes in a file that has just been committed as `blob`, so that it need not be fetched back.
    /// One that would push out more than half of the cache is left to be read on demand.
    pub fn seed(&self, blob: Blob, mut file: &File) -> io::Result<()> {
        if blob.size() > self.0.shelf.limit() / 2 {
            return Ok(());
        }
        let table = Table::of(file, |_| {})?;
        file.rewind()?;
        let (mut object, mut bytes) = (file.chain(&table.0[..]), Vec::new());
        for chunk in chunks_of(&(0..blob.table().end)) {
            bytes.clear();
            object.by_ref().take(CHUNK).read_to_end(&mut bytes)?;
            self.0.shelf.put(Key(blob.sha256, chunk), &bytes);
        }
        Ok(())
    }
}

impl Shared {
    /// Opens a blob's own file, if that is to be read in place of a copy.
    fn in_place(&self, blob: &Blob) -> Option<File> {
        let folder = lock(&self.repository).folder.clone();
        let folder = folder.filter(|_| self.reads_in_place.load(Ordering::Relaxed))?;
        let file = File::open(folder.join(blob.path().as_ref())).ok()?;
        let found = file.metadata().ok()?;
        (found.dev() == self.shelf.device && found.len() == blob.table().end).then_some(file)
    }

    /// Fills `buffer` from an object, unchecked.
    fn read(
        self: &Arc<Self>,
        object: &Object,
        offset: u64,
        buffer: &mut [u8],
        uncached: bool,
    ) -> io::Result<()> {
        let range = offset..offset + buffer.len() as u64;
        let (chunks, mut flights) = (chunks_of(&range), Vec::<Arc<Flight>>::new());
        for chunk in chunks.clone() {
            let part = range.start.max(chunk * CHUNK)..range.end.min((chunk + 1) * CHUNK);
            let buffer = &mut buffer[to_usize(part.start - offset)..to_usize(part.end - offset)];
            loop {
                if let Some(flight) = flights.iter().find(|flight| flight.chunks.contains(&chunk)) {
                    let bytes = flight.outcome.wait().clone().map_err(io::Error::other)?;
                    buffer.copy_from_slice(
                        &bytes[to_usize(part.start - flight.chunks.start * CHUNK)..]
                            [..buffer.len()],
                    );
                    break;
                }
                if self.shelf.read(Key(object.key, chunk), part.start % CHUNK, buffer, uncached) {
                    break;
                }
                let end = chunks.end.max(chunk + self.readahead(object, chunk));
                flights = self.request(object, (chunk..end).collect());
            }
        }
        Ok(())
    }

    /// How many chunks to fetch at a miss. The more that are here just before it, the more it
    /// looks like a stream.
    fn readahead(&self, object: &Object, chunk: u64) -> u64 {
        let before = (0..chunk).rev().take(2 * to_usize(LONGEST_RUN));
        let streak = before.take_while(|chunk| self.shelf.has(Key(object.key, *chunk))).count();
        (streak as u64 / 2).min(self.shelf.limit() / 16 / CHUNK)
    }

    /// Gives a flight for each of `chunks` that is not on the shelf, and starts those that are new.
    fn request(self: &Arc<Self>, object: &Object, mut chunks: BTreeSet<u64>) -> Vec<Arc<Flight>> {
        let (mut flights, key) = (lock(&self.flights), |chunk| Key(object.key, chunk));
        chunks.split_off(&object.len.div_ceil(CHUNK));
        let is_absent = |chunk| !flights.contains_key(&key(chunk)) && !self.shelf.has(key(chunk));
        let mut runs: Vec<Range<u64>> = Vec::new();
        for chunk in chunks.iter().copied().filter(|chunk| is_absent(*chunk)) {
            match runs.last_mut() {
                Some(run)
                    if chunk - run.end <= WIDEST_GAP
                        && chunk - run.start < LONGEST_RUN
                        && (run.end..chunk).all(is_absent) =>
                {
                    run.end = chunk + 1;
                }
                _ => runs.push(chunk..chunk + 1),
            }
        }
        for run in runs {
            let flight = Arc::new(Flight { chunks: run.clone(), outcome: OnceLock::new() });
            flights.extend(run.map(|chunk| (key(chunk), Arc::clone(&flight))));
            self.runtime.spawn(Arc::clone(self).fly(object.clone(), Underway(flight)));
        }
        chunks.into_iter().filter_map(|chunk| flights.get(&key(chunk)).cloned()).collect()
    }

    /// Credentials get renewed and shares mounted again, so those failures too are waited out.
    async fn fetch(&self, object: &Object, range: Range<u64>) -> Result<Bytes> {
        let start = Instant::now();
        loop {
            let repository = lock(&self.repository).clone();
            let outcome = match &object.origin {
                Origin::Repository(blob) => read_blob(&repository, blob, range.clone()).await,
                Origin::Foreign(file) => foreign::read_framed(&**file, range.clone()).await,
            };
            let Err(error) = outcome else { return outcome };
            if !error.is_outage() || start.elapsed() >= repository.patience {
                return Err(error);
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn fly(self: Arc<Self>, object: Object, underway: Underway) {
        let flight = Arc::clone(&underway.0);
        let range = flight.chunks.start * CHUNK..object.len.min(flight.chunks.end * CHUNK);
        let outcome = self.fetch_nearby(&object, range).await;
        blocking(move || {
            let keys = || flight.chunks.clone().map(|chunk| Key(object.key, chunk));
            for (key, chunk) in keys().zip(outcome.iter().flat_map(|it| it.chunks(to_usize(CHUNK))))
            {
                self.shelf.put(key, chunk);
            }
            // Before anyone wakes, or one who finds damage would be given the same bytes again.
            let mut flights = lock(&self.flights);
            keys().for_each(|key| _ = flights.remove(&key));
            let _ = flight.outcome.set(outcome.map_err(Arc::new));
        })
        .await;
    }
}

async fn read_blob(repository: &Repository, blob: &Blob, range: Range<u64>) -> Result<Bytes> {
    let path = blob.path();
    match repository.objects.range(&path, range.clone()).await {
        Ok(bytes) if (bytes.len() as u64) < range.end - range.start => {
            Err(Error::Missing(format!("{path} from byte {}", range.start + bytes.len() as u64)))
        }
        Err(Error::Missing(_)) if matches!(repository.id().await, Ok(None)) => Err(Error::Replaced),
        outcome => outcome,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}
