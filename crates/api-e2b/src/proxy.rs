//! Carries requests to a port of a sandbox, and their answers back.
//!
//! SDKs read the proxy's failures closely. A sandbox that cannot be reached is a 502, never a 404,
//! which they would take for envd's own answer. Its message has `was not found` if the sandbox is
//! not running, and `port is not open` if it is.

mod access;
mod connections;
pub(crate) mod relay;
pub(crate) mod target;
mod tls;

use api_types::{API_KEY_HEADER, TRAFFIC_TOKEN_HEADER};
use axum::extract::{Request, State};
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use envd_proto::net::ENVD_PORT;
use orchestrator::{Connection, Error, Lifecycle};
use subtle::ConstantTimeEq;

use self::connections::Connections;
use self::relay::{Tether, relay};
pub(crate) use self::target::Target;
use self::tls::Tls;
use crate::error::ApiError;
use crate::{Api, Shared};

const NOT_FOUND: &str = "The sandbox was not found";

pub(crate) struct Proxy {
    connections: Connections,
    tls: Tls,
}

impl Proxy {
    pub(crate) fn new() -> Self {
        Self { connections: Connections::default(), tls: Tls::new() }
    }

    pub(crate) fn open_connections(&self) -> usize {
        self.connections.total()
    }
}

/// Takes the requests that name a sandbox, and passes on the others. An answer to one of the former
/// has its [`Target`] as an extension.
pub(crate) async fn divert(State(api): Shared, request: Request, next: Next) -> Response {
    let target = match Target::of(&request, &api) {
        Ok(Some(target)) => target,
        Ok(None) => return next.run(request).await,
        Err(error) => return error.into_response(),
    };
    let mut response = forward(&api, &target, request).await.unwrap_or_else(|mut error| {
        error.body.sandbox_id = Some(target.id.clone());
        error.into_response()
    });
    response.extensions_mut().insert(target);
    response
}

async fn forward(
    api: &Api,
    Target { id, port }: &Target,
    mut request: Request,
) -> Result<Response, ApiError> {
    let (node, limit) = (&api.node, api.options.max_connections_per_sandbox);
    let sandbox = node.get(id).map_err(unreachable)?;
    access::admit(&request, &sandbox, *port)?;
    let counted = api.proxy.connections.add(id, limit).ok_or_else(|| {
        let message = format!(
            "the sandbox is at the limit of {limit} connections (max_connections_per_sandbox)"
        );
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
    })?;
    let connection = loop {
        match node.dial(id, *port).await {
            Err(Error::Paused(_)) if wakes(node.get(id).map_err(unreachable)?.lifecycle) => {
                if *port == ENVD_PORT && request.method() == Method::OPTIONS {
                    return Ok(access::preflight(&request));
                }
                access::admit_to_wake(&request, &sandbox, *port)?;
                node.wake(id).await.map_err(not_woken)?;
            }
            outcome => break outcome,
        }
    };
    let Connection { stream, ended, in_use, valve, .. } = connection.map_err(unreachable)?;

    relay::to_http1(&mut request);
    drop_credentials(request.headers_mut(), &api.options.api_key);
    let mask = sandbox.ingress.host_mask.as_deref().filter(|_| *port != ENVD_PORT);
    if let Some(masked) = mask.and_then(|mask| masked_host(mask, *port))
        && let Some(original) = request.headers_mut().insert(HOST, masked)
    {
        request.headers_mut().insert("x-forwarded-host", original);
    }
    let tether = Tether { valve, _counted: counted, _in_use: in_use };
    let relayed = match sandbox.ingress.https_ports.contains(port) {
        false => relay(request, stream, tether).await.map_err(|error| error.to_string()),
        true => match api.proxy.tls.over(stream).await {
            Ok(stream) => relay(request, stream, tether).await.map_err(|error| error.to_string()),
            Err(error) => Err(format!("it is in httpsPorts, but TLS failed: {error}")),
        },
    };
    relayed.map_err(|cause| match ended.is_cancelled() {
        true => match node.get(id) {
            Ok(_) | Err(Error::Moved(_)) => {
                bad_gateway("The sandbox was not found: it stopped running")
            }
            Err(error) => unreachable(error),
        },
        false => {
            bad_gateway(format!("The server on port {port} of the sandbox broke off: {cause}"))
        }
    })
}

/// Another request may have woken it already.
fn wakes(lifecycle: Lifecycle) -> bool {
    lifecycle.auto_resume.is_some()
        || lifecycle.resting.is_some()
        || lifecycle.state == orchestrator::State::Running
}

/// No guest gets the key to all the others. Its own web app may use the header for other keys.
fn drop_credentials(headers: &mut HeaderMap, api_key: &str) {
    headers.remove(TRAFFIC_TOKEN_HEADER);
    if headers
        .get_all(API_KEY_HEADER)
        .iter()
        .any(|key| key.as_bytes().ct_eq(api_key.as_bytes()).into())
    {
        headers.remove(API_KEY_HEADER);
    }
}

/// The `Host` that `mask` gives for `port`, if that is a valid one.
pub(crate) fn masked_host(mask: &str, port: u16) -> Option<HeaderValue> {
    let host: Authority = mask.replace("${PORT}", &port.to_string()).parse().ok()?;
    host.as_str().parse().ok()
}

/// A 502 would tell its client that it is gone, when nothing is lost.
fn not_woken(error: Error) -> ApiError {
    match error {
        Error::AtCapacity(_) | Error::DiskShort { .. } | Error::Draining | Error::Moved(_) => {
            error.into()
        }
        Error::NoSuchSandbox(_) | Error::Ended { .. } | Error::Paused(_) => unreachable(error),
        other => {
            let message = format!("The sandbox cannot be woken now: {}", other.with_causes());
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        }
    }
}

fn unreachable(error: Error) -> ApiError {
    match error {
        Error::NoSuchSandbox(_) => bad_gateway(NOT_FOUND),
        Error::Ended { reason, .. } => {
            bad_gateway(format!("{NOT_FOUND}: it has ended, because {reason}")).ended_for(reason)
        }
        Error::Moved(_) => error.into(),
        Error::Paused(_) => {
            bad_gateway("The sandbox was not found running: it is paused, so connect to it first")
        }
        Error::PortClosed(port) => {
            let mut error = bad_gateway("The sandbox is running, but the port is not open");
            error.body.port = Some(port);
            error
        }
        other => bad_gateway(other.with_causes()),
    }
}

fn bad_gateway(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}
