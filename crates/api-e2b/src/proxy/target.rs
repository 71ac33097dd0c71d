//! Works out which sandbox, and which port of it, a request is for.

use api_types::{API_KEY_HEADER, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, SandboxHost, parse_port};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::HOST;
use envd_proto::ACCESS_TOKEN_HEADER;
use envd_proto::net::ENVD_PORT;
use orchestrator::Orchestrator;
use serde::{Deserialize, Serialize};

use super::access::SignedUrl;
use super::{NOT_FOUND, bad_gateway};
use crate::error::ApiError;

/// The destination of a request. An `Addressee` in a request's extensions overrides its host and headers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Addressee {
    /// The API.
    Api,
    /// A port of the sandbox with this id.
    Port(String, u16),
    /// The envd of the sandbox that the request's access token or signature belongs to. [`bearer`] finds that
    /// sandbox.
    Bearer,
}

impl Addressee {
    /// Returns the addressee for envd, the guest agent, in the sandbox `id`.
    pub fn envd(id: String) -> Self {
        Self::Port(id, ENVD_PORT)
    }

    /// Returns a request's destination, or an error message if the request is malformed. The host name takes
    /// precedence over E2B's headers, so that a guest's own web app is free to use those headers.
    pub fn of(request: &Request, domain: &str) -> Result<Self, String> {
        if let Some(known) = request.extensions().get::<Self>() {
            return Ok(known.clone());
        }
        let header = |name| {
            request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let host = request.uri().host().map(Into::into).or_else(|| header(HOST.as_str()));
        if let Some(SandboxHost { id, port }) =
            host.and_then(|host| SandboxHost::parse(&host, domain))
        {
            return Ok(Self::Port(id, port));
        }
        if let Some(id) = header(SANDBOX_ID_HEADER) {
            // Version 2.14 of the Python SDK also sends envd's headers with this one API call.
            if request.uri().path() == format!("/sandboxes/{id}/connect") {
                return Ok(Self::Api);
            }
            let port = header(SANDBOX_PORT_HEADER).map_or(Ok(ENVD_PORT), |text| {
                parse_port(&text).ok_or_else(|| {
                    format!("E2b-Sandbox-Port must be from 1 to 65535, not {text:?}")
                })
            })?;
            return Ok(Self::Port(id.into_owned(), port));
        }
        let has_credential = has_token_alone(request) || SignedUrl::of(request).is_some();
        Ok(if has_credential { Self::Bearer } else { Self::Api })
    }
}

/// Whether a request has envd's access token and no API key. After a connect, version 2.14 of the Python SDK
/// sends such requests to envd without the sandbox's id.
fn has_token_alone(request: &Request) -> bool {
    let headers = request.headers();
    headers.contains_key(ACCESS_TOKEN_HEADER) && !headers.contains_key(API_KEY_HEADER)
}

/// Returns the id of the sandbox on `node` that a request's access token or signature belongs to.
pub fn bearer(node: &Orchestrator, request: &Request) -> Option<String> {
    let owner = if has_token_alone(request) {
        node.find_by_access_token(request.headers()[ACCESS_TOKEN_HEADER].to_str().ok()?)
    } else {
        // When an SDK is configured with `E2B_SANDBOX_URL`, its signed URLs do not name the sandbox. But only
        // one sandbox's token produces the signature.
        SignedUrl::of(request).and_then(|url| node.find(|sandbox| url.is_for(sandbox)))
    };
    owner.map(|sandbox| sandbox.id.into())
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) id: String,
    pub(crate) port: u16,
}

impl Target {
    pub(super) fn of(
        request: &Request,
        node: &Orchestrator,
        domain: &str,
    ) -> Result<Option<Self>, ApiError> {
        match Addressee::of(request, domain).map_err(ApiError::bad_request)? {
            Addressee::Api => Ok(None),
            Addressee::Port(id, port) => Ok(Some(Self { id, port })),
            Addressee::Bearer => match bearer(node, request) {
                Some(id) => Ok(Some(Self { id, port: ENVD_PORT })),
                None if has_token_alone(request) => Err(bad_gateway(NOT_FOUND)),
                None => Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid signature")),
            },
        }
    }
}
