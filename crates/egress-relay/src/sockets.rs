//! Connects to remote servers, and sets the options of both sides' sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::protocol::{Question, UPLINK};
use crate::server::{Answer, ask, report};
use crate::ticket::Ticket;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest's own keepalives end at the relay, so the relay sends some when a connection has been silent this long.
const KEEPALIVE: Duration = Duration::from_secs(60);

/// A connection's stream, in the clear or inside TLS.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// Returns a connection to an address that the ticket's hostname has. That is `unused`, if the guest chose such an
/// address itself.
pub(crate) async fn reach_hostname(
    ticket: &Ticket,
    unused: Option<TcpStream>,
) -> Answer<TcpStream> {
    let connection = ticket.connection();
    let addresses: Vec<Ipv4Addr> = ask(Question::Addresses(connection.clone())).await?;
    if let Some(unused) = unused.filter(|_| addresses.contains(connection.address.ip())) {
        ticket.note_reached(*connection.address.ip());
        return Ok(unused);
    }
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in addresses {
        match connect(SocketAddrV4::new(address, connection.address.port())).await {
            Ok(stream) => {
                ticket.note_reached(address);
                return Ok(stream);
            }
            Err(error) => failure = error,
        }
    }
    let name = connection.protocol.hostname().unwrap_or_default();
    Err(report(format!("{name} cannot be reached: {failure}")).await)
}

pub(crate) async fn connect(address: SocketAddrV4) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    // Whatever the address is, the connection must leave the namespace, and so pass the filters on its way out.
    socket.bind_device(Some(UPLINK.as_bytes()))?;
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(address.into())).await??;
    prepare(&stream).map(|()| stream)
}

/// Sets the options that each of the relay's sockets has.
pub(crate) fn prepare(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    stream.set_nodelay(true)?;
    stream.set_zero_linger()
}

/// Has the socket send all that it holds when it is dropped, and not a reset.
pub(crate) fn close_gently(stream: &TcpStream) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(stream, None)?)
}
