//! The errors in calls between the parts of a cluster, and the responses that clients get for them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

/// A response header that is set to `false` if the request may have taken effect. SDKs then do not retry it.
pub(crate) const SHOULD_RETRY_HEADER: &str = "should-retry";

/// The outcome of an operation in a cluster.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation in a cluster failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings are wrong, so retrying will not help.
    #[error("{0}")]
    Settings(String),
    /// etcd did not answer, refused the request or held a malformed value, or this node's lease has run out.
    #[error("the cluster's etcd is not available: {0}")]
    Etcd(String),
    /// A request could not be sent.
    #[error("cannot reach {url}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The URL that could not be reached.
        url: String,
        /// Why the connection failed.
        cause: String,
    },
    /// A request got no valid response, and may have taken effect.
    #[error("{url} broke off, and may have acted on the request: {cause}")]
    #[non_exhaustive]
    Broken {
        /// The URL that the request was sent to.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// The cluster cannot handle the request now, and the message says why. It is safe to send the same request
    /// again.
    #[error("{0}")]
    Unavailable(String),
    /// A request was refused, with this response body.
    #[error("{}", .0.message)]
    Refused(Box<api_types::Error>),
    /// This node's orchestrator failed.
    #[error("{}", .0.with_causes())]
    Node(Box<orchestrator::Error>),
}

impl Error {
    pub(crate) fn refused(status: StatusCode, message: impl Into<String>) -> Self {
        let mut body = Box::<api_types::Error>::default();
        body.code = status.as_u16();
        body.message = message.into();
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
            // SDKs retry a 502 unless they are told not to, and this request may have taken effect.
            Self::Broken { .. } => {
                let answer = Self::refused(StatusCode::BAD_GATEWAY, self.to_string());
                ([(SHOULD_RETRY_HEADER, "false")], answer).into_response()
            }
            Self::Node(error) => api_e2b::gateway::answer_to(*error),
            other => api_e2b::gateway::answer_to(other.into()),
        }
    }
}

/// Returns the message of the innermost error, since the errors that wrap it do not say what happened.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    http_client::root_cause(error).to_string()
}
