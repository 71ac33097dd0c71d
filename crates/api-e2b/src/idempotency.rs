//! `Idempotency-Key`: a request that is sent again gets the first one's answer, and does nothing.

use api_types::IDEMPOTENCY_KEY_HEADER;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::IntoParams;

use crate::Api;
use crate::error::ApiError;

#[derive(IntoParams)]
#[into_params(names("Idempotency-Key"), parameter_in = Header)]
pub(crate) struct IdempotencyKey(
    /// Makes the request safe to repeat for 24 hours: 1 to 255 visible ASCII characters.
    Option<String>,
);

impl<S: Send + Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let Some(key) = parts.headers.get(IDEMPOTENCY_KEY_HEADER) else { return Ok(Self(None)) };
        match key.to_str() {
            Ok(key) if (1..=255).contains(&key.len()) => Ok(Self(Some(key.to_owned()))),
            _ => Err(ApiError::bad_request("Idempotency-Key must be 1 to 255 ASCII characters")),
        }
    }
}

impl IdempotencyKey {
    /// Answers 201 with what `work` makes, or with what it made for the same key and `request`.
    pub(crate) async fn create<T: Serialize>(
        self,
        api: &Api,
        request: impl Serialize,
        work: impl Future<Output = orchestrator::Result<T>> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let work = async { work.await.map(json) };
        let body = match self.0 {
            Some(key) => api.node.once(&key, json(request).as_bytes(), work).await?,
            None => work.await?,
        };
        Ok((StatusCode::CREATED, [(CONTENT_TYPE, "application/json")], body).into_response())
    }
}

fn json(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("the API's types are JSON")
}
