//! What the errors of a node's crates have in common.

use std::error::Error;
use std::io;
use std::path::Path;

/// What a caller can do about an error. The API derives its HTTP status from this alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is wrong, and would fail again.
    Invalid,
    /// What the request names does not exist.
    NotFound,
    /// The request does not fit the present state of what it names.
    Conflict,
    /// The sandbox is on another node now. Nothing was done.
    Moved,
    /// The node has no room now. Nothing was done, and the request can be sent again.
    AtCapacity,
    /// Something that the request needs is down for now. Nothing was done, and it can be sent again.
    Unavailable,
    /// The host's disk is full.
    DiskFull,
    /// The node failed in any other way.
    Internal,
}

impl ErrorKind {
    /// Classifies a failure on the host: `DiskFull` if an I/O error among its causes says so, and
    /// otherwise `Internal`.
    pub fn of_host_error(error: &(dyn Error + 'static)) -> Self {
        if snapshot_repo::is_caused_by_full_disk(error) { Self::DiskFull } else { Self::Internal }
    }
}

/// An argument is malformed or out of bounds. The message says which, and names the limit.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// An I/O error on the host, with what was being done.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}")]
pub struct IoError {
    /// What was being done, such as `open /var/lib/aenv/node.db`.
    pub action: String,
    /// The host's error.
    pub source: io::Error,
}

impl IoError {
    /// `action` completes the message "cannot …".
    pub fn new(action: impl Into<String>, source: impl Into<io::Error>) -> Self {
        Self { action: action.into(), source: source.into() }
    }
}

/// For `map_err`: says what was being done to which file, as in `cannot("open", path)`.
pub fn cannot(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> IoError {
    move |source| IoError::new(format!("{verb} {}", path.display()), source)
}

/// Returns an error's message and those of its causes, on one line.
pub fn with_causes(error: &dyn Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}
