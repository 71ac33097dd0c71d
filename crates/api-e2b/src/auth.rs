//! Authentication of callers, and the access rule of each route.

use std::sync::Arc;

use api_types::API_KEY_HEADER;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::error::ApiError;
use crate::options::Options;

/// A caller whose API key has been checked. Handlers find it in the request's extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Principal {
    /// The holder of the server's API key, who may do everything.
    Operator,
}

/// Who may call a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Anyone, without a key. This is for health probes and metrics scrapers, which should not have to hold a
    /// key that controls every sandbox.
    Public,
    /// Whoever has a URL that this server signed. The handler checks the signature.
    SignedUrl,
    /// The operator, or whoever has the token of the volume `{volume}`. The handler checks that.
    VolumeToken,
    /// Only the operator, who holds the server's API key.
    Operator,
}

impl Access {
    /// Whether the caller has to [authenticate].
    pub fn needs_key(self) -> bool {
        match self {
            Self::Public | Self::SignedUrl | Self::VolumeToken => false,
            Self::Operator => true,
        }
    }
}

/// Checks the API key in `headers`. Returns the caller, or the message for a 401 response.
pub fn authenticate(headers: &HeaderMap, api_key: &str) -> Result<Principal, &'static str> {
    match headers.get(API_KEY_HEADER).filter(|key| !key.is_empty()) {
        Some(key) if key.as_bytes().ct_eq(api_key.as_bytes()).into() => Ok(Principal::Operator),
        Some(_) => Err("the API key in X-API-Key is not this server's"),
        None => Err("the API key is missing: send it in the X-API-Key header"),
    }
}

/// Returns a signature of `message` that only a holder of the API key can make.
pub(crate) fn sign(api_key: &str, message: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, api_key.as_bytes());
    hex::encode(hmac::sign(&key, message.as_bytes()))
}

/// Returns the token for the files of the volume `id`. It works for as long as that volume and the API key last.
pub(crate) fn volume_token(api_key: &str, id: &str) -> String {
    sign(api_key, &format!("volume {id}"))
}

pub(crate) async fn require_key(
    State(options): State<Arc<Options>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let principal = authenticate(request.headers(), &options.api_key)
        .map_err(|refusal| ApiError::new(StatusCode::UNAUTHORIZED, refusal))?;
    request.extensions_mut().insert(principal);
    Ok(next.run(request).await)
}
