//! How one attempt at one host fails.

use std::fmt;
use std::time::Duration;

use http::StatusCode;

use crate::Error;

/// The failure of one attempt. Its `Display` text is written to follow the host's name in a sentence.
pub(super) enum Fault {
    Refused {
        status: StatusCode,
        said: String,
        retry_after: Duration,
    },
    Unreachable(String),
    /// A download broke off, but made progress first.
    Interrupted,
    /// The host sent an invalid response.
    Wrong(String),
    /// The failure does not depend on the host, so trying another host would not help.
    Fatal(Error),
}

impl Fault {
    /// Returns the minimum time to wait before a retry, or `None` if a retry cannot help.
    pub(super) fn least_wait(&self) -> Option<Duration> {
        match self {
            Self::Refused { status, retry_after, .. } => {
                matches!(status.as_u16(), 408 | 429 | 500 | 502..=504).then_some(*retry_after)
            }
            Self::Unreachable(_) | Self::Interrupted => Some(Duration::ZERO),
            Self::Wrong(_) | Self::Fatal(_) => None,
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
            Self::Fatal(error) => error.fmt(f),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}
