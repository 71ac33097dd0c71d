//! Reads committed files on demand, and keeps what was read on the local disk, up to a limit.
//!
//! The unit of caching is a chunk of a blob's object. A chunk is in the chunk store, or being fetched, or
//! absent. A reader that needs a chunk that is being fetched waits for that fetch, and gets the bytes from
//! memory. So reads keep working however small the cache is, and when the disk is full.

mod chunk_store;
mod file;
mod foreign;
mod page_checksums;
mod peers;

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

use self::chunk_store::{ChunkStore, Key};
pub use self::file::CachedFile;
pub use self::foreign::{Foreign, ForeignFile};
pub use self::peers::Peers;
use crate::blob::{Table, to_usize};
use crate::error::{Error, Result, blocking, cannot};
use crate::{Blob, Repository};

const CHUNK: u64 = 256 << 10;
/// The most chunks that one request fetches.
const LONGEST_RUN: u64 = 32;
/// Two runs of chunks are fetched in one request if at most this many unwanted chunks lie between them.
/// Fetching those costs less than another request.
const WIDEST_GAP: u64 = 2;
const RETRY: Duration = Duration::from_secs(1);

/// A cache on the local disk of the recently read parts of committed files. All of its methods block.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    chunk_store: ChunkStore,
    repository: Mutex<Repository>,
    runtime: Handle,
    fetches: Mutex<HashMap<Key, Arc<Fetch>>>,
    peers: Mutex<Option<Arc<dyn Peers>>>,
    /// The blobs in which damage was found while peers were in use. They are read from the repository only.
    distrusted: Mutex<HashSet<Blob>>,
    reads_in_place: AtomicBool,
}

/// Something that the cache reads in chunks: a blob's object, or a file from outside the repository with checksums
/// added to it.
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

/// A request in flight for a run of consecutive chunks. All readers of those chunks wait for its outcome.
struct Fetch {
    chunks: Range<u64>,
    outcome: OnceLock<Result<Bytes, Arc<Error>>>,
}

/// Fails a fetch if its task is dropped, as when the runtime shuts down, so that its readers do not hang.
struct FetchGuard(Arc<Fetch>);

impl Drop for FetchGuard {
    fn drop(&mut self) {
        let object = "a file".into();
        let cause = "the cache's runtime has ended".into();
        let _ = self.0.outcome.set(Err(Error::Store { action: "read", object, cause }.into()));
    }
}

fn chunks_of(bytes: &Range<u64>) -> Range<u64> {
    if bytes.is_empty() { 0..0 } else { bytes.start / CHUNK..bytes.end.div_ceil(CHUNK) }
}

impl Cache {
    /// Opens a cache of at most `limit` bytes in `dir`, and reuses the chunks that are already there.
    ///
    /// Fetches run on `runtime`. That runtime's worker threads must not call the cache, because calls block.
    pub fn open(dir: &Path, limit: u64, repository: Repository, runtime: Handle) -> Result<Self> {
        let chunk_store = ChunkStore::open(dir.to_owned(), limit).map_err(cannot("open", dir))?;
        Ok(Self(Arc::new(Shared {
            chunk_store,
            repository: repository.into(),
            runtime,
            fetches: Mutex::default(),
            peers: Mutex::default(),
            distrusted: Mutex::default(),
            reads_in_place: AtomicBool::new(false),
        })))
    }

    /// Changes the size limit and the connection to the repository. This also applies to files that are open.
    pub fn reconfigure(&self, limit: u64, repository: Repository) {
        *lock(&self.0.repository) = repository;
        self.0.chunk_store.set_limit(limit);
    }

    /// Makes the cache read blobs straight from the repository, without copying them, if the repository is a
    /// folder on the same filesystem as the cache.
    pub fn read_in_place(&self) {
        self.0.reads_in_place.store(true, Ordering::Relaxed);
    }

    /// Makes the cache shrink rather than leave its disk with less than `bytes` free. It does not shrink below 16 MiB
    /// for this.
    pub fn leave_free(&self, bytes: u64) {
        self.0.chunk_store.leave_free(bytes);
    }

    /// Evicts chunks now, if other writers have used the space that the cache is to [leave
    /// free](Self::leave_free).
    pub fn give_way(&self) {
        self.0.chunk_store.give_way();
    }

    /// Drops the cached chunks of the blobs with these digests. Call it after garbage collection has deleted
    /// those blobs.
    pub fn forget(&self, digests: &[String]) {
        let keys = digests.iter().filter_map(|digest| hex::FromHex::from_hex(digest).ok());
        self.0.chunk_store.discard_all(&keys.collect());
    }

    /// The disk space that the cache uses, in bytes.
    pub fn size(&self) -> u64 {
        self.0.chunk_store.bytes()
    }

    /// Opens the committed file `blob`. `name` only labels it, as in errors. With `uncached`, its reads leave nothing
    /// in the host's page cache, but still go through this cache.
    pub fn file(&self, name: &str, blob: Blob, uncached: bool) -> io::Result<CachedFile> {
        CachedFile::open(Arc::clone(&self.0), name, blob, uncached)
    }

    /// Opens a file that is stored outside the repository, to be read through this cache too.
    pub fn foreign(&self, file: impl Foreign + 'static) -> Result<ForeignFile> {
        ForeignFile::new(Arc::clone(&self.0), Arc::new(file))
    }

    /// Starts to fetch the parts of a layer that are read when it is opened: its header, index, trailer and
    /// checksum table.
    pub fn expect_layer(&self, blob: Blob) {
        if self.0.in_place(&blob).is_some() {
            return;
        }
        let likely_index = (blob.size() / 256).min(4 << 20);
        // The size comes from a document and has not been checked against the object yet, so the fetch is
        // capped.
        let end = blob.table().end.min(blob.size() + LONGEST_RUN * CHUNK);
        let tail = blob.size().saturating_sub(likely_index + 4096)..end;
        self.0.request(&blob.into(), [0].into_iter().chain(chunks_of(&tail)).collect());
    }

    /// Fetches ranges of files concurrently and in few requests, up to half of the cache's limit in total.
    /// Failures are ignored: a later read of the range fetches it again and reports the error.
    pub fn prefetch(&self, wanted: impl IntoIterator<Item = (Blob, Range<u64>)>) {
        let mut chunks = HashMap::<Blob, BTreeSet<u64>>::new();
        let mut room = self.0.chunk_store.limit() / 2 / CHUNK;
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
        let fetches: Vec<_> = chunks
            .into_iter()
            .flat_map(|(blob, chunks)| self.0.request(&blob.into(), chunks))
            .collect();
        fetches.into_iter().for_each(|fetch| _ = fetch.outcome.wait());
    }

    /// Copies a file that has just been committed as `blob` into the cache, so that it need not be downloaded
    /// again. A file larger than half of the cache's limit is skipped, and is later read on demand.
    pub fn seed(&self, blob: Blob, mut file: &File) -> io::Result<()> {
        if blob.size() > self.0.chunk_store.limit() / 2 {
            return Ok(());
        }
        let table = Table::of(file, |_| {})?;
        file.rewind()?;
        let mut object = file.chain(&table.0[..]);
        let mut bytes = Vec::new();
        for chunk in chunks_of(&(0..blob.table().end)) {
            bytes.clear();
            object.by_ref().take(CHUNK).read_to_end(&mut bytes)?;
            self.0.chunk_store.put(Key(blob.sha256, chunk), &bytes);
        }
        Ok(())
    }
}

impl Shared {
    /// Opens a blob's file in the repository's folder, if the blob is to be read there instead of being
    /// cached.
    fn in_place(&self, blob: &Blob) -> Option<File> {
        if !self.reads_in_place.load(Ordering::Relaxed) {
            return None;
        }
        let folder = lock(&self.repository).folder.clone()?;
        let file = File::open(folder.join(blob.path().as_ref())).ok()?;
        let found = file.metadata().ok()?;
        (found.dev() == self.chunk_store.device && found.len() == blob.table().end).then_some(file)
    }

    /// Fills `buffer` from `offset` in an object. It verifies no checksum: that is up to the caller.
    fn read(
        self: &Arc<Self>,
        object: &Object,
        offset: u64,
        buffer: &mut [u8],
        uncached: bool,
    ) -> io::Result<()> {
        let range = offset..offset + buffer.len() as u64;
        let chunks = chunks_of(&range);
        let mut fetches = Vec::<Arc<Fetch>>::new();
        for chunk in chunks.clone() {
            let part = range.start.max(chunk * CHUNK)..range.end.min((chunk + 1) * CHUNK);
            let buffer = &mut buffer[to_usize(part.start - offset)..to_usize(part.end - offset)];
            loop {
                if let Some(fetch) = fetches.iter().find(|fetch| fetch.chunks.contains(&chunk)) {
                    let bytes = fetch.outcome.wait().clone().map_err(io::Error::other)?;
                    buffer.copy_from_slice(
                        &bytes[to_usize(part.start - fetch.chunks.start * CHUNK)..][..buffer.len()],
                    );
                    break;
                }
                if self.chunk_store.read(
                    Key(object.key, chunk),
                    part.start % CHUNK,
                    buffer,
                    uncached,
                ) {
                    break;
                }
                let end = chunks.end.max(chunk + self.readahead(object, chunk));
                fetches = self.request(object, (chunk..end).collect());
            }
        }
        Ok(())
    }

    /// How many chunks to fetch on a miss at `chunk`. The more of the chunks just before it are cached, the
    /// more likely the read is sequential, and the more is fetched.
    fn readahead(&self, object: &Object, chunk: u64) -> u64 {
        let before = (0..chunk).rev().take(2 * to_usize(LONGEST_RUN));
        let streak =
            before.take_while(|chunk| self.chunk_store.has(Key(object.key, *chunk))).count();
        (streak as u64 / 2).min(self.chunk_store.limit() / 16 / CHUNK)
    }

    /// Returns a fetch for each of `chunks` that is not in the chunk store. It starts fetches for the chunks
    /// that are not already being fetched.
    fn request(self: &Arc<Self>, object: &Object, mut chunks: BTreeSet<u64>) -> Vec<Arc<Fetch>> {
        let mut fetches = lock(&self.fetches);
        let key = |chunk| Key(object.key, chunk);
        chunks.split_off(&object.len.div_ceil(CHUNK));
        let is_absent =
            |chunk| !fetches.contains_key(&key(chunk)) && !self.chunk_store.has(key(chunk));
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
            let fetch = Arc::new(Fetch { chunks: run.clone(), outcome: OnceLock::new() });
            fetches.extend(run.map(|chunk| (key(chunk), Arc::clone(&fetch))));
            self.runtime.spawn(Arc::clone(self).run_fetch(object.clone(), FetchGuard(fetch)));
        }
        chunks.into_iter().filter_map(|chunk| fetches.get(&key(chunk)).cloned()).collect()
    }

    /// Reads `range` from the object's origin, and retries outages until the retry timeout has passed. Denied
    /// access and an unmounted share are retried too, since credentials get renewed and shares get remounted.
    async fn fetch(&self, object: &Object, range: Range<u64>) -> Result<Bytes> {
        let start = Instant::now();
        loop {
            let repository = lock(&self.repository).clone();
            let outcome = match &object.origin {
                Origin::Repository(blob) => read_blob(&repository, blob, range.clone()).await,
                Origin::Foreign(file) => foreign::read_framed(&**file, range.clone()).await,
            };
            let Err(error) = outcome else { return outcome };
            if !error.is_outage() || start.elapsed() >= repository.retry_timeout {
                return Err(error);
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn run_fetch(self: Arc<Self>, object: Object, guard: FetchGuard) {
        let fetch = Arc::clone(&guard.0);
        let range = fetch.chunks.start * CHUNK..object.len.min(fetch.chunks.end * CHUNK);
        let outcome = self.fetch_via_peers(&object, range).await;
        blocking(move || {
            let keys = || fetch.chunks.clone().map(|chunk| Key(object.key, chunk));
            for (key, chunk) in keys().zip(outcome.iter().flat_map(|it| it.chunks(to_usize(CHUNK))))
            {
                self.chunk_store.put(key, chunk);
            }
            // Remove the fetch from the map before waking its readers. Otherwise a reader that finds damage
            // and retries would join the same fetch and get the same bytes.
            let mut fetches = lock(&self.fetches);
            keys().for_each(|key| _ = fetches.remove(&key));
            let _ = fetch.outcome.set(outcome.map_err(Arc::new));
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
