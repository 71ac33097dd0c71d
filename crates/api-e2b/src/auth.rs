//! The API key.

use api_types::API_KEY_HEADER;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::Shared;
use crate::error::ApiError;

/// Says why, unless `headers` have the API key.
pub fn check_key(headers: &HeaderMap, api_key: &str) -> Result<(), &'static str> {
    match headers.get(API_KEY_HEADER).filter(|key| !key.is_empty()) {
        Some(key) if key.as_bytes().ct_eq(api_key.as_bytes()).into() => Ok(()),
        Some(_) => Err("the API key in X-API-Key is not this server's"),
        None => Err("the API key is missing: send it in the X-API-Key header"),
    }
}

pub(crate) async fn require_key(
    State(api): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    check_key(request.headers(), &api.options.api_key)
        .map_err(|refusal| ApiError::new(StatusCode::UNAUTHORIZED, refusal))?;
    Ok(next.run(request).await)
}
