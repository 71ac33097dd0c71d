//! The ways in which an image cannot be had.

use std::io;
use std::path::{Path, PathBuf};

/// The outcome of reading or writing an image.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A text does not name an image.
    #[error("{text:?} is not an image reference: {reason}")]
    Reference {
        /// The text.
        text: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// The image is for other machines than x86-64 Linux.
    #[error("the image is for {0}, and sandboxes are linux/amd64")]
    Platform(String),
    /// The image is damaged, or not one that can be used.
    #[error("{0}")]
    Unusable(String),
    /// Neither the registry nor a mirror would do it.
    #[error("cannot {action}: {cause}")]
    Registry {
        /// What was asked, of which image.
        action: String,
        /// What each host answered.
        cause: String,
        /// Whether asking again later may help.
        passing: bool,
    },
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
}

pub(crate) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action, path: path.to_owned(), source }
}

impl Error {
    /// Whether asking again later may help.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Registry { passing: true, .. })
    }
}
