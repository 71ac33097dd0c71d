//! One exchange with a server in a guest, buffered in neither direction.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, PROXY_AUTHORIZATION, TE, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Version};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use orchestrator::Connection;

pub(super) async fn relay(mut request: Request, connection: Connection) -> hyper::Result<Response> {
    let Connection { stream, ended, .. } = connection;
    let client = hyper::upgrade::on(&mut request);
    drop_hop_headers(request.headers_mut());
    *request.version_mut() = Version::HTTP_11;

    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Dropping the connection fails the response's body, and that breaks the client's stream.
    tokio::spawn(ended.clone().run_until_cancelled_owned(connection.with_upgrades()));
    let mut response = sender.send_request(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(
            ended.run_until_cancelled_owned(join(client, hyper::upgrade::on(&mut response))),
        );
    }
    drop_hop_headers(response.headers_mut());
    // Else one answer from an old server would close the client's connection.
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

/// Carries a WebSocket, or whatever else the two have agreed on, until either breaks off.
async fn join(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await;
    }
}

/// Removes what describes one connection rather than the message, except for a wish to upgrade.
fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in [CONNECTION.as_str(), PROXY_AUTHORIZATION.as_str(), TE.as_str(), "keep-alive"] {
        headers.remove(name);
    }
    if headers.contains_key(UPGRADE) {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}
