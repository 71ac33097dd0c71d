//! Firecracker's HTTP API, on the socket in its jail.

use std::io;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use vmm::{Context, Error, Process};

use crate::jail::{Jail, SOCKET};

const MAX_REPLY: usize = 64 << 10;

/// Makes one API call. Each call has its own connection, so a late reply to a cancelled call cannot confuse
/// the next.
pub(crate) async fn call(
    jail: &Jail,
    method: Method,
    path: &str,
    body: Value,
) -> Result<(), Error> {
    let action = format!("{method} {path} on Firecracker");
    let stream = Process::connect(jail, SOCKET).await?;
    let exchange = async {
        let request = Request::builder().method(method).uri(path);
        let request = request.header(CONTENT_TYPE, "application/json");
        let request = request.body(Full::new(Bytes::from(body.to_string())))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, reply) = sender.send_request(request).await?.into_parts();
        let reply = Limited::new(reply, MAX_REPLY).collect().await?.to_bytes();
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, reply))
    };
    let (status, reply) = exchange.await.map_err(io::Error::other).cannot(&action)?;
    if status.is_success() {
        return Ok(());
    }
    let fault = serde_json::from_slice::<Value>(&reply).unwrap_or_default();
    let message = fault["fault_message"].as_str().map_or_else(|| status.to_string(), str::to_owned);
    Err(Error::Refused { action, message })
}
