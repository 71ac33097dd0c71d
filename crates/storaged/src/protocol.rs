//! What travels on the socket: on each connection, one line of JSON each way.
//!
//! A storage process outlives upgrades of the server, so within a version fields and requests are
//! only ever added, and unknown fields are ignored.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use blockdev::Kind;
use overlaybd_lite::LayerId;
use serde::{Deserialize, Serialize};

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
pub struct Image {
    /// The size in bytes.
    pub size: u64,
    /// The layers, bottom first.
    pub layers: Vec<LayerId>,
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
    FreezeDisk { name: String },
    SealDisk { name: String },
    RebaseDisk { name: String, image: Image },
    ExportMemory { name: String, image: Image },
    Remove { name: String },
    Shutdown,
}
