//! Extractors for the parts of a request. Unlike axum's own, they reject a bad request with a JSON error.

use std::fmt::Display;
use std::str::FromStr;

use axum::body::Bytes;
use axum::extract::{self, FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use utoipa::IntoParams;

use crate::error::ApiError;

/// The size limit, in bytes, for the body of an API request. It does not apply to uploads.
pub const MAX_BODY: usize = 1 << 20;

/// A body that is parsed as a JSON object, whatever its content type. An empty body or `null` counts as `{}`.
pub(crate) struct Body<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let bytes =
            Bytes::from_request(request, state).await.map_err(|error| match error.status() {
                status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
                    status,
                    format!("the body is larger than the limit of {MAX_BODY} bytes"),
                ),
                status => ApiError::new(status, error.body_text()),
            })?;
        let value = match bytes.trim_ascii() {
            b"" | b"null" => json!({}),
            text => serde_json::from_slice(text).map_err(|error| {
                ApiError::bad_request(format!("the body is not valid JSON: {error}"))
            })?,
        };
        if !value.is_object() {
            return Err(ApiError::bad_request("the body must be a JSON object"));
        }
        deserialize(value).map(Self)
    }
}

/// A [`Body`] that has a secret in its field `value`. An error would quote a value of the wrong type, so that is
/// checked first.
pub(crate) struct SecretBody<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for SecretBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let Body::<Value>(body) = Body::from_request(request, state).await?;
        if !body["value"].is_string() {
            return Err(ApiError::bad_request("the body is invalid: `value` must be a string"));
        }
        deserialize(body).map(Self)
    }
}

fn deserialize<T: DeserializeOwned>(body: Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(body)
        .map_err(|error| ApiError::bad_request(format!("the body is invalid: {error}")))
}

#[derive(IntoParams)]
#[into_params(names("id"), parameter_in = Path)]
pub(crate) struct SandboxId(
    /// The sandbox's id.
    pub(crate) String,
);

impl<S: Send + Sync> FromRequestParts<S> for SandboxId {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        segment(parts).await.map(Self)
    }
}

#[derive(IntoParams)]
#[into_params(names("name"), parameter_in = Path)]
pub(crate) struct TemplateName(
    /// A template or snapshot, as `name` or `name:tag`.
    pub(crate) String,
);

impl<S: Send + Sync> FromRequestParts<S> for TemplateName {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        segment(parts).await.map(Self)
    }
}

/// All the parameters in a route's path.
pub(crate) struct Path<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        segment(parts).await.map(Self)
    }
}

/// Parses a string from a request, such as an image reference or a digest. A failure becomes a 400.
pub(crate) fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, ApiError> {
    text.parse().map_err(|error: T::Err| ApiError::bad_request(error.to_string()))
}

async fn segment<T: DeserializeOwned + Send>(parts: &mut Parts) -> Result<T, ApiError> {
    let path = extract::Path::from_request_parts(parts, &()).await;
    path.map(|path| path.0).map_err(|error| ApiError::bad_request(error.body_text()))
}

pub(crate) struct Query<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let query = extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|error| ApiError::bad_request(error.body_text()))
    }
}

/// Checks `other`, a body's unknown fields, and fails with a 400 that names the first one that it refuses. It
/// accepts only null fields, and a few that SDKs send to ask for what the server does anyway.
pub(crate) fn refuse_unsupported(other: &Map<String, Value>) -> Result<(), ApiError> {
    let asks_nothing = |name: &str, value: &Value| match name {
        _ if value.is_null() => true,
        // Every sandbox requires its access token. Old SDKs send `false`, but still use a token if they get one.
        "secure" => value.is_boolean(),
        "iam" => *value == json!({}),
        _ => false,
    };
    match other.iter().find(|(name, value)| !asks_nothing(name, value)) {
        Some((name, _)) => Err(ApiError::bad_request(format!(
            "this server does not support the field `{name}`, or not with this value"
        ))),
        None => Ok(()),
    }
}
