//! The server's side of the socket.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use overlaybd_lite::LayerId;
use serde::de::DeserializeOwned;
use snapshot_repo::WorkingSet;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::{Error, cannot};
use crate::protocol::{Envelope, Image, LOCK, MOUNT, Remote, Request, Status, VERSION, socket_in};

/// For a request that does not wait for the repository. Those that do have its patience as their limit.
const LIMIT: Duration = Duration::from_secs(300);

/// A handle on the storage process that serves a folder. It holds no connection, so it is as good
/// after that process is replaced.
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

    /// Exports a writable disk on top of `image`, and gives its path. The layers that it makes are
    /// files in `scratch`, a folder for this disk alone.
    pub async fn export_disk(
        &self,
        name: &str,
        image: Image,
        scratch: &Path,
    ) -> Result<PathBuf, Error> {
        self.call(Request::ExportDisk { name: name.into(), image, scratch: scratch.into() }).await
    }

    /// Writes what the host has cached for a disk to its writable layer, while its guest runs on.
    pub async fn flush_disk(&self, name: &str) -> Result<(), Error> {
        self.call(Request::FlushDisk { name: name.into() }).await
    }

    /// Flushes a disk and swaps its writable layer for a new one. This is the only part of sealing
    /// for which the guest has to be stopped.
    pub async fn freeze_disk(&self, name: &str) -> Result<(), Error> {
        self.call(Request::FreezeDisk { name: name.into() }).await
    }

    /// Finishes the frozen layers, and gives the disk as it was when it was last frozen.
    ///
    /// The caller takes new layers out of the scratch folder, bottom first. If they pile up there,
    /// a later call merges them.
    pub async fn seal_disk(&self, name: &str) -> Result<Image, Error> {
        self.call(Request::SealDisk { name: name.into() }).await
    }

    /// Replaces a disk's sealed layers with `image`, which must have the same content.
    pub async fn rebase_disk(&self, name: &str, image: Image) -> Result<(), Error> {
        self.call(Request::RebaseDisk { name: name.into(), image }).await
    }

    /// Exports `image` as a memory file, unless one has that name already, and gives its path.
    pub async fn export_memory(&self, name: &str, image: Image) -> Result<PathBuf, Error> {
        self.call(Request::ExportMemory { name: name.into(), image }).await
    }

    /// Fails the writes to a disk that wait for room on the host. Its VMM cannot die before that.
    pub async fn abandon(&self, name: &str) -> Result<(), Error> {
        self.call(Request::Abandon { name: name.into() }).await
    }

    /// Removes a disk or a memory file, if there is one of that name.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.call(Request::Remove { name: name.into() }).await
    }

    /// Says where committed files are read from, also for the exports that exist.
    pub async fn connect(&self, remote: Remote) -> Result<(), Error> {
        self.call(Request::Connect { remote: Box::new(remote) }).await
    }

    /// Gives the new path `to` the content of a file, staged or committed.
    pub async fn copy(&self, file: &str, to: &Path) -> Result<(), Error> {
        self.call(Request::Copy { file: file.into(), to: to.into() }).await
    }

    /// Frees the space of a staged file that has been committed. Those who read it go on through the
    /// cache, into which it is first copied with `seed`.
    pub async fn unstage(&self, file: &str, seed: bool) -> Result<(), Error> {
        self.call(Request::Unstage { file: file.into(), seed }).await
    }

    /// What has kept the guests of the export `name` waiting.
    pub async fn stalls(&self, name: &str) -> Result<crate::Stalls, Error> {
        self.call(Request::Stalls { name: name.into() }).await
    }

    /// Writes in the folder `into` the fewest layers that do what `layers` do, and gives their ids.
    pub async fn merge(&self, layers: Vec<LayerId>, into: &Path) -> Result<Vec<LayerId>, Error> {
        self.call(Request::Merge { layers, into: into.into() }).await
    }

    /// The size that an image's layers say it has, whatever it says itself.
    pub async fn measure(&self, image: Image) -> Result<u64, Error> {
        self.call(Request::Measure { image }).await
    }

    /// Brings into the cache what opening two images reads, and then their `working_set`.
    pub async fn prefetch(
        &self,
        memory: Image,
        disk: Image,
        working_set: WorkingSet,
    ) -> Result<(), Error> {
        self.call(Request::Prefetch { memory, disk, working_set }).await
    }

    /// Says at which [addresses](Status::peer_address) each of some committed layers may be cached.
    pub async fn point_to_peers(&self, layers: Vec<(LayerId, Vec<String>)>) -> Result<(), Error> {
        self.call(Request::PointToPeers { layers }).await
    }

    /// What was read first of a memory file and of a disk.
    pub async fn working_set(&self, memory: &str, disk: &str) -> Result<WorkingSet, Error> {
        self.call(Request::WorkingSet { memory: memory.into(), disk: disk.into() }).await
    }

    /// Why I/O on a disk or a memory file last failed, if it ever has. Its VM only got a number.
    pub async fn fault(&self, name: &str) -> Result<Option<String>, Error> {
        self.call(Request::Fault { name: name.into() }).await
    }

    /// Has the cache give back now the space that it is to [leave free](Remote::leave_free).
    pub async fn shrink_cache(&self) -> Result<(), Error> {
        self.call(Request::ShrinkCache).await
    }

    /// Has the cache drop the files with these digests, which a collection has deleted.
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
        let (lock, (sender, receiver)) = (self.dir.join(LOCK), tokio::sync::oneshot::channel());
        // Not one of the runtime's threads, which it would wait for when it shuts down.
        std::thread::spawn(|| sender.send(File::open(lock).and_then(|lock| lock.lock_shared())));
        receiver
            .await
            .map_err(io::Error::other)
            .flatten()
            .map_err(cannot("wait for the storage process"))
    }

    /// Ends the process and all its exports, or clears up after one that died.
    pub async fn shut_down(&self) -> Result<(), Error> {
        if self.is_running() {
            self.call::<()>(Request::Shutdown).await?;
            self.ended().await?;
        }
        blockdev_fuse::detach(&self.dir.join(MOUNT)).map_err(cannot("unmount the exports"))
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let limit = if request.may_fetch() { Duration::MAX } else { LIMIT };
        let exchange = async {
            let mut line = serde_json::to_vec(&Envelope { version: VERSION, request })?;
            line.push(b'\n');
            let dir = File::open(&self.dir)?;
            let mut stream = UnixStream::connect(socket_in(&dir)).await?;
            stream.write_all(&line).await?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).await?;
            io::Result::Ok(serde_json::from_slice::<Result<T, String>>(&reply)?)
        };
        match tokio::time::timeout(limit, exchange).await.map_err(io::Error::from).flatten() {
            Ok(reply) => reply.map_err(Error::Refused),
            Err(source) => Err(Error::Unreachable { dir: self.dir.clone(), source }),
        }
    }
}
