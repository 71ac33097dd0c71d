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
    /// The object store refused a request, or did not answer despite retries.
    #[error("cannot {action} {object} in the repository: {cause}")]
    Store {
        /// What was being done.
        action: &'static str,
        /// The object that it was done to.
        object: String,
        /// The store's error. Its text already includes its causes.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A [foreign](crate::Foreign) file cannot be read.
    #[error("{cause}")]
    Foreign {
        /// A message that says which file could not be read, and why.
        cause: String,
        /// Whether the failure is transient, so that a later retry may succeed.
        passing: bool,
    },
    /// The location no longer holds the expected repository, as when a share has been unmounted.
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
    /// A document cannot be parsed as the kind of document that belongs at its path.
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
    /// The location has no repository, but has other objects in folders that garbage collection would clear.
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
    /// Another node has written the same version (epoch) of a sandbox's record, and so has taken the sandbox over.
    #[error("{0} was written by another node")]
    Superseded(String),
}

impl Error {
    /// Whether a later retry may succeed. That covers a transient failure of a registry, a repository that has gone
    /// from its place, and every `Store` error, even denied access or a full disk.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Store { .. } | Self::Replaced | Self::Foreign { passing: true, .. })
    }

    /// Whether the disk of the repository's folder, of the staging folder or of the cache is full.
    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Store { cause, .. } => is_caused_by_full_disk(cause.as_ref()),
            other => is_caused_by_full_disk(other),
        }
    }
}

/// Whether `error`, or one of its causes, is the I/O error for a full disk.
pub fn is_caused_by_full_disk(error: &(dyn std::error::Error + 'static)) -> bool {
    let is_full = |error: &io::Error| {
        error.kind() == io::ErrorKind::StorageFull
            || error.get_ref().is_some_and(|inner| is_caused_by_full_disk(inner))
    };
    error.downcast_ref().is_some_and(is_full) || error.source().is_some_and(is_caused_by_full_disk)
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
