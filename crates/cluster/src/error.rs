//! The ways in which the parts of a cluster fail each other, and what a client is told of that.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

/// Is `false` on an answer to a request that may have taken effect. SDKs obey it.
pub(crate) const SHOULD_RETRY_HEADER: &str = "should-retry";

/// The outcome of an operation in a cluster.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why it failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings are wrong, so trying again is of no use.
    #[error("{0}")]
    Settings(String),
    /// etcd did not answer, or refused.
    #[error("the cluster's etcd is not available: {0}")]
    Etcd(String),
    /// A request could not be sent.
    #[error("cannot reach {url}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// Where it was to go.
        url: String,
        /// Why not.
        cause: String,
    },
    /// A request got no answer, and may have taken effect.
    #[error("{url} broke off, and may have acted on the request: {cause}")]
    #[non_exhaustive]
    Broken {
        /// Where it went.
        url: String,
        /// What happened.
        cause: String,
    },
    /// No node can do this now. Nothing was done.
    #[error("{0}")]
    Unavailable(String),
    /// A request was refused, with this answer.
    #[error("{}", .0.message)]
    Refused(Box<api_types::Error>),
    /// This node failed.
    #[error("{}", .0.with_causes())]
    Node(Box<orchestrator::Error>),
}

impl Error {
    pub(crate) fn refused(status: StatusCode, message: impl Into<String>) -> Self {
        let mut body = Box::<api_types::Error>::default();
        (body.code, body.message) = (status.as_u16(), message.into());
        Self::Refused(body)
    }
}

impl From<orchestrator::Error> for Error {
    fn from(error: orchestrator::Error) -> Self {
        Self::Node(error.into())
    }
}

impl From<http_client::Error> for Error {
    fn from(error: http_client::Error) -> Self {
        Self::Settings(error.to_string())
    }
}

impl From<Error> for orchestrator::Error {
    fn from(error: Error) -> Self {
        Self::ClusterUnavailable(error.to_string())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        match self {
            Self::Refused(body) => {
                let status = StatusCode::from_u16(body.code).unwrap_or(StatusCode::BAD_GATEWAY);
                (status, Json(body)).into_response()
            }
            // SDKs would send it again.
            Self::Broken { .. } => {
                let answer = Self::refused(StatusCode::BAD_GATEWAY, self.to_string());
                ([(SHOULD_RETRY_HEADER, "false")], answer).into_response()
            }
            Self::Node(error) => api_e2b::gateway::answer_to(*error),
            other => api_e2b::gateway::answer_to(other.into()),
        }
    }
}

/// Only the innermost says what happened.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    http_client::root_cause(error).to_string()
}
