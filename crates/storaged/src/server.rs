//! The storage process's side of the socket. Each request has a thread to itself, since each may block.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, Scope};
use std::time::Duration;

use blockdev::{ErrandRunner, Exporter};
use blockdev_fuse::Mount;
use serde_json::{Value, json};
use snapshot_repo::Cache;

use crate::error::{Error, cannot, with_causes};
use crate::exports::Exports;
use crate::holder::{Held, Holder, KeptHolder};
use crate::protocol::{self, Failure, LOCK, MOUNT, Request, socket_in};
use crate::saved::SavedState;

const MAX_REQUEST: u64 = 16 << 20;
/// Starting a thread costs more than most requests do, so this many are kept.
const MAX_WAITING_THREADS: usize = 8;

/// A storage process, ready to [serve](Server::serve).
pub struct Server {
    exports: Exports,
    listener: UnixListener,
    dir: File,
    stopping: AtomicBool,
    waiting_threads: AtomicUsize,
    holder: KeptHolder,
    /// This field is dropped last, because clients take the release of the lock to mean that all exports are
    /// gone.
    _lock: File,
}

impl Server {
    /// Creates a socket and a FUSE mount in `dir`, which only its owner should be able to enter. `layers` is
    /// the staging folder, which holds the layers that requests name.
    pub fn bind(dir: &Path, layers: &Path) -> Result<Self, Error> {
        let lock = take_lock(dir)?;
        let mount = Mount::new(&dir.join(MOUNT)).map_err(cannot("mount FUSE"))?;
        Self::listen(dir, lock, Exports::new(mount, layers, SavedState::default()))
    }

    /// Like [`bind`](Self::bind), for a process whose guests are to survive it. Call
    /// [`take_over`](Self::take_over) next.
    ///
    /// `holder` is the command for a process that calls [`serve_as_holder`](crate::serve_as_holder).
    pub fn bind_with_holder(dir: &Path, layers: &Path, holder: Command) -> Result<Self, Error> {
        let lock = take_lock(dir)?;
        let (mount, saved, holder) = attach(dir, holder).map_err(cannot("mount FUSE"))?;
        Ok(Self { holder, ..Self::listen(dir, lock, Exports::new(mount, layers, saved))? })
    }

    fn listen(dir: &Path, lock: File, exports: Exports) -> Result<Self, Error> {
        let dir = File::open(dir).map_err(cannot("open the storage folder"))?;
        // An existing socket was left by a dead process, since this process holds the lock.
        let _ = fs::remove_file(socket_in(&dir));
        let listener =
            UnixListener::bind(socket_in(&dir)).map_err(cannot("bind the storage socket"))?;
        Ok(Self {
            exports,
            listener,
            dir,
            stopping: AtomicBool::new(false),
            waiting_threads: AtomicUsize::new(0),
            holder: KeptHolder::default(),
            _lock: lock,
        })
    }

    /// Serves again what the last storage process in this folder exported. `block_devices` is called if that
    /// includes block devices, and if it fails, only those disks are lost. Returns the paths of the disks.
    ///
    /// After an error, exit without dropping the server, which would delete the disks' unsealed layers.
    pub fn take_over(
        &self,
        block_devices: impl FnOnce() -> io::Result<Box<dyn Exporter>>,
    ) -> Result<Vec<PathBuf>, Error> {
        self.exports.take_over(block_devices)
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
        thread::scope(|scope| self.take_requests(scope));
        fs::remove_file(socket_in(&self.dir)).map_err(cannot("remove the storage socket"))?;
        let removed = self.exports.remove_all();
        self.holder.dismiss().map_err(cannot("end the holder of the exports")).and(removed)
    }

    /// Answers one request after another. Before each, it makes sure that another thread waits for the next.
    fn take_requests<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        while !self.stopping.load(Ordering::SeqCst) {
            let join = |waiting| (waiting < MAX_WAITING_THREADS).then_some(waiting + 1);
            if self.waiting_threads.fetch_update(Ordering::SeqCst, Ordering::SeqCst, join).is_err()
            {
                return;
            }
            let accepted = self.listener.accept();
            let was_last = self.waiting_threads.fetch_sub(1, Ordering::SeqCst) == 1;
            let answered = accepted.and_then(|(stream, _)| {
                if was_last {
                    thread::Builder::new().spawn_scoped(scope, || self.take_requests(scope))?;
                }
                self.answer(stream);
                Ok(())
            });
            // Guests depend on this process, so it keeps running when it is short of descriptors or threads.
            if let Err(error) = answered
                && !self.stopping.load(Ordering::SeqCst)
            {
                tracing::error!(%error, "cannot take a request");
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn answer(&self, stream: UnixStream) {
        let mut bytes_after = Vec::new();
        let reply = read_request(&stream)
            .map_err(cannot("read the request"))
            .and_then(|request| self.handle(request, &mut bytes_after))
            .inspect_err(|error| tracing::warn!(error = with_causes(error), "a request failed"))
            .map_err(Failure::from);
        let line = format!("{}\n", json!(reply));
        let sent =
            [line.as_bytes(), &bytes_after].iter().try_for_each(|it| (&stream).write_all(it));
        if let Err(error) = sent {
            tracing::warn!(%error, "a client left before its answer");
        }
    }

    fn handle(&self, request: Request, bytes_after: &mut Vec<u8>) -> Result<Value, Error> {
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
            Request::ExportMemory { name, image } => json!(exports.memories.export(&name, &image)?),
            Request::LayOutMemory { name, image } => {
                let mut layout = exports.memories.lay_out(&name, &image)?;
                *bytes_after = std::mem::take(&mut layout.copied_bytes);
                json!(layout)
            }
            Request::Abandon { name } => json!(exports.abandon(&name)),
            Request::Remove { name } => json!(exports.remove(&name)?),
            Request::Connect { remote } => json!(exports.connect(&remote)?),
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
            Request::Troubled => json!(exports.troubled()),
            // The next process takes over as it would after a crash, so nothing may be cleaned up.
            Request::MakeWay if exports.status().exports_id.is_some() => std::process::exit(0),
            Request::MakeWay => {
                Err(cannot("make way")(io::Error::other("the exports have no holder")))?
            }
            Request::Shutdown => {
                self.stopping.store(true, Ordering::SeqCst);
                rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read)
                    .map_err(|errno| cannot("wake the waiting threads")(errno.into()))?;
                Value::Null
            }
        })
    }
}

/// Returns the runner of errands for the exporters of a server that was [bound with a holder](Server::bind_with_holder).
pub fn holder_errands(dir: &Path) -> io::Result<Arc<dyn ErrandRunner>> {
    Ok(Arc::new(Holder::of(dir)?))
}

fn take_lock(dir: &Path) -> Result<File, Error> {
    let lock = File::create(dir.join(LOCK)).map_err(cannot("create the storage lock"))?;
    // A client that looks whether a process runs holds the lock for an instant.
    for _ in 0..50 {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(2)),
            Err(TryLockError::Error(error)) => return Err(cannot("take the storage lock")(error)),
        }
    }
    Err(Error::AlreadyRunning(dir.to_owned()))
}

/// Takes the mount and the saved state from the folder's holder, or makes new ones, and starts a new holder.
fn attach(dir: &Path, holder_command: Command) -> io::Result<(Mount, SavedState, KeptHolder)> {
    let mount_point = dir.join(MOUNT);
    let holder = Holder::of(dir)?;
    let (held, _last_holder) = match holder.take()? {
        Some((held, last_holder)) => (held, Some(last_holder)),
        None => (
            Held {
                fuse: blockdev_fuse::connect(&mount_point)?,
                state: SavedState::new_filesystem()?,
            },
            None,
        ),
    };
    let saved = SavedState::on(held.state.try_clone()?)?;
    let requests = saved.requests();
    let buffers = requests.path().expect("the state is on a filesystem");
    let mount = Mount::attach(&mount_point, held.fuse.try_clone()?, buffers, holder_errands(dir)?)?;
    Ok((mount, saved, holder.keep_one_running(holder_command, held)?))
}

fn read_request(stream: &UnixStream) -> io::Result<Request> {
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_REQUEST)).read_until(b'\n', &mut line)?;
    protocol::parse(&line)
}
