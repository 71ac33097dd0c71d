//! The `Idempotency-Key` header. If a request with a key has succeeded, the same request with the same key has no
//! effect for 24 hours, and gets the first response. A request that failed is run again.

use api_types::IDEMPOTENCY_KEY_HEADER;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::IntoParams;

use crate::error::ApiError;
use crate::state::Api;

#[derive(IntoParams)]
#[into_params(names("Idempotency-Key"), parameter_in = Header)]
pub(crate) struct IdempotencyKey(
    /// A key of 1 to 255 visible ASCII characters. It makes the request safe to repeat for 24 hours.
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
    /// Runs `work`, and responds with a 201 and its result. If `work` has already succeeded for the same key and
    /// `request`, responds with the stored result instead. Fails if the key was used for a different `request`, or
    /// if a crash interrupted the first attempt.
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
