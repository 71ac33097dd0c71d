//! Error responses in the form that E2B's SDKs expect: always JSON, with a status that the SDKs act on.
//!
//! SDKs retry any request that gets 429, 502, 503 or 504, even a POST. So use those statuses only for
//! requests that had no effect.

use api_types::{Blame, EndReason};
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use orchestrator::{Error, ErrorKind, Limit, Reason, TemplateError};

/// The `error_code` for a snapshot whose memory this node cannot restore. Another node may be able to.
pub const INCOMPATIBLE_SNAPSHOT: &str = "incompatible_snapshot";

/// A response extension that marks a request as having had no effect, because its sandbox has moved to
/// another node.
#[derive(Clone, Copy, Debug)]
pub struct Misdirected;

/// The `Retry-After` value of a 429 response. SDKs retry three times.
const RETRY_SECONDS: &str = "2";

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    pub(crate) body: Box<api_types::Error>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut body = Box::<api_types::Error>::default();
        body.code = status.as_u16();
        body.message = message.into();
        Self { status, body }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn ended_for(mut self, reason: Reason) -> Self {
        self.body.end_reason = Some(end_reason(reason));
        self.body.blame = Some(blame(reason));
        self
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let mut answer = Self::new(status_of(error.kind()), message_of(&error));
        if answer.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!(error = answer.body.message, "a request failed");
        }
        answer.body.error_code = code_of(&error).map(String::from);
        match error {
            Error::AtCapacity(limit) => answer.body.limit = Some(limit.to_string()),
            Error::DiskShort { .. } => answer.body.limit = Some(Limit::FreeDisk.to_string()),
            Error::Ended { reason, .. } => answer = answer.ended_for(reason),
            _ => {}
        }
        answer
    }
}

impl From<orchestrator::SecretError> for ApiError {
    fn from(error: orchestrator::SecretError) -> Self {
        Error::from(error).into()
    }
}

fn status_of(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::Moved => StatusCode::MISDIRECTED_REQUEST,
        ErrorKind::AtCapacity => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn message_of(error: &Error) -> String {
    let message = error.with_causes();
    match error {
        Error::Template(TemplateError::NoSuchTemplate(name)) if name.contains(['/', '@']) => {
            format!("{message}: an image has to be pulled first, as with `aenv pull`")
        }
        _ if error.is_disk_full() => format!("the node's disk is full: {message}"),
        _ => message,
    }
}

/// Returns an `error_code` for the errors that a client may need to tell apart from others with the same status.
fn code_of(error: &Error) -> Option<&'static str> {
    match error {
        Error::SavedUnresponsive(_) => Some("sandbox_snapshot_guest_agent_unresponsive"),
        Error::KeyReused(_) => Some("idempotency_request_mismatch"),
        Error::OutcomeUnknown(_) => Some("idempotency_outcome_unknown"),
        Error::ClusterUnavailable(_) => Some("cluster_unavailable"),
        _ if error.kind() == ErrorKind::AtCapacity => Some("at_capacity"),
        _ if error.is_incompatible() => Some(INCOMPATIBLE_SNAPSHOT),
        _ => None,
    }
}

pub(crate) fn end_reason(reason: Reason) -> EndReason {
    serde_json::from_value(reason.name().into()).unwrap_or(EndReason::Unknown)
}

pub(crate) fn blame(reason: Reason) -> Blame {
    if reason.is_infrastructure() { Blame::Infrastructure } else { Blame::Workload }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let wait = (self.status == StatusCode::TOO_MANY_REQUESTS)
            .then_some([(RETRY_AFTER, RETRY_SECONDS)]);
        let moved =
            (self.status == StatusCode::MISDIRECTED_REQUEST).then_some(Extension(Misdirected));
        (self.status, wait, moved, Json(self.body)).into_response()
    }
}
