//! The guest's name server: a forwarder that listens in the guest's namespace and sends queries on from the
//! host's namespace.
//!
//! Each guest has its own forwarder with its own limits, so a guest that floods it delays only itself. Once a
//! limit is reached, queries wait in the kernel's bounded socket buffers. Both UDP and TCP queries are read
//! as whole messages, and every message goes through [`Resolver::answer`].

mod message;
mod resolver;
mod upstream;

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use envd_proto::net::GATEWAY_ADDRESS;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::hostname::DNS_PORT;
pub(crate) use resolver::Resolver;
use upstream::Transport;
pub(crate) use upstream::host_name_servers;

const MAX_UDP_QUERIES: usize = 32;
const MAX_TCP_CONNECTIONS: usize = 8;
const MAX_UDP_QUERY_LEN: usize = 1500;
/// How long a TCP client has for each query, from the start of the wait for the query to the answer's last byte.
/// So an idle connection is closed after this time too.
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a socket fails, as it does when the process is out of descriptors.
const BACKOFF: Duration = Duration::from_millis(100);

/// The sockets that listen for DNS queries, on the address of the guest's default gateway.
pub(crate) struct Listeners {
    udp: OwnedFd,
    tcp: OwnedFd,
}

impl Listeners {
    /// Binds both sockets in the calling thread's namespace.
    pub(crate) fn bind() -> io::Result<Self> {
        let bind = |kind| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
            // The sockets of the previous forwarder in this namespace may not have closed yet.
            sockopt::set_socket_reuseaddr(&socket, true)?;
            sockopt::set_socket_reuseport(&socket, true)?;
            rustix::net::bind(&socket, &SocketAddrV4::new(GATEWAY_ADDRESS, DNS_PORT))?;
            io::Result::Ok(socket)
        };
        let udp = bind(SocketType::DGRAM)?;
        let tcp = bind(SocketType::STREAM)?;
        rustix::net::listen(&tcp, 64)?;
        Ok(Self { udp, tcp })
    }
}

/// A running forwarder. Dropping it stops it soon after.
#[derive(Debug)]
pub(crate) struct Forwarder {
    /// Sending on this channel, or dropping it, stops the task. The task keeps its receiver until its sockets
    /// are closed, which lets `stop()` wait for that.
    stop: watch::Sender<()>,
}

impl Forwarder {
    pub(crate) fn start(listeners: Listeners, resolver: Arc<Resolver>) -> io::Result<Self> {
        let udp = Arc::new(UdpSocket::from_std(listeners.udp.into())?);
        let tcp = TcpListener::from_std(listeners.tcp.into())?;
        let (stop, mut stopped) = watch::channel(());
        tokio::spawn(async move {
            let mut queries = JoinSet::new();
            let mut connections = JoinSet::new();
            tokio::select! {
                () = serve_udp(udp, &resolver, &mut queries) => {}
                () = serve_tcp(tcp, &resolver, &mut connections) => {}
                () = resolver.prefetch() => {}
                _ = stopped.changed() => {}
            }
            queries.shutdown().await;
            connections.shutdown().await;
        });
        Ok(Self { stop })
    }

    /// Returns once every socket is closed.
    pub(crate) async fn stop(&self) {
        self.stop.send_replace(());
        self.stop.closed().await;
    }
}

async fn serve_udp(socket: Arc<UdpSocket>, resolver: &Arc<Resolver>, queries: &mut JoinSet<()>) {
    loop {
        make_room(queries, MAX_UDP_QUERIES).await;
        let mut query = Vec::with_capacity(MAX_UDP_QUERY_LEN);
        let client = match socket.recv_buf_from(&mut query).await {
            Ok((_, client)) => client,
            Err(error) => {
                back_off(error).await;
                continue;
            }
        };
        let socket = socket.clone();
        let resolver = resolver.clone();
        queries.spawn(async move {
            if let Some(answer) = resolver.answer(query, Transport::Udp).await
                && let Err(error) = socket.send_to(&answer, client).await
            {
                tracing::debug!(%error, "cannot send a DNS answer to a guest");
            }
        });
    }
}

async fn serve_tcp(listener: TcpListener, resolver: &Arc<Resolver>, connections: &mut JoinSet<()>) {
    loop {
        make_room(connections, MAX_TCP_CONNECTIONS).await;
        match listener.accept().await {
            Ok((mut client, _)) => {
                let resolver = resolver.clone();
                connections.spawn(async move {
                    while let Ok(Ok(())) =
                        timeout(TCP_TIMEOUT, serve_query(&mut client, &resolver)).await
                    {
                    }
                });
            }
            Err(error) => back_off(error).await,
        }
    }
}

async fn serve_query(client: &mut TcpStream, resolver: &Resolver) -> io::Result<()> {
    let query = upstream::read_framed(client).await?;
    let answer = resolver.answer(query, Transport::Tcp).await.ok_or(io::ErrorKind::InvalidData)?;
    upstream::write_framed(client, &answer).await
}

/// Waits until fewer than `limit` tasks are running.
pub(crate) async fn make_room(tasks: &mut JoinSet<()>, limit: usize) {
    while tasks.try_join_next().is_some() {}
    if tasks.len() >= limit {
        tasks.join_next().await;
    }
}

async fn back_off(error: io::Error) {
    tracing::warn!(%error, "cannot receive a guest's DNS query");
    sleep(BACKOFF).await;
}
