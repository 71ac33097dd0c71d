//! Access to the node's snapshot files, whether they are staged on its disk or read through the cache.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use overlaybd_lite::{FileSource, Layer, LayerId, Source, Stack};
use rustix::fs::{Advice, fadvise};
use snapshot_repo::{Blob, Cache, CachedFile, FileLocation, ForeignFile, RemoteLayer, Repository};
use tokio::runtime::{Builder, Runtime};

use crate::error::{Error, cannot};
use crate::peers::Swarm;
use crate::protocol::{Image, PeerSettings, Remote};
use crate::registry::Registries;
use crate::stacks::Caching;
use crate::staged::{Staged, Switch};

const COPY_STEP: usize = 8 << 20;
/// How often the cache checks whether it has to shrink to keep free space on its disk.
const GIVE_WAY_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Files {
    dir: PathBuf,
    cache: OnceLock<Cache>,
    /// The runtime for the cache's fetches. Its mutex is also held while the cache is created.
    runtime: Mutex<Option<Runtime>>,
    readers: Mutex<Vec<Reader>>,
    registries: Registries,
    swarm: Mutex<Option<Arc<Swarm>>>,
}

/// An open layer that is read from its staged file.
struct Reader {
    file: String,
    uncached: bool,
    switch: Switch,
}

impl Files {
    pub(crate) fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            cache: OnceLock::new(),
            runtime: Mutex::default(),
            readers: Mutex::default(),
            registries: Registries::new(),
            swarm: Mutex::default(),
        }
    }

    pub(crate) fn connect(&self, remote: &Remote) -> Result<(), Error> {
        let repository = Repository::new(&remote.repository, remote.patience)?;
        self.registries.configure(remote.registries.clone());
        let mut kept = self.runtime.lock().expect("not poisoned");
        if let Some((cache, runtime)) = self.cache.get().zip(kept.as_ref()) {
            cache.reconfigure(remote.cache_limit, repository);
            self.set_margin(cache, remote);
            return self.share(cache, runtime, remote.peers.as_ref());
        }
        let runtime = Builder::new_multi_thread()
            .enable_all()
            .build()
            .map_err(cannot("start the cache's threads"))?;
        let cache =
            Cache::open(&remote.cache, remote.cache_limit, repository, runtime.handle().clone())?;
        cache.read_in_place();
        self.set_margin(&cache, remote);
        runtime.spawn(keep_giving_way(cache.clone()));
        self.share(self.cache.get_or_init(|| cache), kept.insert(runtime), remote.peers.as_ref())
    }

    fn set_margin(&self, cache: &Cache, remote: &Remote) {
        let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
        let shares_disk = device(&remote.cache) == device(&self.dir);
        cache.leave_free(if shares_disk { remote.leave_free } else { 0 });
    }

    fn swarm(&self) -> Option<Arc<Swarm>> {
        self.swarm.lock().expect("not poisoned").clone()
    }

    fn share(
        &self,
        cache: &Cache,
        runtime: &Runtime,
        peers: Option<&PeerSettings>,
    ) -> Result<(), Error> {
        if self.swarm().as_ref().map(|swarm| &swarm.settings) == peers {
            return Ok(());
        }
        cache.use_peers(None);
        let old = self.swarm.lock().expect("not poisoned").take();
        if let Some(old) = old {
            runtime.block_on(old.leave());
        }
        let Some(peers) = peers else { return Ok(()) };
        let swarm = runtime.block_on(Swarm::join(peers.clone(), cache.clone()));
        let swarm = swarm.map_err(cannot("share the cache with peers"))?;
        cache.use_peers(Some(swarm.clone()));
        *self.swarm.lock().expect("not poisoned") = Some(swarm);
        Ok(())
    }

    pub(crate) fn peer_address(&self) -> Option<String> {
        self.swarm()?.address()
    }

    pub(crate) fn point_to_peers(&self, layers: Vec<(LayerId, Vec<String>)>) {
        let Some(swarm) = self.swarm() else { return };
        for (layer, addresses) in layers {
            if let Some(blob) = self.blob(layer) {
                swarm.hint(blob, addresses);
            }
        }
    }

    pub(crate) fn cache(&self) -> Option<&Cache> {
        self.cache.get()
    }

    fn cache_for(&self, file: &str) -> Result<&Cache, Error> {
        self.cache().ok_or_else(|| Error::NotConnected(file.to_owned()))
    }

    /// Returns a layer's blob, if the layer has to be read from the repository. Returns `None` if the layer's file is
    /// on this node, or if the lookup fails.
    pub(crate) fn blob(&self, id: LayerId) -> Option<Blob> {
        match FileLocation::of(&self.dir, &id.file_name()) {
            Ok(FileLocation::Committed(blob)) => Some(blob),
            _ => None,
        }
    }

    /// Whether the node has the layer, in its staging folder or in the repository.
    pub(crate) fn has(&self, id: LayerId) -> bool {
        FileLocation::of(&self.dir, &id.file_name()).is_ok()
    }

    /// Fetches what the cache lacks of some ranges of some images, all at once. Each image comes with its stack.
    pub(crate) fn prefetch<'a>(
        &self,
        wanted: impl IntoIterator<Item = (&'a Image, &'a Stack, &'a [Range<u64>])>,
    ) {
        let Some(cache) = self.cache() else { return };
        let mut of_blobs = Vec::new();
        for (image, stack, ranges) in wanted.into_iter().filter(|it| !it.2.is_empty()) {
            let blobs = Vec::from_iter(image.layers.iter().map(|id| self.blob(*id)));
            let parts = ranges.iter().flat_map(|range| stack.locate(range.clone()));
            of_blobs.extend(parts.filter_map(|(position, range)| Some((blobs[position]?, range))));
        }
        cache.prefetch(of_blobs);
    }

    pub(crate) fn layer(&self, id: LayerId, caching: Caching) -> Result<Layer, Error> {
        let name = id.file_name();
        let uncached = caching == Caching::InExport;
        // Hold the lock from the lookup until the reader is registered, so that a concurrent `unstage` finds
        // the reader.
        let mut readers = self.readers.lock().expect("not poisoned");
        match FileLocation::of(&self.dir, &name)? {
            FileLocation::Staged(file) => {
                let path = self.dir.join(&name);
                let staged =
                    Staged::new(FileSource::from_file(file, path.display().to_string(), uncached)?);
                readers.retain(|reader| reader.switch.is_alive());
                readers.push(Reader { file: name, uncached, switch: staged.switch() });
                drop(readers);
                if uncached {
                    evict_soon(path);
                }
                Ok(Layer::open(staged)?)
            }
            FileLocation::Committed(blob) => {
                drop(readers);
                Ok(Layer::open(self.committed(&name, blob, uncached)?)?)
            }
        }
    }

    pub(crate) fn remote(&self, layer: &RemoteLayer) -> Result<ForeignFile, Error> {
        Ok(self.cache_for(&layer.digest)?.foreign(self.registries.open(layer)?)?)
    }

    fn committed(&self, name: &str, blob: Blob, uncached: bool) -> Result<CachedFile, Error> {
        self.cache_for(name)?.file(name, blob, uncached).map_err(cannot("open a committed file"))
    }

    pub(crate) fn copy(&self, name: &str, to: &Path) -> Result<(), Error> {
        // A storage process that died may have left a part of the copy.
        let _ = fs::remove_file(to);
        if fs::hard_link(self.dir.join(name), to).is_ok() {
            return Ok(());
        }
        let copied = match FileLocation::of(&self.dir, name)? {
            FileLocation::Staged(mut file) => {
                File::create_new(to).and_then(|mut to| io::copy(&mut file, &mut to).map(drop))
            }
            FileLocation::Committed(blob) => {
                let cache = self.cache_for(name)?;
                cache.prefetch([(blob, 0..blob.size())]);
                cache
                    .file(name, blob, false)
                    .and_then(|source| copy(&source, File::create_new(to)?))
            }
        };
        copied.map_err(cannot("copy a snapshot's file"))
    }

    pub(crate) fn unstage(&self, name: &str, seed: bool) -> Result<(), Error> {
        let found = (FileLocation::of(&self.dir, name)?, FileLocation::blob_of(&self.dir, name)?);
        let (FileLocation::Staged(file), Some(blob)) = found else { return Ok(()) };
        if seed {
            self.cache_for(name)?.seed(blob, &file).map_err(cannot("fill the cache"))?;
        }
        match fs::remove_file(self.dir.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(cannot("remove a committed file")(error))?
            }
            _ => {}
        }
        let readers: Vec<_> = self
            .readers
            .lock()
            .expect("not poisoned")
            .extract_if(.., |it| it.file == name)
            .collect();
        for Reader { uncached, switch, .. } in readers.into_iter().filter(|it| it.switch.is_alive())
        {
            switch.to(self.committed(name, blob, uncached)?);
        }
        Ok(())
    }
}

async fn keep_giving_way(cache: Cache) {
    loop {
        tokio::time::sleep(GIVE_WAY_EVERY).await;
        let cache = cache.clone();
        let _ = tokio::task::spawn_blocking(move || cache.give_way()).await;
    }
}

fn copy(source: &impl Source, mut to: File) -> io::Result<()> {
    let mut buffer = Vec::new();
    for offset in (0..source.size()).step_by(COPY_STEP) {
        buffer.resize(
            usize::try_from(source.size() - offset).map_or(COPY_STEP, |rest| rest.min(COPY_STEP)),
            0,
        );
        source.read_exact_at(&mut buffer, offset)?;
        to.write_all(&buffer)?;
    }
    Ok(())
}

/// Drops a staged layer from the page cache over the next half minute.
///
/// Writing the layer left all of it in the page cache, and the export is about to cache the same data again.
/// The first copy is kept briefly because it speeds up the start of the first guests.
fn evict_soon(path: PathBuf) {
    // `DontNeed` drops clean pages but only starts write-back of dirty ones, so it is repeated. Syncing the
    // file instead would consume a write-back error that the code that makes the layer durable has to see.
    let evict = move || {
        [2, 4, 8, 16].into_iter().try_for_each(|seconds| {
            thread::sleep(Duration::from_secs(seconds));
            io::Result::Ok(fadvise(File::open(&path)?, 0, None, Advice::DontNeed)?)
        })
    };
    // If any of this fails, the kernel evicts the pages once it needs the room.
    let _ = thread::Builder::new().name("evict".into()).spawn(evict);
}
