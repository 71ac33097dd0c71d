//! The `filesystem.Filesystem` service and the `/files` endpoint: their paths and messages.
//!
//! A call that names no answer here is answered by [`Empty`](crate::connect::Empty).

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::json::{self, is_default};

/// Describes a path: [`PathRequest`] to [`EntryResponse`].
pub const STAT: &str = "/filesystem.Filesystem/Stat";
/// Makes a directory and its parents: [`PathRequest`] to [`EntryResponse`].
pub const MAKE_DIR: &str = "/filesystem.Filesystem/MakeDir";
/// Renames: [`MoveRequest`] to [`EntryResponse`].
pub const MOVE: &str = "/filesystem.Filesystem/Move";
/// Lists a directory: [`ListDirRequest`] to [`ListDirResponse`].
pub const LIST_DIR: &str = "/filesystem.Filesystem/ListDir";
/// Removes a path and all below it: [`PathRequest`].
pub const REMOVE: &str = "/filesystem.Filesystem/Remove";
/// Watches a directory: [`WatchRequest`] to a stream of [`WatchDirResponse`].
pub const WATCH_DIR: &str = "/filesystem.Filesystem/WatchDir";
/// Starts a watch that is polled: [`WatchRequest`] to [`Watcher`].
pub const CREATE_WATCHER: &str = "/filesystem.Filesystem/CreateWatcher";
/// Takes a watcher's events so far: [`Watcher`] to [`WatcherEvents`].
pub const GET_WATCHER_EVENTS: &str = "/filesystem.Filesystem/GetWatcherEvents";
/// Ends a watcher: [`Watcher`].
pub const REMOVE_WATCHER: &str = "/filesystem.Filesystem/RemoveWatcher";

/// Plain HTTP, with a [`FilesQuery`]: GET downloads, and POST uploads and lists what was [`Written`].
pub const FILES: &str = "/files";

/// The request of [`STAT`], [`MAKE_DIR`] and [`REMOVE`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    /// Absolute, or relative to the user's home.
    pub path: String,
}

/// The request of [`MOVE`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MoveRequest {
    /// The old path.
    pub source: String,
    /// The new path.
    pub destination: String,
}

/// The answer to [`STAT`], [`MAKE_DIR`] and [`MOVE`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EntryResponse {
    /// What is at the path now.
    pub entry: Entry,
}

/// The request of [`LIST_DIR`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ListDirRequest {
    /// The directory.
    pub path: String,
    /// How many levels to list. Zero means one.
    pub depth: u32,
}

/// The answer to [`LIST_DIR`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListDirResponse {
    /// Depth first, in name order.
    pub entries: Vec<Entry>,
}

/// The kind of an [`Entry`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FileType {
    /// A device, a socket or a FIFO.
    #[default]
    #[serde(rename = "FILE_TYPE_UNSPECIFIED")]
    Other,
    /// A regular file.
    #[serde(rename = "FILE_TYPE_FILE")]
    File,
    /// A directory.
    #[serde(rename = "FILE_TYPE_DIRECTORY")]
    Directory,
    /// A symbolic link that leads nowhere.
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Symlink,
}

/// What is at a path. Fields at their zero value are not sent, as old clients reject unknown ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Entry {
    /// The path's last part.
    pub name: String,
    /// Its kind; for a symbolic link, its target's.
    #[serde(rename = "type")]
    pub kind: FileType,
    /// The absolute path.
    pub path: String,
    /// Its length in bytes.
    #[serde(with = "json::decimal", skip_serializing_if = "is_default")]
    pub size: u64,
    /// Its permission bits; for a symbolic link, its target's.
    #[serde(skip_serializing_if = "is_default")]
    pub mode: u32,
    /// Its own kind and permissions, such as `-rw-r--r--`.
    #[serde(skip_serializing_if = "is_default")]
    pub permissions: String,
    /// Its owner's name, or number if it has none.
    #[serde(skip_serializing_if = "is_default")]
    pub owner: String,
    /// Its group's name, or number if it has none.
    #[serde(skip_serializing_if = "is_default")]
    pub group: String,
    /// When its content last changed.
    #[serde(skip_serializing_if = "is_default")]
    pub modified_time: Option<Timestamp>,
    /// Where a symbolic link finally leads.
    #[serde(skip_serializing_if = "is_default")]
    pub symlink_target: Option<String>,
    /// What its upload attached to it.
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
    /// Whether it is a symbolic link.
    #[serde(skip_serializing_if = "is_default")]
    pub is_symlink: bool,
}

/// The request of [`WATCH_DIR`] and [`CREATE_WATCHER`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct WatchRequest {
    /// The directory.
    pub path: String,
    /// Whether to watch the directories below it too, present and future.
    pub recursive: bool,
    /// Whether events should describe their file.
    pub include_entry: bool,
    /// Whether to accept a network or FUSE mount, where changes may go unseen.
    pub allow_network_mounts: bool,
}

/// One message of the answer to [`WATCH_DIR`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum WatchDirResponse {
    /// The first message: changes are seen from now on.
    Start {},
    /// Something changed.
    Filesystem(Event),
    /// Nothing changed for a while.
    Keepalive {},
}

/// A change in a watched directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// The path, relative to that directory.
    pub name: String,
    /// What happened.
    #[serde(rename = "type")]
    pub kind: EventType,
    /// The file, if that was asked for and it is still there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Box<Entry>>,
}

/// The kind of an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum EventType {
    /// It was made, or moved to this name.
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    /// Its content changed.
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    /// It was removed.
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    /// It was moved away from this name.
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    /// Its attributes changed.
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

/// Names a watch that is polled.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    /// An opaque id.
    pub watcher_id: String,
}

/// The answer to [`GET_WATCHER_EVENTS`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WatcherEvents {
    /// What changed since the last call, oldest first.
    pub events: Vec<Event>,
}

/// The query string of [`FILES`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FilesQuery {
    /// The file. If empty, each part of a multipart upload names its own.
    pub path: String,
    /// The account. If empty, the sandbox's default.
    pub username: String,
    /// Stands in for the access token.
    pub signature: Option<String>,
    /// When the signature stops working, in seconds since the Unix epoch.
    pub signature_expiration: Option<i64>,
}

impl FilesQuery {
    /// Whether this bears the signature of a holder of `token`, for the `operation` `read` or
    /// `write`. It may have expired.
    pub fn is_signed(&self, operation: &str, token: &str) -> bool {
        let Self { path, username, signature, signature_expiration } = self;
        let expiry = signature_expiration.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{username}:{token}{expiry}"));
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(digest));
        // A `+` that was put in a URL unescaped arrives as a space.
        let presented = signature.as_deref().unwrap_or_default().replace(' ', "+");
        presented.as_bytes().ct_eq(expected.as_bytes()).into()
    }

    /// Whether the signature's time is past.
    pub fn has_expired(&self) -> bool {
        self.signature_expiration.is_some_and(|expiry| expiry < jiff::Timestamp::now().as_second())
    }
}

/// A file that an upload wrote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "file")]
pub struct Written {
    /// The path's last part.
    pub name: String,
    /// The absolute path.
    pub path: String,
    /// What the upload attached to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
}
