//! Decides which requests may reach a sandbox, and which may resume a paused one. While the sandbox runs,
//! envd checks the credentials of its own callers.

use api_types::TRAFFIC_TOKEN_HEADER;
use axum::extract::{Query, Request};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use envd_proto::filesystem::{FILES, FilesQuery};
use envd_proto::net::ENVD_PORT;
use envd_proto::{ACCESS_TOKEN_HEADER, HEALTH, control};
use orchestrator::Sandbox;
use subtle::ConstantTimeEq;

use crate::error::ApiError;

pub(super) fn admit(request: &Request, sandbox: &Sandbox, port: u16) -> Result<(), ApiError> {
    if port == ENVD_PORT {
        if request.uri().path().starts_with(control::PREFIX) {
            return Err(ApiError::new(
                StatusCode::NOT_FOUND,
                "envd's control routes are for the host alone",
            ));
        }
    } else if !sandbox.ingress.public
        && !carries(request, TRAFFIC_TOKEN_HEADER, &sandbox.traffic_token)
    {
        let message = "this sandbox is not public: send its token in E2B-Traffic-Access-Token";
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    Ok(())
}

/// Refuses a request that envd would refuse, so that an unauthorised request does not resume the sandbox.
pub(super) fn admit_to_wake(
    request: &Request,
    sandbox: &Sandbox,
    port: u16,
) -> Result<(), ApiError> {
    let signed = || {
        SignedUrl::of(request).is_some_and(|url| url.is_for(sandbox) && !url.query.has_expired())
    };
    let is_allowed = port != ENVD_PORT
        || (sandbox.ingress.public && request.uri().path() == HEALTH)
        || carries(request, ACCESS_TOKEN_HEADER, &sandbox.access_token)
        || signed();
    let message = "the access token or the signature is missing, wrong or expired";
    is_allowed.then_some(()).ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, message))
}

/// Responds to a CORS preflight request as envd would, for a sandbox that is paused. A browser sends no token
/// with a preflight, and does not send the real request, which has the token, until the preflight succeeds.
pub(super) fn preflight(request: &Request) -> Response {
    let any = HeaderValue::from_static("*");
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).unwrap_or(&any);
    let headers = [
        (header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone()),
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST")),
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, any),
    ];
    (StatusCode::NO_CONTENT, headers).into_response()
}

fn carries(request: &Request, header: &str, token: &str) -> bool {
    request
        .headers()
        .get(header)
        .is_some_and(|value| value.as_bytes().ct_eq(token.as_bytes()).into())
}

/// A file download or upload that has a signature in its URL instead of the access token.
pub(super) struct SignedUrl {
    query: FilesQuery,
    operations: &'static [&'static str],
}

impl SignedUrl {
    pub(super) fn of(request: &Request) -> Option<Self> {
        /// The length limit for the query. An unauthenticated caller's query is hashed once for each sandbox,
        /// so it has to be bounded. Linux's longest path fits, even when percent-encoded.
        const MAX_QUERY: usize = 16 << 10;
        let uri = request.uri();
        uri.query().filter(|query| uri.path() == FILES && query.len() <= MAX_QUERY)?;
        let Query::<FilesQuery>(query) = Query::try_from_uri(uri).ok()?;
        let operations: &[&str] = match *request.method() {
            Method::POST => &["write"],
            // A CORS preflight may precede either a download or an upload.
            Method::OPTIONS => &["read", "write"],
            _ => &["read"],
        };
        query.signature.is_some().then_some(Self { query, operations })
    }

    pub(super) fn is_for(&self, sandbox: &Sandbox) -> bool {
        self.operations
            .iter()
            .any(|operation| self.query.is_signed(operation, &sandbox.access_token))
    }
}
