//! The ways in which a repository fails. Each names its object or file.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;

/// The outcome of using a repository.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to read or write a repository.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call to the host failed.
    #[error("cannot {action} {}", path.display())]
    Io {
        /// What was being done.
        action: &'static str,
        /// The file that it was done to.
        path: PathBuf,
        /// The host's error.
        source: io::Error,
    },
    /// The store refused, or did not answer however often it was asked.
    #[error("cannot {action} {object} in the repository: {cause}")]
    Store {
        /// What was being done.
        action: &'static str,
        /// The object that it was done to.
        object: String,
        /// The store's error, whose text has its causes already.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A [foreign](crate::Foreign) file cannot be read.
    #[error("{cause}")]
    Foreign {
        /// Which, and why not.
        cause: String,
        /// Whether asking again later may help.
        passing: bool,
    },
    /// The repository is no longer where it was.
    #[error(
        "the repository has gone from its place: if that is a shared filesystem, mount it again"
    )]
    Replaced,
    /// The settings do not describe a store.
    #[error("cannot use the repository's settings: {0}")]
    Settings(String),
    /// An object that something refers to is not there.
    #[error("{0} is missing from the repository")]
    Missing(String),
    /// A document is not what its place says it is.
    #[error("{object} is damaged")]
    Malformed {
        /// The document.
        object: String,
        /// What is wrong with it.
        source: serde_json::Error,
    },
    /// A document comes from a later release.
    #[error(
        "{object} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade it"
    )]
    TooNew {
        /// The document.
        object: String,
        /// Its version.
        version: u32,
    },
    /// A place that a collection would clear holds somebody else's objects.
    #[error("{0} is not part of a repository: give the repository a folder or a prefix of its own")]
    NotARepository(String),
    /// A file's bytes in the repository are not those that were committed.
    #[error(
        "{file} is damaged in the repository: {object} does not match its checksum at byte {offset}"
    )]
    Corrupt {
        /// The layer, or whichever other file it is.
        file: String,
        /// The object that holds it.
        object: String,
        /// Where the damaged piece starts.
        offset: u64,
    },
    /// Another node has written this epoch of a sandbox, and so has taken it over.
    #[error("{0} was written by another node")]
    Superseded(String),
}

impl Error {
    /// Whether the store failed, so that asking again later may help.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Store { .. } | Self::Replaced | Self::Foreign { passing: true, .. })
    }
}

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

/// Turns a missing object into `None`.
pub(crate) fn if_found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Missing(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// Runs `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
