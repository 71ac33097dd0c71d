//! Carries requests to a sandbox's envd, and their answers back, buffering neither.
//!
//! SDKs read the proxy's failures closely. A sandbox that cannot be reached is a 502, never a 404,
//! which they would take for envd's own answer. Its message has `was not found` if the sandbox is
//! not running, and `port is not open` if it is.

use api_types::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, PROXY_AUTHORIZATION, TE, UPGRADE};
use axum::http::{HeaderMap, StatusCode, Version};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use envd_proto::control;
use envd_proto::net::ENVD_PORT;
use hyper_util::rt::TokioIo;
use orchestrator::{Connection, Error, Orchestrator};

use crate::Shared;
use crate::error::ApiError;

/// Takes the requests that name a sandbox, and passes on the others.
pub(crate) async fn divert(State(api): Shared, request: Request, next: Next) -> Response {
    let Some(id) = request.headers().get(SANDBOX_ID_HEADER) else {
        return next.run(request).await;
    };
    let id = String::from_utf8_lossy(id.as_bytes()).into_owned();
    forward(&api.node, &id, request).await.unwrap_or_else(|mut error| {
        error.body.sandbox_id = Some(id);
        error.into_response()
    })
}

async fn forward(
    node: &Orchestrator,
    id: &str,
    mut request: Request,
) -> Result<Response, ApiError> {
    if request.headers().get(SANDBOX_PORT_HEADER).is_some_and(|port| *port != ENVD_PORT.to_string())
    {
        return Err(ApiError::bad_request(format!(
            "only envd's port, {ENVD_PORT}, can be reached"
        )));
    }
    if request.uri().path().starts_with(control::PREFIX) {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            "envd's control routes are for the host alone",
        ));
    }
    let Connection { stream, ended, .. } = node.dial(id, ENVD_PORT).await.map_err(unreachable)?;

    drop_hop_headers(request.headers_mut());
    // The guest has no use for the key to every other guest.
    request.headers_mut().remove(api_types::API_KEY_HEADER);
    *request.version_mut() = Version::HTTP_11;
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        // Dropping the connection fails the response's body, and that breaks the client's stream.
        tokio::spawn(ended.clone().run_until_cancelled_owned(connection));
        sender.send_request(request).await
    };
    match exchange.await {
        Ok(mut response) => {
            drop_hop_headers(response.headers_mut());
            Ok(response.map(Body::new))
        }
        Err(_) if ended.is_cancelled() => {
            Err(bad_gateway("The sandbox was not found: it stopped running"))
        }
        Err(error) => Err(bad_gateway(format!("The sandbox's agent broke off: {error}"))),
    }
}

/// Removes what describes one connection rather than the message.
fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in [CONNECTION, PROXY_AUTHORIZATION, TE, UPGRADE] {
        headers.remove(name);
    }
    headers.remove("keep-alive");
}

fn unreachable(error: Error) -> ApiError {
    match error {
        Error::NoSuchSandbox(_) => bad_gateway("The sandbox was not found"),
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
