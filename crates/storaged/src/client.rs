//! The client of the storage process's socket, which the AgentENV server uses.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use overlaybd_lite::LayerId;
use serde::de::DeserializeOwned;
use snapshot_repo::WorkingSet;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use vmm::Layout;

use crate::error::{Error, cannot};
use crate::holder::Holder;
use crate::protocol::{
    Envelope, Failure, Fault, Image, LOCK, MOUNT, Remote, Request, Status, VERSION, socket_in,
};

/// The timeout for a request that never waits for the repository. Requests that may wait are bounded by the
/// repository's retry timeout instead.
const LIMIT: Duration = Duration::from_secs(300);
/// How long a request waits for a new storage process to take over from one that has died.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A handle on the storage process that serves a folder. It holds no connection, so it keeps working after
/// that process is replaced.
#[derive(Clone, Debug)]
pub struct Client {
    dir: PathBuf,
}

impl Client {
    /// Talks to the process that was [bound](crate::Server::bind) to `dir`.
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned() }
    }

    /// Lists what is exported.
    pub async fn status(&self) -> Result<Status, Error> {
        self.call(Request::Status).await
    }

    /// Exports a writable disk on top of `image`, and returns its path. The disk's new layers are written to
    /// `scratch`, a folder that nothing else may use. Fails if another disk is already exported as `name`.
    pub async fn export_disk(
        &self,
        name: &str,
        image: Image,
        scratch: &Path,
    ) -> Result<PathBuf, Error> {
        self.call(Request::ExportDisk { name: name.into(), image, scratch: scratch.into() }).await
    }

    /// Flushes the host's cached writes for a disk to its writable layer. The guest may keep running.
    pub async fn flush_disk(&self, name: &str) -> Result<(), Error> {
        self.call(Request::FlushDisk { name: name.into() }).await
    }

    /// Flushes a disk, sets its writable layer aside as a frozen layer, and starts a new writable one. Of the steps
    /// that capture a disk, this is the only one for which the guest has to be stopped.
    pub async fn freeze_disk(&self, name: &str) -> Result<(), Error> {
        self.call(Request::FreezeDisk { name: name.into() }).await
    }

    /// Turns the frozen layers into finished, read-only layer files, and returns the image of the disk as it was at
    /// its last freeze. That image's `remote` is always empty, even if some of its layers are in a registry.
    ///
    /// The caller should move the new layers out of the scratch folder, bottom first. If too many pile up
    /// there, a later call merges them.
    pub async fn seal_disk(&self, name: &str) -> Result<Image, Error> {
        self.call(Request::SealDisk { name: name.into() }).await
    }

    /// Replaces a disk's sealed layers with `image`, which must have the same content.
    pub async fn rebase_disk(&self, name: &str, image: Image) -> Result<(), Error> {
        self.call(Request::RebaseDisk { name: name.into(), image }).await
    }

    /// Exports `image` as a read-only memory file, and returns its path. The file stays until `name` is removed.
    /// Equal images get the same file.
    pub async fn export_memory(&self, name: &str, image: Image) -> Result<PathBuf, Error> {
        self.call(Request::ExportMemory { name: name.into(), image }).await
    }

    /// Returns the layout with which a guest of `image` shares the most memory. Its files stay until `name` is
    /// removed, and their faults and stalls are those of `name`.
    pub async fn lay_out_memory(&self, name: &str, image: Image) -> Result<Layout, Error> {
        let request = Request::LayOutMemory { name: name.into(), image };
        let (layout, copied_bytes): (Layout, _) = self.call_with_bytes(request).await?;
        let expected: u64 = layout.copies.iter().map(|range| range.end - range.start).sum();
        if copied_bytes.len() as u64 != expected {
            let source = io::ErrorKind::UnexpectedEof.into();
            return Err(Error::Unreachable { dir: self.dir.clone(), source });
        }
        Ok(Layout { copied_bytes, ..layout })
    }

    /// Fails a disk's writes that are waiting for free space on the host, and any later write that finds no space.
    /// The disk's VMM cannot exit while such a write is blocked.
    pub async fn abandon(&self, name: &str) -> Result<(), Error> {
        self.call(Request::Abandon { name: name.into() }).await
    }

    /// Removes a disk or a memory file, if there is one of that name.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.call(Request::Remove { name: name.into() }).await
    }

    /// Configures where committed files are read from. This also applies to existing exports.
    pub async fn connect(&self, remote: Remote) -> Result<(), Error> {
        self.call(Request::Connect { remote: Box::new(remote) }).await
    }

    /// Creates `to` with the content of `file`, which may be on this node or in the repository. Any file at `to` is
    /// replaced. It may become a hard link to the node's own copy, so it must not be written to.
    pub async fn copy(&self, file: &str, to: &Path) -> Result<(), Error> {
        self.call(Request::Copy { file: file.into(), to: to.into() }).await
    }

    /// Removes the local copy of a file that has been committed, and does nothing for any other local file. Its
    /// current readers switch to the cache. With `seed`, the file is first copied there, unless it is too large.
    pub async fn unstage(&self, file: &str, seed: bool) -> Result<(), Error> {
        self.call(Request::Unstage { file: file.into(), seed }).await
    }

    /// Returns what has kept the guests of the export `name` waiting. An unknown name reports no stalls.
    pub async fn stalls(&self, name: &str) -> Result<crate::Stalls, Error> {
        self.call(Request::Stalls { name: name.into() }).await
    }

    /// Merges `layers`, given bottom first, into as few equivalent layers as possible, in the folder `into`.
    /// Returns the new layers' ids.
    pub async fn merge(&self, layers: Vec<LayerId>, into: &Path) -> Result<Vec<LayerId>, Error> {
        self.call(Request::Merge { layers, into: into.into() }).await
    }

    /// Returns the largest image size that any of the image's layers records, or 0 without layers. `image.size` is
    /// ignored.
    pub async fn measure(&self, image: Image) -> Result<u64, Error> {
        self.call(Request::Measure { image }).await
    }

    /// Fetches into the cache the metadata needed to open the two images, and then the ranges in `working_set`. A
    /// failure to fetch those ranges is ignored. Before the first `connect`, this does nothing.
    pub async fn prefetch(
        &self,
        memory: Image,
        disk: Image,
        working_set: WorkingSet,
    ) -> Result<(), Error> {
        self.call(Request::Prefetch { memory, disk, working_set }).await
    }

    /// Tells the process, for each of some committed layers, the [addresses](Status::peer_address) of the
    /// peers that may have it cached.
    pub async fn point_to_peers(&self, layers: Vec<(LayerId, Vec<String>)>) -> Result<(), Error> {
        self.call(Request::PointToPeers { layers }).await
    }

    /// Returns the ranges that were read first from the memory file and the disk with these names, up to about 96 MiB
    /// of each. An unknown name gives no ranges.
    pub async fn working_set(&self, memory: &str, disk: &str) -> Result<WorkingSet, Error> {
        self.call(Request::WorkingSet { memory: memory.into(), disk: disk.into() }).await
    }

    /// Returns the last I/O error of a disk or a memory file, if there was one. The VM itself only got an
    /// errno.
    pub async fn fault(&self, name: &str) -> Result<Option<Fault>, Error> {
        let failure: Option<Failure> = self.call(Request::Fault { name: name.into() }).await?;
        Ok(failure.map(Fault::from))
    }

    /// Makes the cache evict now, until the disk has the space that the cache is to [leave
    /// free](Remote::leave_free), or the cache is down to its minimum size.
    pub async fn shrink_cache(&self) -> Result<(), Error> {
        self.call(Request::ShrinkCache).await
    }

    /// Drops from the cache the blobs with these digests, which garbage collection has deleted.
    pub async fn forget_blobs(&self, digests: Vec<String>) -> Result<(), Error> {
        self.call(Request::ForgetBlobs { digests }).await
    }

    /// Whether a process serves this folder.
    pub fn is_running(&self) -> bool {
        File::open(self.dir.join(LOCK))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Waits until no process serves this folder.
    pub async fn ended(&self) -> Result<(), Error> {
        let lock = self.dir.join(LOCK);
        let (sender, receiver) = tokio::sync::oneshot::channel();
        // Use a plain thread, because the runtime would wait for one of its own blocking threads when it
        // shuts down.
        std::thread::spawn(|| sender.send(File::open(lock).and_then(|lock| lock.lock_shared())));
        receiver
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(cannot("wait for the storage process"))
    }

    /// Whether a holder keeps the exports alive, so that a new storage process can take them over.
    pub fn has_holder(&self) -> bool {
        Holder::of(&self.dir).is_ok_and(|holder| holder.is_running())
    }

    /// Lists the exports that have a [fault](Self::fault), or may have [stalls](Self::stalls).
    pub async fn troubled(&self) -> Result<Vec<String>, Error> {
        self.call(Request::Troubled).await
    }

    /// Like [`status`](Self::status), but fails at once if no process answers.
    pub async fn status_now(&self) -> Result<Status, Error> {
        self.call_once(&Request::Status).await
    }

    /// Ends the process, and leaves its exports for the next one to take over.
    pub async fn make_way(&self) -> Result<(), Error> {
        match self.call_once::<()>(&Request::MakeWay).await {
            Ok(()) | Err(Error::Unreachable { .. }) => self.ended().await,
            refused => refused,
        }
    }

    /// Ends the process and all its exports, or cleans up after a process that died.
    pub async fn shut_down(&self) -> Result<(), Error> {
        if self.is_running() {
            self.call_once::<()>(&Request::Shutdown).await?;
            self.ended().await?;
        }
        if let Ok(holder) = Holder::of(&self.dir) {
            holder.dismiss().map_err(cannot("end the holder of the exports"))?;
        }
        blockdev_fuse::detach(&self.dir.join(MOUNT)).map_err(cannot("unmount the exports"))
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        Ok(self.call_with_bytes(request).await?.0)
    }

    /// Every request that comes this way is safe to repeat.
    async fn call_with_bytes<T: DeserializeOwned>(
        &self,
        request: Request,
    ) -> Result<(T, Vec<u8>), Error> {
        let mut deadline = None;
        loop {
            match self.exchange(&request).await {
                Err(Error::Unreachable { source, .. })
                    if source.kind() != io::ErrorKind::TimedOut
                        && Instant::now()
                            < *deadline.get_or_insert(Instant::now() + TAKEOVER_TIMEOUT)
                        && self.has_holder() => {}
                outcome => return outcome,
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    async fn call_once<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        Ok(self.exchange(request).await?.0)
    }

    /// Returns the answer, and the bytes that follow it.
    async fn exchange<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<(T, Vec<u8>), Error> {
        let limit = if request.may_fetch() { Duration::MAX } else { LIMIT };
        let exchange = async {
            let mut line = serde_json::to_vec(&Envelope { version: VERSION, request })?;
            line.push(b'\n');
            let dir = File::open(&self.dir)?;
            let mut stream = UnixStream::connect(socket_in(&dir)).await?;
            stream.write_all(&line).await?;
            let mut stream = BufReader::new(stream);
            let mut reply = Vec::new();
            stream.read_until(b'\n', &mut reply).await?;
            let mut bytes_after = Vec::new();
            stream.read_to_end(&mut bytes_after).await?;
            let reply = serde_json::from_slice::<Result<T, Failure>>(&reply)?;
            io::Result::Ok(reply.map(|answer| (answer, bytes_after)))
        };
        match tokio::time::timeout(limit, exchange).await.map_err(io::Error::from).flatten() {
            Ok(reply) => reply.map_err(Error::from),
            Err(source) => Err(Error::Unreachable { dir: self.dir.clone(), source }),
        }
    }
}
