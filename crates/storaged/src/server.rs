//! The storage process's side of the socket. Each request has a thread, since each may block.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use blockdev::Exporter;
use blockdev_fuse::Mount;
use serde_json::{Value, json};
use snapshot_repo::Cache;

use crate::error::{Error, cannot, with_causes};
use crate::exports::Exports;
use crate::protocol::{self, Failure, LOCK, MOUNT, Request, socket_in};

const MAX_REQUEST: u64 = 16 << 20;

/// A storage process, ready to [serve](Server::serve).
pub struct Server {
    exports: Exports,
    listener: UnixListener,
    dir: File,
    stopping: AtomicBool,
    /// This field is dropped last, because clients take the release of the lock to mean that all exports are
    /// gone.
    _lock: File,
}

impl Server {
    /// Creates a socket and a FUSE mount in `dir`, which only its owner should be able to enter. `layers` is
    /// the staging folder, which holds the layers that requests name.
    pub fn bind(dir: &Path, layers: &Path) -> Result<Self, Error> {
        let lock = File::create(dir.join(LOCK)).map_err(cannot("create the storage lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::AlreadyRunning(dir.to_owned()),
            TryLockError::Error(error) => cannot("take the storage lock")(error),
        })?;
        let mount = Mount::new(&dir.join(MOUNT)).map_err(cannot("mount FUSE"))?;
        let dir = File::open(dir).map_err(cannot("open the storage folder"))?;
        // An existing socket was left by a dead process, since this process holds the lock.
        let _ = fs::remove_file(socket_in(&dir));
        let listener =
            UnixListener::bind(socket_in(&dir)).map_err(cannot("bind the storage socket"))?;
        let exports = Exports::new(mount, layers);
        Ok(Self { exports, listener, dir, stopping: AtomicBool::new(false), _lock: lock })
    }

    /// Exports disks with `exporter` instead of FUSE. With `fall_back`, FUSE is used for any disk that
    /// `exporter` fails to export, as when it has run out of devices.
    #[must_use]
    pub fn with_disk_exporter(mut self, exporter: Box<dyn Exporter>, fall_back: bool) -> Self {
        self.exports.prefer(exporter, fall_back);
        self
    }

    /// Answers requests until a client says to shut down, then removes every export.
    pub fn serve(self) -> Result<(), Error> {
        thread::scope(|scope| {
            for stream in
                self.listener.incoming().take_while(|_| !self.stopping.load(Ordering::SeqCst))
            {
                let started = stream.and_then(|stream| {
                    thread::Builder::new().spawn_scoped(scope, || self.answer(stream))
                });
                // Guests depend on this process, so it keeps running when it is short of descriptors or
                // threads.
                if let Err(error) = started {
                    tracing::error!(%error, "cannot take a request");
                    thread::sleep(Duration::from_millis(100));
                }
            }
        });
        fs::remove_file(socket_in(&self.dir)).map_err(cannot("remove the storage socket"))?;
        self.exports.remove_all()
    }

    fn answer(&self, stream: UnixStream) {
        let reply = read_request(&stream)
            .map_err(cannot("read the request"))
            .and_then(|request| self.handle(request))
            .inspect_err(|error| tracing::warn!(error = with_causes(error), "a request failed"))
            .map_err(Failure::from);
        let sent = io::Write::write_all(&mut &stream, format!("{}\n", json!(reply)).as_bytes());
        if let Err(error) = sent {
            tracing::warn!(%error, "a client left before its answer");
        }
    }

    fn handle(&self, request: Request) -> Result<Value, Error> {
        let exports = &self.exports;
        Ok(match request {
            Request::Status => json!(exports.status()),
            Request::ExportDisk { name, image, scratch } => {
                json!(exports.add_disk(name, &image, &scratch)?)
            }
            Request::FlushDisk { name } => json!(exports.disk(&name)?.flush()?),
            Request::FreezeDisk { name } => json!(exports.disk(&name)?.freeze()?),
            Request::SealDisk { name } => json!(exports.disk(&name)?.seal()?),
            Request::RebaseDisk { name, image } => json!(exports.rebase_disk(&name, &image)?),
            Request::ExportMemory { name, image } => json!(exports.add_memory(name, &image)?),
            Request::Abandon { name } => json!(exports.abandon(&name)),
            Request::Remove { name } => json!(exports.remove(&name)?),
            Request::Connect { remote } => json!(exports.files.connect(&remote)?),
            Request::Copy { file, to } => json!(exports.files.copy(&file, &to)?),
            Request::Unstage { file, seed } => json!(exports.files.unstage(&file, seed)?),
            Request::Stalls { name } => json!(exports.stalls(&name)),
            Request::Merge { layers, into } => json!(exports.merge(&layers, &into)?),
            Request::Measure { image } => json!(exports.measure(&image)?),
            Request::Prefetch { memory, disk, working_set } => {
                json!(exports.prefetch(&memory, &disk, &working_set)?)
            }
            Request::WorkingSet { memory, disk } => json!(exports.working_set(&memory, &disk)),
            Request::Fault { name } => json!(exports.fault(&name)),
            Request::PointToPeers { layers } => json!(exports.files.point_to_peers(layers)),
            Request::ShrinkCache => json!(exports.files.cache().map(Cache::give_way)),
            Request::ForgetBlobs { digests } => {
                json!(exports.files.cache().map(|cache| cache.forget(&digests)))
            }
            Request::Shutdown => {
                self.stopping.store(true, Ordering::SeqCst);
                UnixStream::connect(socket_in(&self.dir)).map_err(cannot("wake the listener"))?;
                Value::Null
            }
        })
    }
}

fn read_request(stream: &UnixStream) -> io::Result<Request> {
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_REQUEST)).read_until(b'\n', &mut line)?;
    protocol::parse(&line)
}
