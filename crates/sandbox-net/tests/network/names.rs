//! Egress policies by name, and what they do to DNS.

use std::net::{Ipv4Addr, SocketAddr};

use sandbox_net::{Namespace, Policy};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

use crate::dns::{QUERY, ask, receive, response_code, send};
use crate::dns::{serve_resolver, tcp_client};
use crate::guest::Guest;
use crate::policy::{ELSEWHERE, denying, only};
use crate::world::{self, DENIED, HOST, INSTANCE, INTERNET, Netns, World};
use crate::world::{assert_echoes, at, start, until};

const SERVER_FAILURE: u8 = 2;
const REFUSED: u8 = 5;

fn query(name: &str) -> Vec<u8> {
    let labels = name
        .split('.')
        .map(|label| [&[label.len().try_into().unwrap()], label.as_bytes()].concat());
    [&QUERY[..12], &labels.collect::<Vec<_>>().concat(), b"\0\0\x01\0\x01"].concat()
}

/// Makes every name an alias of `cdn`, whose addresses depend on the name's first letters.
fn answer_to(query: &[u8]) -> Vec<u8> {
    let addresses = match query[13..] {
        [b'm', group, ..] => (0..25).map(|n| Ipv4Addr::new(198, 18, group, n)).collect(),
        [b'p', ..] => [DENIED[0], HOST].map(|it| it.parse().unwrap()).to_vec(),
        [b'e', ..] => vec![ELSEWHERE.parse().unwrap()],
        _ => vec![INTERNET.parse().unwrap()],
    };
    let count = u8::try_from(addresses.len() + 1).unwrap();
    let mut answer = [&query[..2], b"\x81\x80\0\x01\0", &[count], &query[8..]].concat();
    answer.extend(b"\xc0\x0c\0\x05\0\x01\0\0\x0e\x10\0\x05");
    let alias = 0xc000 | u16::try_from(answer.len()).unwrap();
    answer.extend(b"\x03cdn\0");
    for address in addresses {
        answer.extend(alias.to_be_bytes());
        answer.extend(b"\0\x01\0\x01\0\0\x0e\x10\0\x04".iter().chain(&address.octets()));
    }
    answer
}

/// Starts the host's resolver, which reports each query, and a guest under `policy`.
async fn set_up(
    world: &World,
    policy: &Policy,
) -> (Namespace, Guest, mpsc::UnboundedReceiver<Vec<u8>>) {
    let socket = world.host.udp(at("127.0.0.53", 53));
    let (report, queries) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((len, client)) = socket.recv_from(&mut query).await {
            report.send(query[..len].to_vec()).ok();
            socket.send_to(&answer_to(&query[..len]), client).await.unwrap();
        }
    });
    let namespace = start(INSTANCE).await.create(0).await.unwrap();
    namespace.set_policy(policy).await.unwrap();
    let guest = Guest::boot(&namespace);
    (namespace, guest, queries)
}

async fn look_up(guest: &Guest, name: &str) -> u8 {
    response_code(&ask(guest, &query(name)).await.unwrap())
}

#[test]
#[ignore = "needs root"]
fn an_allowed_name_opens_its_public_addresses_while_it_is_allowed() {
    world::run(async |world| {
        let (namespace, guest, _) = set_up(&world, &only(&["*.a.test", "*.b.test"])).await;
        guest.assert_refused(INTERNET).await;
        let answer = ask(&guest, &query("x.y.A.test")).await.unwrap();
        assert_eq!(answer[answer.len() - 10..][..4], 10_u32.to_be_bytes(), "the TTL");
        let (mut kept, _) = guest.dial(INTERNET).await.unwrap();
        guest.assert_refused(ELSEWHERE).await;
        for name in ["e.b.test", "p.b.test", "x.b.test"] {
            assert_eq!(look_up(&guest, name).await, 0);
        }
        let (mut cut, _) = guest.dial(ELSEWHERE).await.unwrap();
        guest.assert_refused(DENIED[0]).await;
        guest.assert_refused(HOST).await;

        namespace.set_policy(&only(&["*.a.test"])).await.unwrap();
        assert_echoes(&mut kept).await;
        // The relay resets it, without waiting for the guest to send.
        cut.read_u8().await.unwrap_err();
    });
}

#[test]
#[ignore = "needs root"]
fn a_name_that_was_resolved_earlier_opens_once_it_is_allowed() {
    world::run(async |world| {
        let (namespace, guest, _) = set_up(&world, &denying(&[ELSEWHERE])).await;
        assert_eq!([look_up(&guest, "x.a.test").await, look_up(&guest, "e.test").await], [0, 0]);
        guest.assert_refused(ELSEWHERE).await;
        let (mut stream, _) = guest.dial(INTERNET).await.unwrap();
        namespace.set_policy(&only(&["*.a.test"])).await.unwrap();
        assert_echoes(&mut stream).await;
        guest.assert_refused(ELSEWHERE).await;
    });
}

#[test]
#[ignore = "needs root"]
fn a_guest_that_wakes_knowing_an_allowed_hosts_address_reaches_it() {
    world::run(async |world| {
        let (namespace, guest, _) = set_up(&world, &only(&["a.test"])).await;
        let slot = Netns::of(&namespace);
        until(|| slot.sh("nft list set ip guest resolved").contains(INTERNET)).await;
        guest.dial(INTERNET).await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn without_the_internet_only_bare_questions_about_allowed_names_leave() {
    world::run(async |world| {
        let (namespace, guest, mut queries) = set_up(&world, &only(&[])).await;
        assert_eq!(look_up(&guest, "x.a.test").await, REFUSED);
        let mut policy = denying(&["0.0.0.0/0"]);
        policy.allow = only(&["*.a.test", INTERNET]).allow;
        namespace.set_policy(&policy).await.unwrap();
        for name in ["a.test", "xa.test", "x.a.test.b"] {
            assert_eq!(look_up(&guest, name).await, REFUSED, "{name}");
        }
        let mut stream = tcp_client(&guest).await.unwrap();
        send(&mut stream, QUERY).await;
        assert_eq!(response_code(&receive(&mut stream).await.unwrap()), REFUSED);

        ask(&guest, &[&query("x.a.test")[..], b"more"].concat()).await.unwrap();
        assert_eq!(queries.recv().await.unwrap(), query("x.a.test"));
    });
}

#[test]
#[ignore = "needs root"]
fn the_oldest_addresses_make_room_for_new_ones() {
    world::run(async |world| {
        let (namespace, guest, _) = set_up(&world, &only(&["*.test"])).await;
        let long = vec!["x".repeat(60); 4].join(".");
        look_up(&guest, "a.test").await;
        guest.dial(INTERNET).await.unwrap();
        for group in ('a'..='z').chain('A'..='Z') {
            assert_eq!(look_up(&guest, &format!("m{group}m.{long}.test")).await, 0);
        }
        namespace.set_policy(&only(&["*.test", "*.example"])).await.unwrap();
        let set = Netns::of(&namespace).sh("nft list set ip guest resolved");
        assert_eq!(set.matches("198.18.").count(), 1024);
        guest.assert_refused(INTERNET).await;
        look_up(&guest, "a.test").await;
        guest.dial(INTERNET).await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn a_policy_holds_while_one_server_gives_way_to_the_next() {
    world::run(async |world| {
        let policy = only(&["*.a.test"]);
        let (namespace, guest, _) = set_up(&world, &policy).await;
        look_up(&guest, "x.a.test").await;
        let (mut stream, _) = guest.dial(INTERNET).await.unwrap();
        let survivor = Netns::of(&namespace);
        drop(namespace);
        assert_echoes(&mut stream).await;
        guest.assert_refused(ELSEWHERE).await;

        let namespace = start(INSTANCE).await.adopt(survivor.0).await.unwrap();
        let (early, ()) = tokio::join!(look_up(&guest, "e.test"), async {
            guest.assert_refused(ELSEWHERE).await;
            tokio::join!(namespace.set_policy(&policy), assert_echoes(&mut stream)).0.unwrap();
        });
        assert_eq!(early, REFUSED);
        assert_echoes(&mut stream).await;
        guest.dial(INTERNET).await.unwrap();

        let survivor = Netns::of(&namespace);
        drop(namespace);
        let namespace = start(INSTANCE).await.adopt(survivor.0).await.unwrap();
        namespace.set_policy(&Policy::default()).await.unwrap();
        guest.dial(ELSEWHERE).await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn a_policys_name_servers_are_used_only_if_they_are_public() {
    world::run(async |world| {
        let (namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let using = |mut policy: Policy, server: SocketAddr| {
            policy.name_servers = vec![server];
            policy
        };
        for (netns, address) in [(&world.host, HOST), (&world.outside, DENIED[0])] {
            serve_resolver(netns, at(address, 53));
            namespace.set_policy(&using(Policy::default(), at(address, 53))).await.unwrap();
            assert_eq!(look_up(&guest, "a.test").await, SERVER_FAILURE, "{address}");
            let mut stream = tcp_client(&guest).await.unwrap();
            send(&mut stream, QUERY).await;
            assert_eq!(response_code(&receive(&mut stream).await.unwrap()), SERVER_FAILURE);
        }
        namespace.set_policy(&using(Policy::default(), at("127.0.0.53", 53))).await.unwrap_err();

        let public = at(ELSEWHERE, 5353);
        serve_resolver(&world.outside, public);
        namespace.set_policy(&using(Policy::default(), public)).await.unwrap();
        assert_eq!(look_up(&guest, "a.test").await, 0);
        namespace.set_policy(&using(only(&["*.b.test"]), public)).await.unwrap();
        let mut stream = tcp_client(&guest).await.unwrap();
        send(&mut stream, &query("x.b.test")).await;
        receive(&mut stream).await.unwrap();
        guest.dial(INTERNET).await.unwrap();
        guest.dial(ELSEWHERE).await.unwrap();
    });
}
