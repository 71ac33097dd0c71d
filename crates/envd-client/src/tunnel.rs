//! Tunnels to servers that listen only on the guest's loopback interface.

use bytes::Bytes;
use envd_proto::connect;
use envd_proto::control::{self, Tunnel};
use http::StatusCode;
use http::header::{CONNECTION, UPGRADE};
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::Error;
use crate::client::{post, refusal};

/// Asks the envd at the other end of `stream` to connect the stream to `port` on the guest's loopback
/// interface, and returns the stream. This works only for protocols in which the client speaks first.
///
/// If nothing listens on the port, envd refuses with [`Unavailable`](connect::Code::Unavailable).
pub async fn tunnel(stream: TcpStream, control_key: &str, port: u16) -> Result<TcpStream, Error> {
    let request = post(control::TUNNEL, connect::UNARY_CONTENT_TYPE)
        .header(control::KEY_HEADER, control_key)
        .header(CONNECTION, "upgrade")
        .header(UPGRADE, "tcp")
        .body(Full::new(Bytes::from(serde_json::to_vec(&Tunnel::to(port))?)))?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let ask = async move {
        let response = sender.send_request(request).await?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => Ok(()),
            _ => Err(refusal(response).await),
        }
    };
    let (answer, connection) = tokio::join!(ask, connection.without_shutdown());
    answer?;
    match connection? {
        parts if parts.read_buf.is_empty() => Ok(parts.io.into_inner()),
        _ => Err(connect::Code::Unknown.because("the server spoke before its client").into()),
    }
}
