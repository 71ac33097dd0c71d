//! The ways in which storage fails, on either side of the socket.

use std::io;
use std::path::PathBuf;

/// A failure of the storage process, or of talking to it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No process listens, or it broke off.
    #[error("cannot reach the storage process in {}", dir.display())]
    Unreachable {
        /// The folder that holds its socket.
        dir: PathBuf,
        /// What went wrong.
        source: io::Error,
    },
    /// The process answered with an error, given here with all its causes.
    #[error("storage: {0}")]
    Refused(String),
    /// Another process serves this folder.
    #[error("a storage process already runs in {}", .0.display())]
    AlreadyRunning(PathBuf),
    /// No disk is exported under this name.
    #[error("no disk is exported as {0}")]
    NoSuchDisk(String),
    /// A layer is damaged, or cannot be read or written.
    #[error(transparent)]
    Layer(#[from] overlaybd_lite::Error),
    /// The repository or the staging folder failed.
    #[error(transparent)]
    Repository(#[from] snapshot_repo::Error),
    /// A file is committed, and this process has not been told where.
    #[error("{0} is in a repository that the storage process is not connected to")]
    NotConnected(String),
    /// A call to the host failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done.
        action: &'static str,
        /// The host's error.
        source: io::Error,
    },
}

pub(crate) fn cannot(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, source }
}

/// An error and each of its causes, on one line.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}
