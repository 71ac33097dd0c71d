//! Which port of which sandbox a request is for.

use api_types::{API_KEY_HEADER, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, SandboxHost, parse_port};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::HOST;
use envd_proto::ACCESS_TOKEN_HEADER;
use envd_proto::net::ENVD_PORT;
use orchestrator::Orchestrator;
use serde::{Deserialize, Serialize};

use super::access::{SignedUrl, carries};
use super::{NOT_FOUND, bad_gateway};
use crate::Api;
use crate::error::ApiError;

/// Whom a request is for. As an extension of the request, it overrides what that says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Addressee {
    /// The API.
    Api,
    /// A port of the sandbox with this id.
    Port(String, u16),
    /// The envd of whichever sandbox its token or its signature [fits](bearer).
    Bearer,
}

impl Addressee {
    /// The envd of a sandbox.
    pub fn envd(id: String) -> Self {
        Self::Port(id, ENVD_PORT)
    }

    /// Reads a request, or says what is wrong with it. The host comes first, so that a guest's own web
    /// app is free to use E2B's headers.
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
            // Python's SDK 2.14 puts envd's headers on this one call to the API too.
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

/// After a connect, Python's SDK 2.14 sends envd its token and no id.
fn has_token_alone(request: &Request) -> bool {
    let headers = request.headers();
    headers.contains_key(ACCESS_TOKEN_HEADER) && !headers.contains_key(API_KEY_HEADER)
}

/// The id of the sandbox on `node` that a request's token or signature fits.
pub fn bearer(node: &Orchestrator, request: &Request) -> Option<String> {
    let owner = match has_token_alone(request) {
        true => node.find(|it| carries(request, ACCESS_TOKEN_HEADER, &it.access_token)),
        // Under `E2B_SANDBOX_URL` a signed URL names no sandbox, but only one token fits it.
        false => SignedUrl::of(request).and_then(|url| node.find(|sandbox| url.is_for(sandbox))),
    };
    owner.map(|sandbox| sandbox.id)
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) id: String,
    pub(crate) port: u16,
}

impl Target {
    pub(super) fn of(request: &Request, api: &Api) -> Result<Option<Self>, ApiError> {
        match Addressee::of(request, &api.options.domain).map_err(ApiError::bad_request)? {
            Addressee::Api => Ok(None),
            Addressee::Port(id, port) => Ok(Some(Self { id, port })),
            Addressee::Bearer => match bearer(&api.node, request) {
                Some(id) => Ok(Some(Self { id, port: ENVD_PORT })),
                None if has_token_alone(request) => Err(bad_gateway(NOT_FOUND)),
                None => Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid signature")),
            },
        }
    }
}
