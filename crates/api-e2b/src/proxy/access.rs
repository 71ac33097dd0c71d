//! Who may reach a sandbox, and who may wake one. envd checks its own callers once it runs.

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

/// Refuses what envd would refuse, so that it does not cost a resume first.
pub(super) fn admit_to_wake(
    request: &Request,
    sandbox: &Sandbox,
    port: u16,
) -> Result<(), ApiError> {
    let signed = || {
        SignedUrl::of(request).is_some_and(|url| url.is_for(sandbox) && !url.query.has_expired())
    };
    let welcome = port != ENVD_PORT
        || (sandbox.ingress.public && request.uri().path() == HEALTH)
        || carries(request, ACCESS_TOKEN_HEADER, &sandbox.access_token)
        || signed();
    let message = "the access token or the signature is missing, wrong or expired";
    welcome.then_some(()).ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, message))
}

/// Says for an envd that sleeps what it would say. A browser sends no token with this question, and
/// without an answer never sends the request that has one.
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

pub(super) fn carries(request: &Request, header: &str, token: &str) -> bool {
    request
        .headers()
        .get(header)
        .is_some_and(|value| value.as_bytes().ct_eq(token.as_bytes()).into())
}

/// A download or an upload that bears a signature in place of the access token.
pub(super) struct SignedUrl {
    query: FilesQuery,
    operations: &'static [&'static str],
}

impl SignedUrl {
    pub(super) fn of(request: &Request) -> Option<Self> {
        /// A stranger's query is hashed once for each sandbox. This fits Linux's longest path, escaped.
        const MAX_QUERY: usize = 16 << 10;
        let uri = request.uri();
        uri.query().filter(|query| uri.path() == FILES && query.len() <= MAX_QUERY)?;
        let Query::<FilesQuery>(query) = Query::try_from_uri(uri).ok()?;
        let operations: &[&str] = match *request.method() {
            Method::POST => &["write"],
            // A browser asks first whether it may do either.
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
