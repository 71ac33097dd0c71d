//! The guest's name server.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use envd_proto::net::GATEWAY_ADDRESS;
use rustix::mount::MountPropagationFlags;
use rustix::net::RecvFlags;
use rustix::thread::UnshareFlags;
use sandbox_net::{Config, Network};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use crate::guest::Guest;
use crate::world::{self, INSTANCE, Netns, at, config, start};

/// Asks for the address of `a.test`.
pub(crate) const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
const RECORD: &[u8] = b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xc6\x33\x64\x07";

fn answer_to(query: &[u8]) -> Vec<u8> {
    [&query[..2], b"\x81\x80\0\x01\0\x01", &query[8..], RECORD].concat()
}

pub(crate) fn response_code(answer: &[u8]) -> u8 {
    answer[3] & 0xf
}

/// Answers every query, over UDP and TCP.
pub(crate) fn serve_resolver(netns: &Netns, address: SocketAddr) {
    let udp = netns.udp(address);
    let tcp = netns.tcp();
    tcp.bind(address).unwrap();
    let listener = tcp.listen(16).unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((len, client)) = udp.recv_from(&mut query).await {
            udp.send_to(&answer_to(&query[..len]), client).await.unwrap();
        }
    });
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let query = receive(&mut client).await.unwrap();
            send(&mut client, &answer_to(&query)).await;
        }
    });
}

pub(crate) async fn send(stream: &mut TcpStream, message: &[u8]) {
    stream.write_u16(message.len().try_into().unwrap()).await.unwrap();
    stream.write_all(message).await.unwrap();
}

pub(crate) async fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn udp_client(guest: &Guest) -> UdpSocket {
    let socket = guest.udp(at("0.0.0.0", 0));
    socket.connect((GATEWAY_ADDRESS, 53)).await.unwrap();
    socket
}

pub(crate) async fn tcp_client(guest: &Guest) -> io::Result<TcpStream> {
    guest.tcp().connect((GATEWAY_ADDRESS, 53).into()).await
}

pub(crate) async fn ask(guest: &Guest, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = udp_client(guest).await;
    let mut answer = [0; 1024];
    socket.send(query).await?;
    let len = socket.recv(&mut answer).await?;
    Ok(answer[..len].to_vec())
}

async fn assert_resolves(guest: &Guest) {
    assert_eq!(ask(guest, QUERY).await.unwrap(), answer_to(QUERY));
    let mut stream = tcp_client(guest).await.unwrap();
    for _ in 0..2 {
        send(&mut stream, QUERY).await;
        assert_eq!(receive(&mut stream).await.unwrap(), answer_to(QUERY));
    }
}

#[test]
#[ignore = "needs root"]
fn queries_go_to_the_resolver_in_resolv_conf() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "nameserver 127.0.0.53\n").unwrap();
    world::on_thread(|| {
        world::unshare(UnshareFlags::NEWNS);
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .unwrap();
        rustix::mount::mount_bind(file.path(), "/etc/resolv.conf").unwrap();
        world::run(async |world| {
            serve_resolver(&world.host, at("127.0.0.53", 53));
            let network = Network::start(Config::new(INSTANCE)).await.unwrap();
            let (_namespace, guest) = Guest::create(&network).await;
            assert_resolves(&guest).await;
        });
    });
}

#[test]
#[ignore = "needs root"]
fn a_private_resolver_takes_over_from_dead_and_silent_ones() {
    world::run(async |world| {
        let mut config = config(INSTANCE);
        config.name_servers =
            vec![at("127.0.0.1", 53), at("127.0.0.2", 53), at(world::DENIED[0], 53)];
        let _silent = world.host.udp(config.name_servers[1]);
        serve_resolver(&world.outside, config.name_servers[2]);
        let (_namespace, guest) = Guest::create(&Network::start(config).await.unwrap()).await;
        assert_resolves(&guest).await;
    });
}

#[test]
#[ignore = "needs root"]
fn what_cannot_be_answered_gets_a_failure() {
    world::run(async |world| {
        let (_namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        assert_eq!(response_code(&ask(&guest, QUERY).await.unwrap()), 2, "server failure");

        serve_resolver(&world.host, at("127.0.0.53", 53));
        let mut update = QUERY.to_vec();
        update[2] = 5 << 3;
        assert_eq!(response_code(&ask(&guest, &update).await.unwrap()), 4, "not implemented");
        udp_client(&guest).await.send(b"junk").await.unwrap();
        assert_resolves(&guest).await;
    });
}

#[test]
#[ignore = "needs root"]
fn a_guest_with_too_many_queries_delays_only_itself() {
    world::run(async |world| {
        let resolver = world.host.udp(at("127.0.0.53", 53));
        let network = start(INSTANCE).await;
        let (_busy, busy) = Guest::create(&network).await;
        let (_calm, calm) = Guest::create(&network).await;

        let flood = udp_client(&busy).await;
        for _ in 0..64 {
            flood.send(QUERY).await.unwrap();
        }
        let mut query = [0; QUERY.len()];
        for _ in 0..32 {
            resolver.recv(&mut query).await.unwrap();
        }
        let other = [b"\x56\x78", &QUERY[2..]].concat();
        udp_client(&calm).await.send(&other).await.unwrap();
        resolver.recv(&mut query).await.unwrap();
        assert_eq!(query[..], other, "the 33rd query of the flood was let through");

        // The unanswered ones run out of time, which makes room for the rest.
        flood.recv(&mut query).await.unwrap();
        assert_eq!(response_code(&query), 2);
        resolver.recv(&mut query).await.unwrap();
        assert_eq!(query, QUERY);
    });
}

#[test]
#[ignore = "needs root"]
fn a_ninth_connection_waits_until_an_idle_one_is_closed() {
    world::run(async |world| {
        serve_resolver(&world.host, at("127.0.0.53", 53));
        let (_namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let mut idle = Vec::new();
        for _ in 0..8 {
            idle.push(tcp_client(&guest).await.unwrap());
        }
        let mut ninth = tcp_client(&guest).await.unwrap();
        send(&mut ninth, QUERY).await;
        assert_eq!(receive(&mut ninth).await.unwrap(), answer_to(QUERY));

        let is_closed = |stream| {
            rustix::net::recv(stream, &mut [0; 1], RecvFlags::DONTWAIT)
                .is_ok_and(|(len, _)| len == 0)
        };
        assert!(idle.iter().any(is_closed));
    });
}

#[test]
#[ignore = "needs root"]
fn dns_restarts_on_adoption_and_is_not_refused_while_it_is_down() {
    world::run(async |world| {
        serve_resolver(&world.host, at("127.0.0.53", 53));
        let (namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let _lingering = tcp_client(&guest).await.unwrap();
        assert_resolves(&guest).await;

        let survivor = Netns::of(&namespace);
        drop(namespace);
        let namespace = start(INSTANCE).await.adopt(survivor.0).await.unwrap();
        assert_resolves(&guest).await;

        // The ninth connection is not accepted, so it ends with a reset. The answer to a later
        // query shows that its handshake has arrived.
        let mut open = Vec::new();
        for _ in 0..9 {
            open.push(tcp_client(&guest).await.unwrap());
        }
        ask(&guest, QUERY).await.unwrap();
        namespace.destroy().await.unwrap();
        for connection in &mut open {
            receive(connection).await.unwrap_err();
        }

        // If the DNS connection or query were refused, that refusal would arrive before the refusal of the
        // later datagram to another port.
        let query = udp_client(&guest).await;
        let other = guest.udp(at("0.0.0.0", 0));
        other.connect((GATEWAY_ADDRESS, 54)).await.unwrap();
        let mut connecting = pin!(tcp_client(&guest));
        tokio::time::timeout(Duration::ZERO, &mut connecting).await.unwrap_err();
        query.send(QUERY).await.unwrap();
        other.send(QUERY).await.unwrap();
        assert_eq!(other.recv(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert!(query.take_error().unwrap().is_none());
        assert_eq!(guest.counter("Tcp", "AttemptFails"), 0, "the connection was refused");
    });
}
