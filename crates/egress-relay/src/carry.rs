//! One connection, from its first bytes to its end.
//!
//! A connection that is refused, cut or broken is reset and not closed, so that neither side takes what it has
//! got for all there was.

use std::io::{self, Cursor};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional_with_sizes,
};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::http::{self, Remote};
use crate::opening::{Opening, classify, classify_greeting};
use crate::protocol::{Protocol, Question, UPLINK, Verdict};
use crate::server::{Answer, ask, report};
use crate::ticket::Ticket;
use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest's own keepalives end at the relay, so the relay sends some when a connection has been silent this long.
const KEEPALIVE: Duration = Duration::from_secs(60);
const BUFFER: usize = 32 << 10;

/// A connection's stream, in the clear or inside TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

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
    /// How many of them the remote server has got already. They never make a whole line, and so no request.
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
}

/// Returns a connection to an address that the ticket's hostname has. That is `unused`, if the guest chose such an
/// address itself.
pub(crate) async fn reach_hostname(
    ticket: &Ticket,
    unused: Option<TcpStream>,
) -> Answer<TcpStream> {
    let connection = ticket.connection();
    let addresses: Vec<Ipv4Addr> = ask(Question::Addresses(connection.clone())).await?;
    if let Some(unused) = unused.filter(|_| addresses.contains(connection.address.ip())) {
        return Ok(unused);
    }
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in addresses {
        match connect(SocketAddrV4::new(address, connection.address.port())).await {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    let name = connection.protocol.hostname().unwrap_or_default();
    Err(report(format!("{name} cannot be reached: {failure}")).await)
}

async fn connect(address: SocketAddrV4) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    // Whatever the address is, the connection must leave the namespace, and so pass the filters on its way out.
    socket.bind_device(Some(UPLINK.as_bytes()))?;
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(address.into())).await??;
    prepare(&stream).map(|()| stream)
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    stream.set_nodelay(true)?;
    stream.set_zero_linger()
}

/// Has the socket send all that it holds when it is dropped, and not a reset.
pub(crate) fn close_gently(stream: &TcpStream) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(stream, None)?)
}

/// Returns `guest` as a stream from which `start` is read once more.
fn replaying(start: Vec<u8>, guest: TcpStream) -> io::Result<impl Stream> {
    close_gently(&guest)?;
    let (reader, writer) = guest.into_split();
    Ok(tokio::io::join(Cursor::new(start).chain(reader), writer))
}
