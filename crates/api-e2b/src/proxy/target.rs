//! Which port of which sandbox a request is for.

use api_types::{API_KEY_HEADER, SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER, SandboxHost, parse_port};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::HOST;
use envd_proto::ACCESS_TOKEN_HEADER;
use envd_proto::net::ENVD_PORT;

use super::access::{SignedUrl, carries};
use super::{NOT_FOUND, bad_gateway};
use crate::Api;
use crate::error::ApiError;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) id: String,
    pub(crate) port: u16,
}

impl Target {
    /// The host comes first, so that a guest's own web app is free to use E2B's headers.
    pub(super) fn of(request: &Request, api: &Api) -> Result<Option<Self>, ApiError> {
        let header = |name| {
            request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let host = request.uri().host().map(Into::into).or_else(|| header(HOST.as_str()));
        let by_host = host.and_then(|host| SandboxHost::parse(&host, &api.options.domain));
        if let Some(SandboxHost { id, port }) = by_host {
            return Ok(Some(Self { id, port }));
        }
        if let Some(id) = header(SANDBOX_ID_HEADER) {
            // Python's SDK 2.14 puts envd's headers on this one call to the API too.
            if request.uri().path() == format!("/sandboxes/{id}/connect") {
                return Ok(None);
            }
            let port = header(SANDBOX_PORT_HEADER).map_or(Ok(ENVD_PORT), |text| {
                parse_port(&text).ok_or_else(|| {
                    ApiError::bad_request(format!(
                        "E2b-Sandbox-Port must be from 1 to 65535, not {text:?}"
                    ))
                })
            })?;
            return Ok(Some(Self { id: id.into_owned(), port }));
        }
        // After a connect, that SDK sends envd its token and no id.
        if header(ACCESS_TOKEN_HEADER).is_some() && header(API_KEY_HEADER).is_none() {
            let owner = api.node.find(|it| carries(request, ACCESS_TOKEN_HEADER, &it.access_token));
            let owner = owner.ok_or_else(|| bad_gateway(NOT_FOUND))?;
            return Ok(Some(Self { id: owner.id, port: ENVD_PORT }));
        }
        // Under `E2B_SANDBOX_URL` a signed URL names no sandbox, but only one token fits it.
        let Some(url) = SignedUrl::of(request) else { return Ok(None) };
        match api.node.find(|sandbox| url.is_for(sandbox)) {
            Some(sandbox) => Ok(Some(Self { id: sandbox.id, port: ENVD_PORT })),
            None => Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid signature")),
        }
    }
}
