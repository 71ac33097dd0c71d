//! The ways in which an engine fails.

use std::io;
use std::time::Duration;

/// An engine's failure. Each `action` completes the words "cannot ...".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call to the host failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done.
        action: String,
        /// The host's error.
        source: io::Error,
    },
    /// The VMM answered with an error, or with something that cannot be understood. This also reports a VMM
    /// version, or a host's cgroups, that cannot be used.
    #[error("cannot {action}: {message}")]
    Refused {
        /// What was being done.
        action: String,
        /// The VMM's answer, or the reason for the refusal.
        message: String,
    },
    /// The VMM's process ended.
    #[error("cannot {action}: the VMM exited; its last output was: {output}")]
    Exited {
        /// What was being waited for.
        action: String,
        /// The end of the guest's console and of the VMM's log.
        output: String,
    },
    /// The [splice](crate::Splice) failed. The same snapshot may yet be restored without one.
    #[error("cannot map the memory of the snapshot's ancestors")]
    Splice(#[source] io::Error),
    /// The VMM did not answer in time.
    #[error("cannot {action}: no answer within {limit:?}")]
    Timeout {
        /// What was being waited for.
        action: String,
        /// How long it was given.
        limit: Duration,
    },
}

/// Says what was being done when a call to the host failed.
pub trait Context<T> {
    /// Turns the error into [`Error::Io`].
    fn cannot(self, action: impl Into<String>) -> Result<T, Error>;
}

impl Error {
    /// Whether the VMM, or a call on its behalf, failed because the host's disk is full.
    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Io { source, .. } => source.kind() == io::ErrorKind::StorageFull,
            // Neither Firecracker nor QEMU passes on the error's number, only its text.
            Self::Refused { message: text, .. } | Self::Exited { output: text, .. } => {
                text.contains("No space left on device")
            }
            Self::Splice(_) | Self::Timeout { .. } => false,
        }
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action: action.into(), source: source.into() })
    }
}
