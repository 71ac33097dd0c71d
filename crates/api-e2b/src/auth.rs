//! The API key.

use api_types::API_KEY_HEADER;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::Shared;
use crate::error::ApiError;

pub(crate) async fn require_key(
    State(api): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let refusal = match request.headers().get(API_KEY_HEADER).filter(|key| !key.is_empty()) {
        Some(key) if key.as_bytes().ct_eq(api.options.api_key.as_bytes()).into() => {
            return Ok(next.run(request).await);
        }
        Some(_) => "the API key in X-API-Key is not this server's",
        None => "the API key is missing: send it in the X-API-Key header",
    };
    Err(ApiError::new(StatusCode::UNAUTHORIZED, refusal))
}
