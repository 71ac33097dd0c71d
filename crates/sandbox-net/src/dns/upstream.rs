//! Getting one DNS query answered by a name server.
//!
//! The operator's name servers are queried from the host's namespace. A policy's name servers are queried
//! from the guest's namespace, so that the host's table blocks the forwarder from every address that it
//! blocks the guest from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::hostname::DNS_PORT;
use crate::slot::Slot;

/// The total time for one query, divided evenly among the name servers. Guests retry after five seconds.
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

/// Name servers, and where to ask them from.
pub(super) struct Upstream<'a> {
    pub(super) servers: &'a [SocketAddr],
    /// The slot whose namespace the queries are sent from, or `None` for the host's namespace.
    pub(super) from: Option<&'a Arc<Slot>>,
}

impl Upstream<'_> {
    /// Asks the servers in order, and returns the first answer, or `None` if no server answers in time.
    pub(super) async fn ask(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        for &server in self.servers {
            let share = QUERY_TIMEOUT / u32::try_from(self.servers.len()).unwrap_or(u32::MAX);
            let result = match transport {
                Transport::Udp => timeout(share, self.ask_udp(server, query)).await,
                Transport::Tcp => timeout(share, self.ask_tcp(server, query)).await,
            };
            match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(answer) => return Some(answer),
                Err(error) => tracing::debug!(%server, %error, "a name server did not answer"),
            }
        }
        None
    }

    /// Asks `server` over UDP. Each query has a socket of its own, so an answer cannot reach the wrong guest.
    async fn ask_udp(&self, server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
        let any: IpAddr = if server.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = self.open(move || std::net::UdpSocket::bind((any, 0))).await?;
        socket.set_nonblocking(true)?;
        let socket = UdpSocket::from_std(socket)?;
        socket.connect(server).await?;
        socket.send(query).await?;
        let mut answer = Vec::with_capacity(u16::MAX.into());
        while !answer.starts_with(&query[..2]) {
            answer.clear();
            socket.recv_buf(&mut answer).await?;
        }
        Ok(answer)
    }

    async fn ask_tcp(&self, server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
        let new = if server.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 };
        let mut stream = self.open(new).await?.connect(server).await?;
        write_framed(&mut stream, query).await?;
        read_framed(&mut stream).await
    }

    async fn open<T: Send + 'static>(
        &self,
        socket: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        match self.from {
            Some(slot) => slot.inside(socket).await,
            None => socket(),
        }
    }
}

pub(super) async fn read_framed(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&len.to_be_bytes(), message].concat()).await
}

/// The resolvers that the host's own programs use.
pub(crate) fn host_name_servers() -> io::Result<Vec<SocketAddr>> {
    match fs::read("/etc/resolv.conf") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(name_servers("")),
        contents => Ok(name_servers(&String::from_utf8_lossy(&contents?))),
    }
}

/// Parses `resolv.conf`. Like the C library, it takes the first three name servers, and falls back on
/// localhost if there are none.
fn name_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let servers: Vec<_> = resolv_conf
        .lines()
        .filter_map(|line| {
            line.strip_prefix("nameserver")?.split(['#', ';']).next()?.split_whitespace().next()
        })
        .filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, DNS_PORT)))
        .take(3)
        .collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, DNS_PORT).into()] } else { servers }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(resolv_conf: &str) -> Vec<String> {
        name_servers(resolv_conf).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn name_servers_are_read_in_order_past_comments_and_junk() {
        let file = "# nameserver 192.0.2.9\nsearch example\nnameserver 127.0.0.53# stub\n\
                    nameserver junk\nnameserver\nnameserver\t2001:db8::1\n";
        assert_eq!(parsed(file), ["127.0.0.53:53", "[2001:db8::1]:53"]);
    }

    #[test]
    fn a_host_that_names_no_server_is_its_own() {
        assert_eq!(parsed("options edns0\n"), ["127.0.0.1:53"]);
    }
}
