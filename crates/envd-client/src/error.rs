//! How a call to envd fails.

use envd_proto::connect::{self, Code, FrameError};

/// The most characters of a guest's error message that are kept.
const MAX_MESSAGE_CHARS: usize = 1000;

/// A failed call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The socket could not be configured.
    #[error("cannot set up the connection to envd")]
    Socket(#[source] std::io::Error),
    /// The connection broke, or the peer does not speak HTTP.
    #[error("the connection to envd failed")]
    Connection(#[from] hyper::Error),
    /// A key or token is not a valid HTTP header value.
    #[error("cannot build the request to envd")]
    Request(#[from] http::Error),
    /// envd understood the call and answered with an error.
    #[error("envd refused the call: {message}")]
    Refused {
        /// The kind of failure.
        code: Code,
        /// The guest's error message, truncated and with control characters replaced by spaces.
        message: String,
    },
    /// The answer is not the message that the call should have.
    #[error("envd's answer is malformed")]
    Json(#[from] serde_json::Error),
    /// The answer is not a valid stream.
    #[error("envd's stream is malformed")]
    Frame(#[from] FrameError),
    /// The answer, or a command's output, is longer than the host accepts.
    #[error("envd sent more than the limit of {limit} bytes")]
    TooLarge {
        /// The limit that was exceeded.
        limit: usize,
    },
    /// A command's stream stopped early.
    #[error("envd's stream ended without the command's exit status")]
    NoExit,
}

impl From<connect::Error> for Error {
    fn from(error: connect::Error) -> Self {
        let harmless = |c: char| if c.is_control() { ' ' } else { c };
        let message = error.message.chars().take(MAX_MESSAGE_CHARS).map(harmless).collect();
        Self::Refused { code: error.code, message }
    }
}
