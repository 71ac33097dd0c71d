//! One exchange with a server in a guest, buffered in neither direction.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, COOKIE, HOST, PROXY_AUTHORIZATION, TE, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use super::connections::Counted;

/// What bounds an exchange, and lasts as long as it does.
pub(super) struct Tether {
    /// Ends the exchange when the sandbox stops running, and holds it back before a pause.
    pub(super) valve: orchestrator::Valve,
    pub(super) _counted: Counted,
    pub(super) _in_use: orchestrator::InUse,
}

impl Tether {
    fn spawn(self: Arc<Self>, work: impl Future<Output: Send> + Send + 'static) -> JoinHandle<()> {
        tokio::spawn(async move { drop(self.valve.carry(work).await) })
    }
}

/// Makes a request one of HTTP/1.1. h2 has the host in the URI, and may have cookies in several headers.
pub fn to_http1(request: &mut Request) {
    if let Some(host) = request.uri().authority().and_then(|host| host.as_str().parse().ok()) {
        request.headers_mut().insert(HOST, host);
    }
    *request.uri_mut() =
        request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    let cookies: Vec<_> =
        request.headers().get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        request.headers_mut().insert(COOKIE, joined);
    }
    *request.version_mut() = Version::HTTP_11;
}

pub(super) async fn relay(
    mut request: Request,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    tether: Tether,
) -> hyper::Result<Response> {
    let (client, tether) = (hyper::upgrade::on(&mut request), Arc::new(tether));
    drop_hop_headers(request.headers_mut());

    // Some servers know `Host`, and not `host`.
    let mut http = http1::Builder::new();
    http.title_case_headers(true).max_headers(envd_proto::MAX_HEADERS);
    let (mut sender, connection) = http.handshake(TokioIo::new(stream)).await?;
    // Dropping the connection fails the response's body, and that breaks the client's stream.
    let connection = tether.clone().spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tether.spawn(join(client, hyper::upgrade::on(&mut response)));
    }
    drop_hop_headers(response.headers_mut());
    // Else one answer from an old server would close the client's connection.
    *response.version_mut() = Version::HTTP_11;
    // A server that has refused an upload may read no more of it, and the client would wait for ever.
    // So the connection goes when the refusal's body does.
    let is_refusal = response.status() >= StatusCode::BAD_REQUEST;
    let hang_up = is_refusal.then(|| AbortOnDropHandle::new(connection));
    Ok(response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &hang_up;
            error
        }))
    }))
}

/// Carries a WebSocket, or whatever else the two have agreed on, until either breaks off.
pub async fn join(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await;
    }
}

/// Removes what describes one connection rather than the message, except for a wish to upgrade.
pub fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in [CONNECTION.as_str(), PROXY_AUTHORIZATION.as_str(), TE.as_str(), "keep-alive"] {
        headers.remove(name);
    }
    if headers.contains_key(UPGRADE) {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}
