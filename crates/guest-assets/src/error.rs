//! What can go wrong with the assets, each with what to do about it.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// A failure to make or find an asset.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An asset, such as the kernel, was never built or has been removed.
    #[error("there is no {part} at {}; run `aenv-server setup`", path.display())]
    Missing {
        /// What was looked for.
        part: &'static str,
        /// Where it should be.
        path: PathBuf,
    },
    /// The step needs root, because it creates files that belong to other users.
    #[error("only root can make the guest kernel and the base root; run this again with sudo")]
    NeedsRoot,
    /// The host lacks a program or a file that the step uses.
    #[error("{tool} is not installed; it is in the package {package}")]
    MissingTool {
        /// The program or file.
        tool: &'static str,
        /// Its package on Debian and Ubuntu.
        package: &'static str,
    },
    /// A program ran and failed.
    #[error("{tool} failed ({status}):\n{tail}")]
    ToolFailed {
        /// The program.
        tool: &'static str,
        /// How it ended.
        status: ExitStatus,
        /// The last lines that it printed.
        tail: String,
    },
    /// A download does not have the pinned digest.
    #[error("{url} has the SHA-256 {actual}, not {expected}")]
    Checksum {
        /// Where it came from.
        url: String,
        /// The pinned digest.
        expected: String,
        /// The digest of what arrived.
        actual: String,
    },
    /// An input file is not valid for its purpose.
    #[error("cannot use {}: {reason}", path.display())]
    Unusable {
        /// The input.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// An I/O operation failed.
    #[error("cannot {action} {}", path.display())]
    Io {
        /// What was tried.
        action: &'static str,
        /// What it was tried on.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn unusable(path: &Path, reason: impl Into<String>) -> Self {
        Self::Unusable { path: path.into(), reason: reason.into() }
    }
}

/// Names the action and the path of a failed I/O call.
pub(crate) trait IoContext<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, path: path.into(), source })
    }
}
