//! What a gateway in front of several nodes needs, to read and pass on requests as one node would.

use axum::response::{IntoResponse, Response};

pub use crate::auth::check_key;
use crate::error::ApiError;
pub use crate::extract::MAX_BODY;
pub use crate::observe::request_id;
pub use crate::proxy::relay::{drop_hop_headers, join, to_http1};
pub use crate::proxy::target::{Addressee, bearer};

/// An extension of an answer that did nothing, because its sandbox has moved to another node.
#[derive(Clone, Copy, Debug)]
pub struct Misdirected;

/// The answer that the API gives for `error`.
pub fn answer_to(error: orchestrator::Error) -> Response {
    ApiError::from(error).into_response()
}

/// The `error_code` of a start whose memory this node cannot restore. Another node may be able to.
pub const INCOMPATIBLE_SNAPSHOT: &str = "incompatible_snapshot";
