//! The ways in which a repository fails. Each names its file.

use std::io;
use std::path::{Path, PathBuf};

use crate::FORMAT_VERSION;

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
    /// A document is not what its place says it is.
    #[error("{} is damaged", path.display())]
    Malformed {
        /// The document.
        path: PathBuf,
        /// What is wrong with it.
        source: serde_json::Error,
    },
    /// A document comes from a later release.
    #[error(
        "{} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade it",
        path.display()
    )]
    TooNew {
        /// The document.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// A folder that a sweep would clear holds somebody else's files.
    #[error("{} is not empty, and not part of a repository: give the repository a folder of its own", .0.display())]
    NotARepository(PathBuf),
    /// A blob does not have the digest that it was stored under.
    #[error("{} is damaged: its content does not match its digest", .0.display())]
    Corrupt(PathBuf),
}

impl Error {
    /// Whether a file that was asked for does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

/// Turns a missing file into `None`.
pub(crate) fn if_found<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}
