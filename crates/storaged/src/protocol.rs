//! What travels on the socket: on each connection, one line of JSON each way.
//!
//! A storage process outlives upgrades of the server, so within a version fields and requests are
//! only ever added, and unknown fields are ignored.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use blockdev::Kind;
use overlaybd_lite::LayerId;
use serde::{Deserialize, Serialize};
use snapshot_repo::{Location, RemoteLayer, WorkingSet};

pub(crate) const VERSION: u32 = 1;
pub(crate) const SOCKET: &str = "storaged.sock";
pub(crate) const LOCK: &str = "storaged.lock";
pub(crate) const MOUNT: &str = "exports";

/// The socket's address in the open folder `dir`, short enough however long that folder's path is.
pub(crate) fn socket_in(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into()
}

/// A disk or a memory, as a stack of layers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// The size in bytes.
    pub size: u64,
    /// The layers, bottom first.
    pub layers: Vec<LayerId>,
    /// Those of them that are in a registry.
    #[serde(default)]
    pub remote: Vec<RemoteLayer>,
}

impl Image {
    /// One whose layers are all staged or committed.
    pub fn new(size: u64, layers: Vec<LayerId>) -> Self {
        Self { size, layers, remote: Vec::new() }
    }
}

/// Where committed files are read from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remote {
    /// The repository.
    pub repository: Location,
    /// How long a read waits for it before it fails.
    pub patience: Duration,
    /// The cache's folder. A process keeps the first that it is given.
    pub cache: PathBuf,
    /// The cache's limit, in bytes.
    pub cache_limit: u64,
    /// The bytes that the cache leaves free, if it is on the disk of the staging folder.
    #[serde(default)]
    pub leave_free: u64,
    /// How the registries of remote layers are reached.
    #[serde(default)]
    pub registries: image_oci::Settings,
    /// How the cache is shared with other nodes, if it is.
    #[serde(default)]
    pub peers: Option<PeerSettings>,
}

/// How a cache is shared with other nodes. This needs the cargo feature `peers`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerSettings {
    /// The UDP address at which they reach it.
    pub listen: SocketAddr,
    /// What they all know.
    pub secret: String,
}

impl PeerSettings {
    /// Describes that.
    pub fn new(listen: SocketAddr, secret: String) -> Self {
        Self { listen, secret }
    }
}

impl std::fmt::Debug for PeerSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PeerSettings").field("listen", &self.listen).finish_non_exhaustive()
    }
}

impl Remote {
    /// Describes one.
    pub fn new(repository: Location, patience: Duration, cache: PathBuf, cache_limit: u64) -> Self {
        Self {
            repository,
            patience,
            cache,
            cache_limit,
            leave_free: 0,
            registries: image_oci::Settings::default(),
            peers: None,
        }
    }
}

/// What a storage process is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// How it prefers to export disks.
    pub disk_export: Kind,
    /// The names of the disks.
    pub disks: Vec<String>,
    /// The names of the memory files.
    pub memories: Vec<String>,
    /// How much of the disk the cache takes, in bytes.
    #[serde(default)]
    pub cache_size: u64,
    /// Where other nodes can read the cache, if they can.
    #[serde(default)]
    pub peer_address: Option<String>,
}

/// What has kept an export's guests waiting.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stalls {
    /// A read has been waiting for seconds, as for a repository that does not answer.
    pub read: bool,
    /// A write is waiting for room on the host's disk.
    pub write: bool,
    /// One is, or once was.
    pub has_lacked_room: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    pub(crate) version: u32,
    pub(crate) request: T,
}

/// Each is answered with a `Result<T, String>`. See the client for `T` and for what each does.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum Request {
    Status,
    ExportDisk { name: String, image: Image, scratch: PathBuf },
    FlushDisk { name: String },
    FreezeDisk { name: String },
    SealDisk { name: String },
    RebaseDisk { name: String, image: Image },
    ExportMemory { name: String, image: Image },
    Abandon { name: String },
    Remove { name: String },
    Connect { remote: Box<Remote> },
    Copy { file: String, to: PathBuf },
    Unstage { file: String, seed: bool },
    Stalls { name: String },
    Merge { layers: Vec<LayerId>, into: PathBuf },
    Measure { image: Image },
    Prefetch { memory: Image, disk: Image, working_set: WorkingSet },
    WorkingSet { memory: String, disk: String },
    Fault { name: String },
    PointToPeers { layers: Vec<(LayerId, Vec<String>)> },
    ShrinkCache,
    ForgetBlobs { digests: Vec<String> },
    Shutdown,
}

/// The version is looked at first, so that a request of another is not called malformed.
pub(crate) fn parse(line: &[u8]) -> io::Result<Request> {
    let Envelope { version, request } = serde_json::from_slice(line)?;
    if version != VERSION {
        return Err(io::Error::other(format!(
            "it is of protocol version {version}, and this storage process speaks {VERSION}"
        )));
    }
    Ok(serde_json::from_value(request)?)
}

impl Request {
    pub(crate) fn may_fetch(&self) -> bool {
        use Request::{
            Copy, ExportDisk, ExportMemory, Measure, Merge, Prefetch, RebaseDisk, Unstage,
        };
        matches!(
            self,
            ExportDisk { .. }
                | ExportMemory { .. }
                | RebaseDisk { .. }
                | Copy { .. }
                | Measure { .. }
                | Merge { .. }
                | Prefetch { .. }
                | Unstage { .. }
        )
    }
}
