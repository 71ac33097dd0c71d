//! Failures, as E2B's SDKs expect them: always JSON, with a status that they act on.
//!
//! SDKs repeat a request that gets 429, 502, 503 or 504, even a POST. So those are only for
//! requests that did nothing.

use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use orchestrator::{Error, Limit, Reason};

use crate::endings;
use crate::gateway::{INCOMPATIBLE_SNAPSHOT, Misdirected};

/// How long a client is told to wait after a 429. SDKs try three more times.
const RETRY_SECONDS: &str = "2";

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    pub(crate) body: Box<api_types::Error>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut body = Box::<api_types::Error>::default();
        (body.code, body.message) = (status.as_u16(), message.into());
        Self { status, body }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn ended_for(mut self, reason: Reason) -> Self {
        self.body.end_reason = Some(endings::end_reason(reason));
        self.body.blame = Some(endings::blame(reason));
        self
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let mut message = error.with_causes();
        if matches!(&error, Error::NoSuchTemplate(text) if text.contains(['/', '@'])) {
            message += ": an image has to be pulled first, as with `aenv pull`";
        }
        if error.is_disk_full() {
            message = format!("the node's disk is full: {message}");
        }
        let code = match error {
            Error::SavedUnresponsive(_) => Some("sandbox_snapshot_guest_agent_unresponsive"),
            Error::KeyReused(_) => Some("idempotency_request_mismatch"),
            Error::OutcomeUnknown(_) => Some("idempotency_outcome_unknown"),
            Error::AtCapacity(_) | Error::Draining => Some("at_capacity"),
            Error::DiskShort { may_pass: true, .. } => Some("at_capacity"),
            Error::Incompatible(_) => Some(INCOMPATIBLE_SNAPSHOT),
            Error::ClusterUnavailable(_) => Some("cluster_unavailable"),
            _ => None,
        };
        let status = match error {
            Error::AtCapacity(_) | Error::Draining => StatusCode::TOO_MANY_REQUESTS,
            Error::ClusterUnavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::DiskShort { may_pass: true, .. } => StatusCode::TOO_MANY_REQUESTS,
            Error::DiskShort { .. } => StatusCode::INSUFFICIENT_STORAGE,
            Error::Moved(_) => StatusCode::MISDIRECTED_REQUEST,
            Error::Incompatible(_) => StatusCode::BAD_REQUEST,
            _ if code.is_some() => StatusCode::CONFLICT,
            Error::Invalid(_) | Error::Unflushed(_) | Error::Filesystem(_) => {
                StatusCode::BAD_REQUEST
            }
            Error::NoSuchSandbox(_)
            | Error::Ended { .. }
            | Error::NoFinalDisk(_)
            | Error::NothingToAdopt { .. }
            | Error::NoSuchTemplate(_)
            | Error::NoSuchState(_)
            | Error::NoSuchBuild(_) => StatusCode::NOT_FOUND,
            Error::Paused(_)
            | Error::Running(_)
            | Error::NotEnded(_)
            | Error::NodeInUse(_)
            | Error::NodeAlive(_)
            | Error::NotRestorable { .. } => StatusCode::CONFLICT,
            _ if error.is_disk_full() => StatusCode::INSUFFICIENT_STORAGE,
            _ if error.is_storage_down() => StatusCode::SERVICE_UNAVAILABLE,
            Error::ShuttingDown
            | Error::Unresponsive(_)
            | Error::Stalled
            | Error::WakeFailed(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::Image(ref cause) if cause.is_passing() => StatusCode::SERVICE_UNAVAILABLE,
            Error::Image(_) => StatusCode::BAD_REQUEST,
            // Whatever it had begun in the repository is garbage, and nothing else has changed.
            Error::Repository(ref cause) if cause.is_outage() => StatusCode::SERVICE_UNAVAILABLE,
            _ => {
                tracing::error!(error = message, "a request failed");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let mut answer = Self::new(status, message);
        answer.body.error_code = code.map(String::from);
        answer.body.limit = match error {
            Error::AtCapacity(limit) => Some(limit.to_string()),
            Error::DiskShort { .. } => Some(Limit::FreeDisk.to_string()),
            _ => None,
        };
        if let Error::Ended { reason, .. } = error { answer.ended_for(reason) } else { answer }
    }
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
