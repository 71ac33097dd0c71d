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
    /// The VMM answered with an error, or with nonsense.
    #[error("cannot {action}: {message}")]
    Refused {
        /// What was asked of it.
        action: String,
        /// What it said.
        message: String,
    },
    /// The VMM's process ended.
    #[error("cannot {action}: the VMM exited; its last output was: {output}")]
    Exited {
        /// What was being waited for.
        action: String,
        /// The end of its console and log.
        output: String,
    },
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

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action: action.into(), source: source.into() })
    }
}
