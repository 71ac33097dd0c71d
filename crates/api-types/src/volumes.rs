//! Volumes, their files, and their mounts in sandboxes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// The body of `POST /volumes`. It may have at most one of `sizeMB`, `fromVolume`, `fromImage` and `fromSandbox`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewVolume {
    /// Up to 128 letters, digits, `-` and `_`.
    pub name: String,
    /// The size of an empty volume in MiB, from 16 to 1,048,576. The default is 16,384. Only what is written takes space.
    #[serde(rename = "sizeMB", skip_serializing_if = "Option::is_none")]
    pub size_mb: Option<u64>,
    /// Whether every mount of it is read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// The name or id of a volume that it starts as a clone of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_volume: Option<String>,
    /// A pulled image whose files it starts with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_image: Option<String>,
    /// A sandbox's copy of a volume, which it starts as a clone of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_sandbox: Option<MountedCopy>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// A sandbox's copy of a volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MountedCopy {
    /// The sandbox's id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// Where the sandbox has it mounted.
    pub path: String,
}

/// The body of `PATCH /volumes/{volume}`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct VolumeUpdate {
    /// Whether every later mount of it is read-only.
    pub read_only: bool,
}

/// A volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Volume {
    /// Its id.
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    /// Its name.
    pub name: String,
    /// The bearer token for the routes under `/volumecontent`. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    /// The size of its filesystem, in MiB.
    #[serde(rename = "sizeMB")]
    pub size_mb: u64,
    /// The bytes that it takes in the repository. Clones and snapshots may share some of them.
    pub stored_bytes: u64,
    /// Whether every mount of it is read-only.
    pub read_only: bool,
    /// The sandbox that is its writer. One that was lost with its node may be listed until the volume is next used.
    #[serde(rename = "writerID", skip_serializing_if = "Option::is_none")]
    pub writer_id: Option<String>,
    /// When it was created.
    pub created_at: Timestamp,
}

/// A request to mount a volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct NewMount {
    /// The volume's name or id.
    pub name: String,
    /// The absolute path at which to mount it.
    pub path: String,
    /// Whether to mount it read-only. In a create, the default is the volume's `readOnly`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
}

/// One of a sandbox's volumes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeMount {
    /// The volume's name.
    pub name: String,
    /// Where it is mounted.
    pub path: String,
    /// What becomes of the sandbox's writes to it.
    pub access: VolumeAccess,
    /// For a writer that has ended: what became of its writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_back: Option<WriteBack>,
}

/// What becomes of a sandbox's writes to a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum VolumeAccess {
    /// They go into the volume when the sandbox ends.
    #[default]
    Writer,
    /// They end with the sandbox.
    Copy,
    /// It is mounted read-only.
    ReadOnly,
}

/// What became of the writes of a volume's writer when it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WriteBack {
    /// The volume has all of them.
    Saved,
    /// The volume is as a power cut would have left it.
    Unflushed,
    /// The volume has none of them, as the kill asked.
    Discarded,
    /// The volume has none of them.
    Lost,
    /// A write-back failed as it switched the volume's content, and none has followed. The volume has either none of them,
    /// or those up to that attempt.
    Interrupted,
}

/// What is at a path in a volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct VolumeEntry {
    /// The last part of its path.
    pub name: String,
    /// What it is.
    #[serde(rename = "type")]
    pub kind: EntryKind,
    /// Its path, from the volume's root.
    pub path: String,
    /// Its size in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner's user id.
    pub uid: u32,
    /// Its owner's group id.
    pub gid: u32,
    /// When it was last read. Reading it does not update this.
    pub atime: Timestamp,
    /// When its content last changed.
    pub mtime: Timestamp,
    /// When its content or its attributes last changed.
    pub ctime: Timestamp,
    /// What it points to, if it is a symbolic link.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

/// The type of what is at a path in a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    File,
    /// A folder.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A device, a pipe or a socket.
    #[default]
    Unknown,
}

/// The body of `PATCH /volumecontent/{volume}/path`. What it leaves out stays as it is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct EntryUpdate {
    /// The owner's user id.
    pub uid: Option<u32>,
    /// The owner's group id.
    pub gid: Option<u32>,
    /// The permission bits.
    pub mode: Option<u32>,
}
