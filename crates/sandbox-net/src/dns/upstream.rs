//! Getting one DNS query answered by the host's resolvers.
//!
//! Only a message's header is read, and the rest passes unchanged. A resolver takes what it gets
//! for the host's own words, so nothing but a plain query is passed on: no update, no notification.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use std::{fs, io};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::PORT;

/// The time for one query, which the resolvers share. Guests ask again after five seconds.
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);

const HEADER_LEN: usize = 12;
// In the header's third byte.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
// In its fourth.
const RECURSION_AVAILABLE: u8 = 0x80;
const SERVER_FAILURE: u8 = 2;
const NOT_IMPLEMENTED: u8 = 4;

#[derive(Clone, Copy)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

/// The first answer that `servers` give, tried in order, or else a failure to send in its place.
/// `None` if the message deserves no reply.
pub(super) async fn answer(
    query: Vec<u8>,
    transport: Transport,
    servers: &[SocketAddr],
) -> Option<Vec<u8>> {
    if query.len() < HEADER_LEN || query[2] & RESPONSE != 0 {
        return None;
    }
    if query[2] & OPCODE != 0 {
        return Some(failure(query, NOT_IMPLEMENTED));
    }
    for &server in servers {
        let share = QUERY_TIMEOUT / u32::try_from(servers.len()).unwrap_or(u32::MAX);
        let result = match transport {
            Transport::Udp => timeout(share, ask_udp(server, &query)).await,
            Transport::Tcp => timeout(share, ask_tcp(server, &query)).await,
        };
        match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(answer) => return Some(answer),
            Err(error) => tracing::debug!(%server, %error, "a name server did not answer"),
        }
    }
    Some(failure(query, SERVER_FAILURE))
}

/// Turns a query into its own refusal.
fn failure(mut query: Vec<u8>, code: u8) -> Vec<u8> {
    query[2] |= RESPONSE;
    query[3] = RECURSION_AVAILABLE | code;
    query
}

/// Each query has a socket of its own, so an answer cannot reach the wrong guest.
async fn ask_udp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(u16::MAX.into());
    while !answer.starts_with(&query[..2]) {
        answer.clear();
        socket.recv_buf(&mut answer).await?;
    }
    Ok(answer)
}

async fn ask_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, query).await?;
    read_framed(&mut stream).await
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

/// Like the C library, takes the first three, and falls back on this machine.
fn name_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let servers: Vec<_> = resolv_conf
        .lines()
        .filter_map(|line| {
            line.strip_prefix("nameserver")?.split(['#', ';']).next()?.split_whitespace().next()
        })
        .filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, PORT)))
        .take(3)
        .collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, PORT).into()] } else { servers }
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

    #[tokio::test]
    async fn what_is_not_a_query_gets_no_reply() {
        assert_eq!(answer(vec![0; HEADER_LEN - 1], Transport::Udp, &[]).await, None);
        assert_eq!(answer(vec![RESPONSE; HEADER_LEN], Transport::Udp, &[]).await, None);
    }
}
