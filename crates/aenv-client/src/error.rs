//! The client's errors. No error contains a key or a token.

use std::io;
use std::path::PathBuf;

use api_types::EndReason;

use crate::ServerUrl;

/// The outcome of a client's operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why an operation was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A string is not a valid server URL.
    #[error("the server's URL {0}")]
    InvalidUrl(&'static str),
    /// No key was given, and none is saved for this server.
    #[error("there is no API key for {url}{}", saved_for.as_ref().map(|other| format!(" (the saved one is for {other})")).unwrap_or_default())]
    #[non_exhaustive]
    NoKey {
        /// The server.
        url: ServerUrl,
        /// The other server for which a key is saved, if there is one.
        saved_for: Option<ServerUrl>,
    },
    /// The environment names no folder for the user's configuration.
    #[error("cannot find the user's configuration folder: set XDG_CONFIG_HOME")]
    NoConfigFolder,
    /// The saved credentials are unreadable or damaged.
    #[error("cannot read {}", path.display())]
    Load {
        /// The credentials file.
        path: PathBuf,
        /// What is wrong with it.
        source: io::Error,
    },
    /// The credentials could not be saved.
    #[error("cannot write {}", path.display())]
    Save {
        /// The credentials file.
        path: PathBuf,
        /// The host's error.
        source: io::Error,
    },
    /// The TLS configuration could not be built.
    #[error("cannot set up TLS")]
    Tls(#[source] io::Error),
    /// A key, token or id has characters that a header cannot carry, or a request is too long.
    #[error("cannot send this {what}")]
    Unsendable {
        /// Which value could not be sent.
        what: &'static str,
        /// What is wrong with it.
        source: Cause,
    },
    /// No connection was made, so the server did nothing.
    #[error("cannot reach the server at {url}")]
    #[non_exhaustive]
    Unreachable {
        /// The server.
        url: ServerUrl,
        /// Why the connection failed.
        source: io::Error,
    },
    /// The connection failed during a request, which may have taken effect.
    #[error("the connection broke off")]
    Broken(#[source] Cause),
    /// The server answered with a redirect, which the client does not follow.
    #[error("the server redirects to {0:?}")]
    Redirected(String),
    /// The response is not in the API's format.
    #[error("the answer is not an AgentENV server's")]
    Malformed(#[source] Cause),
    /// The server refused the API key.
    #[error("the server at {0} refused the API key")]
    Unauthorized(ServerUrl),
    /// The server refused or failed.
    #[error("{message}")]
    #[non_exhaustive]
    Api {
        /// The HTTP status.
        status: u16,
        /// The server's name for the cause, if it has one, such as `at_capacity`.
        code: Option<String>,
        /// The server's reason.
        message: String,
    },
    /// The sandbox has ended.
    #[error("{message}")]
    #[non_exhaustive]
    Ended {
        /// Why the sandbox ended.
        reason: EndReason,
        /// The server's description of the reason.
        message: String,
    },
    /// envd, the agent in the sandbox, refused or failed.
    #[error(transparent)]
    Envd(#[from] envd_proto::connect::Error),
    /// No sandbox has an id that equals or starts with this text.
    #[error("sandbox {0:?} was not found")]
    NoSuchSandbox(String),
    /// More than one id starts with this text.
    #[error("the ids of {count} sandboxes start with {prefix:?}")]
    #[non_exhaustive]
    Ambiguous {
        /// The prefix that was given.
        prefix: String,
        /// How many ids start with it.
        count: usize,
    },
}

impl Error {
    pub(crate) fn api(answer: api_types::Error) -> Self {
        Self::Api { status: answer.code, code: answer.error_code, message: answer.message }
    }

    pub(crate) fn malformed(cause: impl Into<Cause>) -> Self {
        Self::Malformed(cause.into())
    }

    pub(crate) fn unsendable(what: &'static str, cause: impl Into<Cause>) -> Self {
        Self::Unsendable { what, source: cause.into() }
    }
}
