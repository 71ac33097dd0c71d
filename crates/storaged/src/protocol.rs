//! What travels on the socket: on each connection, one line of JSON each way. The answer to
//! `LayOutMemory` is followed by the bytes that its layout copies.
//!
//! A storage process outlives upgrades of the server. So within a version, a server understands the answers
//! of every earlier storage process, and unknown fields are ignored.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use blockdev::Kind;
use overlaybd_lite::LayerId;
use serde::{Deserialize, Serialize};
use snapshot_repo::{Location, RemoteLayer, WorkingSet};

pub(crate) const VERSION: u32 = 1;
pub(crate) const SOCKET: &str = "storaged.sock";
pub(crate) const LOCK: &str = "storaged.lock";
pub(crate) const MOUNT: &str = "exports";

/// A path to the socket that goes through the descriptor of the open folder `dir`. It is short enough for a socket
/// address however long the folder's own path is, and is valid only while `dir` stays open.
pub(crate) fn socket_in(dir: &File) -> PathBuf {
    name_in(dir, SOCKET)
}

pub(crate) fn name_in(dir: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()).into()
}

/// A disk image or a memory image, as a stack of layers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Image {
    /// The size in bytes.
    pub size: u64,
    /// The layers, bottom first.
    pub layers: Vec<LayerId>,
    /// Those of the layers that are read from a registry.
    #[serde(default)]
    pub remote: Vec<RemoteLayer>,
    /// For a memory image: how many of its bottom layers the guests of other snapshots may use too.
    #[serde(default)]
    pub shared_layers: usize,
}

impl Image {
    /// An image whose layers are all on this node or in the repository, with none in a registry.
    pub fn new(size: u64, layers: Vec<LayerId>) -> Self {
        Self { size, layers, remote: Vec::new(), shared_layers: 0 }
    }
}

/// Where committed files are read from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remote {
    /// The repository.
    pub repository: Location,
    /// The retry timeout: how long a read waits for an unavailable repository before it fails.
    pub patience: Duration,
    /// The cache's folder. A storage process keeps using the first folder that it is given.
    pub cache: PathBuf,
    /// The cache's limit, in bytes.
    pub cache_limit: u64,
    /// How many bytes the cache leaves free on its disk, if that disk also holds the staging folder.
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
    /// The UDP address at which other nodes reach this cache.
    pub listen: SocketAddr,
    /// The cluster's shared secret, which every request from a peer must carry.
    pub secret: String,
}

impl PeerSettings {
    /// Settings to listen on `listen` and to accept the peers that know `secret`.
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
    /// Settings with no reserved free space, default registry settings and no peers.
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
    /// The mechanism that the process prefers for exporting disks.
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
    /// A random name for the set of exports. If a new process has the same one as the last, it has taken them
    /// over. It is `None` if they cannot be taken over.
    #[serde(default)]
    pub exports_id: Option<String>,
    /// The process's [`program_id`](crate::program_id).
    #[serde(default)]
    pub program: Option<String>,
}

/// What is keeping, or has kept, the guests of an exported disk or memory file waiting.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stalls {
    /// A read has been in flight for several seconds, as happens when the repository does not answer.
    pub read: bool,
    /// A write is waiting for room on the host's disk.
    pub write: bool,
    /// A write has been in flight for several seconds, as happens when the host's disk hangs.
    pub disk: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    pub(crate) version: u32,
    pub(crate) request: T,
}

/// The sorts of failure in the storage process that its clients treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FailureKind {
    /// The host's disk is full.
    DiskFull,
    /// The repository or a registry is down. The request may succeed later.
    Outage,
    /// Any other failure.
    #[serde(other)]
    Other,
}

/// Something that failed in the storage process.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Fault {
    /// What sort of failure it was.
    pub kind: FailureKind,
    /// The error, with all its causes.
    pub message: String,
    /// When it happened. The storage process of release 0.1.0 does not say.
    #[serde(default)]
    pub at: Option<SystemTime>,
}

/// A [`Fault`] as it crosses the socket.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Failure {
    Classified(Fault),
    /// The form used by the storage process of release 0.1.0, which may still run after the server is
    /// upgraded.
    Text(String),
}

/// A request. Each is answered with a `Result<T, Failure>`. The client's method for a request shows which type `T` is,
/// and says what the request does.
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
    LayOutMemory { name: String, image: Image },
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
    Troubled,
    MakeWay,
    Shutdown,
}

/// Parses a request. The version is checked first, so that a request of another protocol version is reported
/// as such and not as malformed.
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
            Copy, ExportDisk, ExportMemory, LayOutMemory, Measure, Merge, Prefetch, RebaseDisk,
            Unstage,
        };
        matches!(
            self,
            ExportDisk { .. }
                | ExportMemory { .. }
                | LayOutMemory { .. }
                | RebaseDisk { .. }
                | Copy { .. }
                | Measure { .. }
                | Merge { .. }
                | Prefetch { .. }
                | Unstage { .. }
        )
    }
}
