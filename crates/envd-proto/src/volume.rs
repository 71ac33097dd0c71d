//! The [control calls](crate::control) for volumes. A volume is an ext4 filesystem on one of the guest's *volume
//! drives*, which follow its root disk and are numbered from 0.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Mounts a volume for the workload. Takes a [`Mount`] and returns [`Empty`](crate::connect::Empty).
pub const MOUNT: &str = "/control/v1/mount";

/// Does one [`Operation`] on a volume that is not mounted. envd mounts the volume for this call, and unmounts it before
/// the answer ends. The query string is a [`Call`], as percent-encoded JSON. The operation says what the two bodies are.
pub const OPERATE: &str = "/control/v1/volume";

/// The header of an answer that is a file or an archive. It has the file's length, or about that of the archive.
pub const LENGTH_HEADER: &str = "x-expected-length";

/// The most entries that a listing has.
pub const MAX_ENTRIES: usize = 100_000;

/// A volume drive that the host has just loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drive {
    /// Its number.
    pub position: usize,
    /// The volume's size in bytes. envd waits until the guest's kernel has learned of it.
    pub size: u64,
}

/// The body of [`MOUNT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    /// The drive that has the volume.
    pub drive: Drive,
    /// The mount point, which is created if it is missing.
    pub path: String,
    /// Whether to mount it read-only.
    pub read_only: bool,
    /// Whether the sandbox is still starting, so that envd has no other calls to answer meanwhile.
    pub is_starting: bool,
}

/// The query of [`OPERATE`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The drive that has the volume.
    pub drive: Drive,
    /// A path in the volume. Neither it nor a symbolic link can lead out of the volume.
    pub path: String,
    /// What to do at that path.
    pub operation: Operation,
}

/// What can be done at a path in a volume. Unless it says otherwise, the request has no body, and the answer is the
/// path's [`Entry`] afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Operation {
    /// Changes nothing.
    Describe,
    /// Answers with the entries in a folder, down to this depth, with each folder before its own entries.
    List(usize),
    /// Answers with a file's bytes.
    Read,
    /// Answers with a tar archive whose first entry is the path itself.
    Pack,
    /// Changes those of the path's attributes that are given.
    Update(Attributes),
    /// Removes the path with all that is in it. The answer is its entry as it was.
    Remove,
    /// Creates a folder.
    MakeFolder(Creation),
    /// Creates a file from the request's body.
    Write(Creation),
    /// Unpacks the tar archive in the request's body into a folder, which is created if it is missing. The files keep the
    /// archive's modes, and get the owner that is given.
    Unpack(Attributes),
}

impl Operation {
    /// Whether it may change the volume.
    pub fn is_change(self) -> bool {
        !matches!(self, Self::Describe | Self::List(_) | Self::Read | Self::Pack)
    }
}

/// A file's owner and permissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// The owner's user id.
    pub uid: Option<u32>,
    /// The owner's group id.
    pub gid: Option<u32>,
    /// The permission bits.
    pub mode: Option<u32>,
}

/// How to create a file or a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Creation {
    /// What it gets. Any missing parents get the same owner, and are open to all.
    pub attributes: Attributes,
    /// Whether to create missing parents, to overwrite a file, and to accept a folder that exists.
    pub force: bool,
}

/// What is at a path in a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its path, from the volume's root.
    pub path: String,
    /// Its type and permissions, as in `st_mode`.
    pub mode: u32,
    /// Its size in bytes.
    pub size: u64,
    /// Its owner's user id.
    pub uid: u32,
    /// Its owner's group id.
    pub gid: u32,
    /// When it was last read, as far as that is recorded.
    pub accessed: Timestamp,
    /// When its content last changed.
    pub modified: Timestamp,
    /// When its content or its attributes last changed.
    pub changed: Timestamp,
    /// What it points to, if it is a symbolic link.
    pub target: Option<String>,
}
