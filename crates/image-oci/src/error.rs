//! The errors from reading and writing images.

use std::io;
use std::path::{Path, PathBuf};

/// The outcome of reading or writing an image.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A string is not a valid image reference.
    #[error("{text:?} is not an image reference: {reason}")]
    Reference {
        /// The text.
        text: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The image is not for x86-64 Linux.
    #[error("the image is for {0}, and sandboxes are linux/amd64")]
    Platform(String),
    /// The image is damaged or unsupported.
    #[error("{0}")]
    Unusable(String),
    /// The request failed at the registry and at every mirror.
    #[error("cannot {action}: {cause}")]
    Registry {
        /// The operation that failed, with the image's name.
        action: String,
        /// What each host answered.
        cause: String,
        /// Whether the failure may be temporary, so that a later retry may help.
        passing: bool,
    },
    /// A local file operation failed.
    #[error("cannot {action} {}", path.display())]
    Io {
        /// What was being done.
        action: &'static str,
        /// The file that it was done to.
        path: PathBuf,
        /// The host's error.
        source: io::Error,
    },
}

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

impl Error {
    /// Whether the failure may be temporary, so that a later retry may help.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Registry { passing: true, .. })
    }
}
