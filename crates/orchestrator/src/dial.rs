//! Connections to a guest's ports.

use std::io;
use std::time::Duration;

use envd_proto::connect::Code;
use envd_proto::net::ENVD_PORT;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::handle::View;
use crate::idle::InUse;
use crate::link::{Link, Valve};
use crate::node::Node;

/// How long a guest may take to accept a connection. It may be frozen for a capture meanwhile.
const LIMIT: Duration = Duration::from_secs(30);

/// A connection to a port of a guest.
#[derive(Debug)]
#[non_exhaustive]
pub struct Connection {
    /// The connection.
    pub stream: TcpStream,
    /// Cancelled when the sandbox pauses or ends. The stream itself just falls silent.
    pub ended: CancellationToken,
    /// To read the stream through, so that no write is acknowledged and then lost to a pause.
    pub valve: Valve,
    /// To be kept for as long as the stream is.
    pub in_use: InUse,
}

pub(crate) async fn dial(node: &Node, id: &str, port: u16) -> Result<Connection> {
    loop {
        let sandbox = node.handle(id)?;
        let in_use = sandbox.gate.enter().await;
        // It may have left for another node while the gate was shut.
        let view = node.handle(id)?.view();
        if port == ENVD_PORT {
            sandbox.monitor.used.notify_one();
        }
        let link = view.link.as_ref().ok_or_else(|| Error::Paused(id.to_owned()))?;
        let outcome =
            link.ended.run_until_cancelled(timeout(LIMIT, reach(&view, link, port))).await;
        // If that VM has ended, the sandbox now is paused, gone, or in another.
        if let Some(stream) = outcome.filter(|_| !link.ended.is_cancelled()) {
            let stream = stream.map_err(|elapsed| failed(port, elapsed.into())).flatten()?;
            let ended = link.ended.child_token();
            return Ok(Connection { stream, ended, valve: link.valve(), in_use });
        }
    }
}

/// Tries the guest's own address, and then, through envd, its loopback.
async fn reach(view: &View, link: &Link, port: u16) -> Result<TcpStream> {
    match connect(link, port).await {
        Err(Error::PortClosed(_)) if view.sandbox.ingress.loopback => {}
        outcome => return outcome,
    }
    let envd = connect(link, ENVD_PORT).await?;
    envd_client::tunnel(envd, &view.control_key, port).await.map_err(|error| match error {
        // An envd from before there were tunnels does not know the route.
        envd_client::Error::Refused { code: Code::Unavailable | Code::NotFound, .. } => {
            Error::PortClosed(port)
        }
        other => other.into(),
    })
}

async fn connect(link: &Link, port: u16) -> Result<TcpStream> {
    link.connect(port).await.map_err(|source| failed(port, source))
}

fn failed(port: u16, source: io::Error) -> Error {
    match source.kind() {
        io::ErrorKind::ConnectionRefused => Error::PortClosed(port),
        _ => Error::Io { action: format!("connect to port {port}"), source },
    }
}
