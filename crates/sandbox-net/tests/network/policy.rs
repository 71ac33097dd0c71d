//! Egress policies by address, and the operator's open ranges.

use std::io::ErrorKind;
use std::net::Ipv4Addr;

use sandbox_net::{Error, Network, Policy, parse_network};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::guest::Guest;
use crate::world::{self, DENIED, ECHO, HOST, INSTANCE, INTERNET, LAN, Netns};
use crate::world::{assert_echoes, at, config, start};

/// A second public address.
pub(crate) const ELSEWHERE: &str = "203.0.113.2";

/// A policy that denies everything except `allow`.
pub(crate) fn only(allow: &[&str]) -> Policy {
    let mut policy = Policy::default();
    policy.internet = false;
    policy.allow = allow.iter().map(|text| text.parse().unwrap()).collect();
    policy
}

pub(crate) fn denying(deny: &[&str]) -> Policy {
    let mut policy = Policy::default();
    policy.deny = deny.iter().map(|text| text.parse().unwrap()).collect();
    policy
}

#[test]
#[ignore = "needs root"]
fn denials_are_refusals_and_allow_beats_them() {
    world::run(async |_world| {
        let network = start(INSTANCE).await;
        let (namespace, guest) = Guest::create(&network).await;
        let (_other, other) = Guest::create(&network).await;
        let mut excepted = denying(&["0.0.0.0/0", ELSEWHERE]);
        excepted.allow = only(&["203.0.113.0/24"]).allow;
        let overlapping = denying(&["198.51.100.9/24", INTERNET, "198.51.101.0/24", "::/0"]);
        for policy in [denying(&[INTERNET]), only(&[ELSEWHERE]), excepted, overlapping] {
            namespace.set_policy(&policy).await.unwrap();
            guest.assert_refused(INTERNET).await;
            guest.dial(ELSEWHERE).await.unwrap();
        }
        assert_eq!(guest.ping(INTERNET).await.unwrap_err().kind(), ErrorKind::HostUnreachable);
        other.dial(INTERNET).await.unwrap();

        namespace.set_policy(&denying(&["198.51.100.6", "198.51.100.8"])).await.unwrap();
        guest.ping(INTERNET).await.unwrap();
        namespace.set_policy(&Policy::default()).await.unwrap();
        guest.dial(INTERNET).await.unwrap();
        assert_eq!(
            Netns::of(&namespace).sh("nft list tables"),
            "table ip slot\ntable ip backstop\n"
        );
    });
}

#[test]
#[ignore = "needs root"]
fn a_change_cuts_off_only_the_connections_that_it_denies() {
    world::run(async |world| {
        let (namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let (mut cut, _) = guest.dial(INTERNET).await.unwrap();
        let (mut kept, _) = guest.dial(ELSEWHERE).await.unwrap();
        let mut inward = namespace.connect(ECHO).await.unwrap();
        inward.read_u32().await.unwrap();
        let near = guest.udp(at("0.0.0.0", 0));
        let far = world.outside.udp(at(INTERNET, 9));
        near.send_to(b"?", at(INTERNET, 9)).await.unwrap();
        far.connect(far.recv_from(&mut [0]).await.unwrap().1).await.unwrap();

        namespace.set_policy(&only(&[ELSEWHERE])).await.unwrap();
        cut.write_u8(0).await.unwrap();
        assert_eq!(cut.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        far.send(b"!").await.unwrap();
        assert_eq!(far.recv(&mut [0]).await.unwrap_err().kind(), ErrorKind::HostUnreachable);
        assert_echoes(&mut kept).await;

        namespace.set_policy(&only(&[])).await.unwrap();
        assert_echoes(&mut inward).await;
        namespace.connect(ECHO).await.unwrap().read_u32().await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn the_longest_lists_are_installed_and_a_longer_one_changes_nothing() {
    world::run(async |_world| {
        let (namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let scattered = |base: u32| (0..1023).map(move |n| Ipv4Addr::from_bits(base + 2 * n));
        let mut policy = denying(&[INTERNET]);
        policy.deny.extend(
            scattered(0xc612_0000)
                .map(|it| sandbox_net::Denial::from(sandbox_net::Ipv4Net::from(it))),
        );
        policy.allow = scattered(0xc613_0000).map(|it| it.to_string().parse().unwrap()).collect();
        namespace.set_policy(&policy).await.unwrap();

        policy.deny.push(ELSEWHERE.parse().unwrap());
        assert!(matches!(namespace.set_policy(&policy).await, Err(Error::InvalidPolicy(_))));
        guest.assert_refused(INTERNET).await;
        guest.dial(ELSEWHERE).await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_operator_opens_a_private_range() {
    world::run(async |world| {
        let mut config = config(INSTANCE);
        config.open_ranges =
            ["192.168.5.0/24", LAN, "198.18.0.0/15"].map(|it| parse_network(it).unwrap()).into();
        let network = Network::start(config).await.unwrap();
        let (sibling, _guest) = Guest::create(&network).await;
        Netns::of(&sibling).serve_tcp_echo();
        let sibling_address = world.slot_addresses().remove(0);
        let (namespace, guest) = Guest::create(&network).await;
        guest.dial(LAN).await.unwrap();

        let closed = [DENIED[0], DENIED[4], HOST, "192.168.5.1", &sibling_address];
        namespace.set_policy(&only(&[&closed[..], &["0.0.0.0/0"]].concat())).await.unwrap();
        guest.dial(LAN).await.unwrap();
        for address in closed {
            guest.assert_refused(address).await;
        }
        namespace.set_policy(&only(&[])).await.unwrap();
        guest.assert_refused(LAN).await;

        namespace.set_policy(&only(&[LAN])).await.unwrap();
        guest.dial(LAN).await.unwrap();
        start(INSTANCE).await;
        guest.assert_refused(LAN).await;
    });
}
