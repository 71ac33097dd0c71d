//! How one attempt at one host fails.

use std::fmt;
use std::time::Duration;

use http::StatusCode;

use crate::Error;

/// Its text follows a host's name.
pub(super) enum Fault {
    Refused {
        status: StatusCode,
        said: String,
        retry_after: Duration,
    },
    Unreachable(String),
    /// A download broke off, but got further than before.
    Interrupted,
    /// It gave what it should not have.
    Wrong(String),
    /// No other host would do better.
    Ours(Error),
}

impl Fault {
    /// After how long another attempt may help, if ever.
    pub(super) fn least_wait(&self) -> Option<Duration> {
        match self {
            Self::Refused { status, retry_after, .. } => {
                matches!(status.as_u16(), 408 | 429 | 500 | 502..=504).then_some(*retry_after)
            }
            Self::Unreachable(_) | Self::Interrupted => Some(Duration::ZERO),
            Self::Wrong(_) | Self::Ours(_) => None,
        }
    }

    pub(super) fn broken(error: &(dyn std::error::Error + 'static)) -> Self {
        Self::Unreachable(http_client::root_cause(error).to_string())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused { status, said, .. } => {
                let advice = match status.as_u16() {
                    401 | 403 => ": check the name, and the login for this registry",
                    404 => ": it has no such image or blob",
                    429 => ": its rate limit is reached, so log in, use a mirror or try later",
                    _ => "",
                };
                write!(f, "answers {status}{said}{advice}")
            }
            Self::Unreachable(cause) => {
                write!(f, "cannot be reached, or drops the connection ({cause})")
            }
            Self::Interrupted => f.write_str("drops the connection"),
            Self::Wrong(what) => f.write_str(what),
            Self::Ours(error) => error.fmt(f),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}
