//! The `filesystem.Filesystem` service and the `/files` endpoint: their paths and messages.
//!
//! If no answer is named for a call below, the call returns [`Empty`](crate::connect::Empty).

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::json::{self, is_default};

/// Describes a path. Takes a [`PathRequest`] and returns an [`EntryResponse`].
pub const STAT: &str = "/filesystem.Filesystem/Stat";
/// Creates a directory and its parents. Takes a [`PathRequest`] and returns an [`EntryResponse`]. Fails with
/// `AlreadyExists` if the directory exists.
pub const MAKE_DIR: &str = "/filesystem.Filesystem/MakeDir";
/// Renames a path. Takes a [`MoveRequest`] and returns an [`EntryResponse`].
pub const MOVE: &str = "/filesystem.Filesystem/Move";
/// Lists a directory. Takes a [`ListDirRequest`] and returns a [`ListDirResponse`].
pub const LIST_DIR: &str = "/filesystem.Filesystem/ListDir";
/// Removes a path and everything below it. Takes a [`PathRequest`]. A path that does not exist is not an error.
pub const REMOVE: &str = "/filesystem.Filesystem/Remove";
/// Watches a directory. Takes a [`WatchRequest`] and returns a stream of [`WatchDirResponse`].
pub const WATCH_DIR: &str = "/filesystem.Filesystem/WatchDir";
/// Starts a watch that the client polls. Takes a [`WatchRequest`] and returns a [`Watcher`].
pub const CREATE_WATCHER: &str = "/filesystem.Filesystem/CreateWatcher";
/// Returns the events that a watcher has seen since the last such call. Takes a [`Watcher`] and returns
/// [`WatcherEvents`].
pub const GET_WATCHER_EVENTS: &str = "/filesystem.Filesystem/GetWatcherEvents";
/// Stops a watcher. Takes a [`Watcher`].
pub const REMOVE_WATCHER: &str = "/filesystem.Filesystem/RemoveWatcher";

/// A plain HTTP endpoint whose query string is a [`FilesQuery`]. GET downloads a file. POST uploads files and
/// returns a list of [`Written`].
pub const FILES: &str = "/files";

/// The request of [`STAT`], [`MAKE_DIR`] and [`REMOVE`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    /// The path, either absolute or relative to the user's home directory. An empty path means the default
    /// working directory, except that a removal rejects it.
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
    /// How many levels to list. Both 0 and 1 list only the directory's direct children.
    pub depth: u32,
}

/// The answer to [`LIST_DIR`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListDirResponse {
    /// The entries, depth first and sorted by name.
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
    /// A dangling symbolic link.
    #[serde(rename = "FILE_TYPE_SYMLINK")]
    Symlink,
}

/// Describes the file at a path. Fields that have their zero value are not sent, because old clients reject
/// fields that they do not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Entry {
    /// The path's last part.
    pub name: String,
    /// The file's type. For a symbolic link, this is the type of its target.
    #[serde(rename = "type")]
    pub kind: FileType,
    /// The absolute path.
    pub path: String,
    /// The file's length in bytes. A symbolic link is not followed.
    #[serde(with = "json::decimal", skip_serializing_if = "is_default")]
    pub size: u64,
    /// The permission bits. For a symbolic link, these are the bits of its target.
    #[serde(skip_serializing_if = "is_default")]
    pub mode: u32,
    /// The type and permissions as `ls -l` shows them, such as `-rw-r--r--`. A symbolic link is not followed.
    #[serde(skip_serializing_if = "is_default")]
    pub permissions: String,
    /// The owner's name, or the numeric id if it has no name.
    #[serde(skip_serializing_if = "is_default")]
    pub owner: String,
    /// The group's name, or the numeric id if it has no name.
    #[serde(skip_serializing_if = "is_default")]
    pub group: String,
    /// When the file's content last changed. A symbolic link is not followed.
    #[serde(skip_serializing_if = "is_default")]
    pub modified_time: Option<Timestamp>,
    /// Where a symbolic link finally leads.
    #[serde(skip_serializing_if = "is_default")]
    pub symlink_target: Option<String>,
    /// The keys and values that were attached to the file when it was uploaded.
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
    /// Whether the path is a symbolic link.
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
    /// Whether to also watch all subdirectories, including those that are created later.
    pub recursive: bool,
    /// Whether each event should include an [`Entry`] for its file.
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
    /// The path that changed, relative to the watched directory.
    pub name: String,
    /// What happened.
    #[serde(rename = "type")]
    pub kind: EventType,
    /// A description of the file, if the request asked for one and the file still exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Box<Entry>>,
}

/// The kind of an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum EventType {
    /// The file was created, or moved to this name.
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    /// The file's content changed.
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    /// The file was removed.
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    /// The file was moved away from this name.
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    /// The file's attributes changed.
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
    /// The file's path. If it is empty, each part of a multipart upload gives its own path.
    pub path: String,
    /// The account to act as. If it is empty, the sandbox's default user is used.
    pub username: String,
    /// A signature that authorises the request instead of the access token.
    pub signature: Option<String>,
    /// When the signature stops working, in seconds since the Unix epoch.
    pub signature_expiration: Option<i64>,
}

impl FilesQuery {
    /// Whether the query was signed with `token` for `operation`, which is `read` or `write`. This does not
    /// check whether the signature has expired.
    pub fn is_signed(&self, operation: &str, token: &str) -> bool {
        let Self { path, username, signature, signature_expiration } = self;
        let expiry = signature_expiration.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{username}:{token}{expiry}"));
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(digest));
        // A `+` that was put in a URL unescaped arrives as a space.
        let presented = signature.as_deref().unwrap_or_default().replace(' ', "+");
        presented.as_bytes().ct_eq(expected.as_bytes()).into()
    }

    /// Whether the signature has expired.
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
    /// The keys and values that the upload attached to the file.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
}
