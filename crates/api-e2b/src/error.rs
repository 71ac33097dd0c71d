//! Failures, as E2B's SDKs expect them: always JSON, with a status that they act on.
//!
//! SDKs repeat a request that gets 429, 502, 503 or 504, even a POST. So those are only for
//! requests that did nothing.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use orchestrator::Error;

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
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let mut message = error.with_causes();
        if matches!(&error, Error::NoSuchTemplate(text) if text.contains(['/', '@'])) {
            message += ": an image has to be pulled first, as with `aenv pull`";
        }
        let code = match error {
            Error::SavedUnresponsive(_) => Some("sandbox_snapshot_guest_agent_unresponsive"),
            Error::KeyReused(_) => Some("idempotency_request_mismatch"),
            Error::OutcomeUnknown(_) => Some("idempotency_outcome_unknown"),
            _ => None,
        };
        let status = match error {
            _ if code.is_some() => StatusCode::CONFLICT,
            Error::Invalid(_)
            | Error::Incompatible(_)
            | Error::Unflushed(_)
            | Error::Filesystem(_) => StatusCode::BAD_REQUEST,
            Error::NoSuchSandbox(_)
            | Error::NoSuchTemplate(_)
            | Error::NoSuchState(_)
            | Error::NoSuchBuild(_) => StatusCode::NOT_FOUND,
            Error::Paused(_) | Error::Running(_) => StatusCode::CONFLICT,
            Error::ShuttingDown | Error::Unresponsive(_) | Error::Stalled => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Error::Image(ref cause) if cause.is_passing() => StatusCode::SERVICE_UNAVAILABLE,
            Error::Image(_) => StatusCode::BAD_REQUEST,
            // Whatever it had begun in the repository is garbage, and nothing else has changed.
            Error::Repository(ref cause) if cause.is_outage() => StatusCode::SERVICE_UNAVAILABLE,
            _ => {
                tracing::error!(error = message, "a request failed");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let mut error = Self::new(status, message);
        error.body.error_code = code.map(String::from);
        error
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.body)).into_response()
    }
}
