//! One connection, from its first bytes to its end.
//!
//! A connection that is refused, cut or broken is reset and not closed, so that neither side takes what it has
//! got for all there was.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::http::{self, Remote};
use crate::opening::{Opening, classify, classify_greeting};
use crate::protocol::{Protocol, Verdict};
use crate::sockets::{Stream, close_gently, connect, prepare, reach_hostname};
use crate::ticket::Ticket;
use crate::tls;

/// How long a server has to greet a client that speaks SSH.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
const BUFFER: usize = 32 << 10;

/// Carries the connection `guest`. If that is to a service, the server has connected `service` to it.
pub(crate) async fn carry(
    ticket: Arc<Ticket>,
    mut guest: TcpStream,
    service: Option<TcpStream>,
) -> io::Result<()> {
    prepare(&guest)?;
    let mut verdict = ticket.verdict(Protocol::Unknown).await.map_err(io::Error::other)?;
    let mut remote = match service {
        Some(service) => prepare(&service).map(|()| service)?,
        None => connect(ticket.connection().address).await?,
    };
    let mut start = Start::default();
    if verdict == Verdict::Inspect {
        let protocol = start.read(&mut guest, &mut remote).await?;
        verdict = ticket.verdict(protocol).await.map_err(io::Error::other)?;
    }

    let protocol = ticket.connection().protocol;
    if matches!(protocol, Protocol::Tls(Some(_))) {
        remote = reach_hostname(&ticket, Some(remote)).await.map_err(io::Error::other)?;
    }
    match verdict {
        Verdict::Pass => {
            remote.write_all(&start.bytes[start.forwarded..]).await?;
            copy_bidirectional_with_sizes(&mut guest, &mut remote, BUFFER, BUFFER).await?;
            close_gently(&guest).and(close_gently(&remote))
        }
        // It is plain HTTP, and its first request will name the host.
        Verdict::Inspect => {
            let unused = (start.forwarded == 0).then_some(remote);
            http::serve(ticket, replaying(start.bytes, guest)?, Remote::ByHost(unused)).await
        }
        Verdict::Http(headers) => {
            close_gently(&remote)?;
            let guest = replaying(start.bytes, guest)?;
            if let Protocol::Tls(Some(name)) = protocol {
                let (guest, remote) = tls::intercept(&ticket, name, guest, remote).await?;
                http::serve(ticket, guest, Remote::Chosen(remote, headers)).await
            } else {
                http::serve(ticket, guest, Remote::Chosen(Ok(Box::new(remote)), headers)).await
            }
        }
    }
}

/// What a guest has sent before its connection's protocol was known.
#[derive(Default)]
struct Start {
    bytes: Vec<u8>,
    /// How many of them the remote server has got already. They never make the whole first line of a request.
    forwarded: usize,
}

impl Start {
    async fn read(
        &mut self,
        guest: &mut TcpStream,
        remote: &mut TcpStream,
    ) -> io::Result<Protocol> {
        let mut greeting = [0; 4];
        loop {
            self.bytes.reserve(4096);
            let length = tokio::select! {
                biased;
                length = guest.read_buf(&mut self.bytes) => length?,
                length = remote.peek(&mut greeting) => return Ok(classify_greeting(&greeting[..length?])),
            };
            match classify(&self.bytes) {
                Opening::Known(Protocol::Ssh) => return self.confirm_ssh(remote).await,
                Opening::Known(protocol) => return Ok(protocol),
                _ if length == 0 => return Ok(Protocol::Other),
                Opening::Incomplete => {}
                Opening::UnfinishedLine => {
                    remote.write_all(&self.bytes[self.forwarded..]).await?;
                    self.forwarded = self.bytes.len();
                }
            }
        }
    }

    /// A connection is SSH only if its server says so too. Some wait for the client's first line before they do.
    async fn confirm_ssh(&mut self, remote: &mut TcpStream) -> io::Result<Protocol> {
        let line = self.bytes.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
        remote.write_all(&line[self.forwarded..]).await?;
        self.forwarded = line.len();
        let mut greeting = [0; 4];
        let length = timeout(GREETING_TIMEOUT, remote.peek(&mut greeting)).await??;
        Ok(classify_greeting(&greeting[..length]))
    }
}

/// Returns `guest` as a stream from which `start` is read once more.
fn replaying(start: Vec<u8>, guest: TcpStream) -> io::Result<impl Stream> {
    close_gently(&guest)?;
    let (reader, writer) = guest.into_split();
    Ok(tokio::io::join(Cursor::new(start).chain(reader), writer))
}
