//! Traffic that must be blocked. Each test also shows that the destination is otherwise reachable.

use std::io::ErrorKind;

use envd_proto::net::{GATEWAY_ADDRESS, GUEST_ADDRESS};
use sandbox_net::Network;

use crate::guest::Guest;
use crate::world::{self, DENIED, HOST, INSTANCE, INTERNET, LAN, Netns, OTHER_INSTANCE, World};
use crate::world::{at, start, start_with_pool, until};

#[test]
#[ignore = "needs root"]
fn the_host_and_its_private_surroundings_refuse_a_guest() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let (_namespace, guest) = Guest::create(&network).await;
        for address in DENIED.into_iter().chain([LAN, HOST, "192.168.5.1"]) {
            world.host.dial(address).await.unwrap();
            guest.assert_refused(address).await;
        }
        guest.assert_refused(&GATEWAY_ADDRESS.to_string()).await;
        for address in [DENIED[0], HOST] {
            world.host.ping(address).await.unwrap();
            assert_eq!(guest.ping(address).await.unwrap_err().kind(), ErrorKind::HostUnreachable);
        }

        world.host.sh("ip address add 198.51.100.200 dev lo");
        guest.assert_refused("198.51.100.200").await;
        world.host.sh("ip route delete default");
        guest.assert_refused(DENIED[0]).await;
    });
}

#[test]
#[ignore = "needs root"]
fn another_tables_destination_nat_opens_no_way_in() {
    world::run(async |world| {
        world.host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
        let (_namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        world.host.sh(&format!(
            "nft 'table ip other {{ chain nat {{
                type nat hook prerouting priority dstnat
                ip daddr 198.51.100.1 dnat to {}
                ip daddr 198.51.100.3 dnat to {HOST}
                ip daddr {HOST} dnat to {INTERNET}
            }}; }}'",
            DENIED[0],
        ));
        for address in ["198.51.100.1", "198.51.100.3", HOST] {
            world.lan.dial(address).await.unwrap_or_else(|error| panic!("{address}: {error}"));
            guest.assert_refused(address).await;
        }
    });
}

#[test]
#[ignore = "needs root"]
fn nobody_opens_a_connection_into_a_slot() {
    world::run(async |world| {
        world.host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
        // Pools in public space, so that the denied ranges are not what protects them.
        let ours = start_with_pool(INSTANCE, "192.0.2.0/25").await;
        let theirs = start_with_pool(OTHER_INSTANCE, "192.0.2.128/25").await;
        let (target, _guest) = Guest::create(&ours).await;
        let address = world.slot_addresses().remove(0);
        Netns::of(&target).serve_tcp_echo();
        let (_sibling, sibling) = Guest::create(&ours).await;
        let (_stranger, stranger) = Guest::create(&theirs).await;

        let callers = [&*sibling, &*stranger, &world.outside, &world.lan];
        for caller in callers {
            caller.assert_refused(&address).await;
        }
        drop((ours, theirs));
        world.host.sh("nft flush ruleset");
        sibling.assert_refused(&address).await;
        world.outside.dial(&address).await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn forged_sources_and_local_destinations_go_nowhere() {
    world::run(async |world| {
        let (namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let slot = Netns::of(&namespace);
        let listener = world.outside.udp(at(INTERNET, 9));
        let loopback = world.host.udp(at("0.0.0.0", 9));
        loopback.join_multicast_v4([239, 1, 2, 3].into(), HOST.parse().unwrap()).unwrap();

        let forge = async |netns: &Netns| {
            netns.sh("ip address add 198.51.100.99 dev lo");
            netns.udp(at("198.51.100.99", 0)).send_to(b"forged", at(INTERNET, 9)).await.unwrap();
        };
        forge(&guest).await;
        until(|| slot.counter("TcpExt", "IPReversePathFilter") == 1).await;
        // The host checks too, and does not count on the namespace's NAT.
        slot.sh(
            "nft 'table ip raw { chain out { type filter hook output priority raw; notrack; }; }'",
        );
        forge(&slot).await;

        guest.sh("echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet; ip route flush table local dev lo");
        let honest = guest.udp((GUEST_ADDRESS, 0).into());
        for address in ["127.0.0.9", "239.1.2.3"] {
            honest.send_to(b"local", at(address, 9)).await.unwrap();
        }

        // Packets keep their order, so whatever had got through would come first.
        let mut buffer = [0; 16];
        honest.send_to(b"honest", at(INTERNET, 9)).await.unwrap();
        let len = listener.recv(&mut buffer).await.unwrap();
        assert_eq!(&buffer[..len], b"honest");
        world.lan.udp(at(LAN, 0)).send_to(b"lan", at(HOST, 9)).await.unwrap();
        let len = loopback.recv(&mut buffer).await.unwrap();
        assert_eq!(&buffer[..len], b"lan");
    });
}

#[test]
#[ignore = "needs root"]
fn ipv6_is_off_on_every_link() {
    world::run(async |world| {
        let (namespace, _guest) = Guest::create(&start(INSTANCE).await).await;
        let disabled =
            |netns: &Netns, links| netns.sh(&format!("cd /proc/sys/net/ipv6/conf; cat {links}"));
        assert_eq!(disabled(&world.host, "wan/disable_ipv6 aenv*/disable_ipv6"), "0\n1\n");
        assert_eq!(
            disabled(&Netns::of(&namespace), "tap0/disable_ipv6 uplink/disable_ipv6"),
            "1\n1\n"
        );
    });
}

/// Whether the host forwards packets between its other networks. The test packet reaches the host in either
/// case.
pub(crate) async fn routes_for_others(world: &World) -> bool {
    let listener = world.outside.udp(at(INTERNET, 9));
    let sender = world.lan.udp(at(LAN, 0));
    sender.send_to(b"through", at(INTERNET, 9)).await.unwrap();
    world.lan.ping(HOST).await.unwrap();
    world.host.udp(at(HOST, 0)).send_to(b"after", at(INTERNET, 9)).await.unwrap();
    listener.recv_from(&mut [0; 16]).await.unwrap().1 == sender.local_addr().unwrap()
}

#[test]
#[ignore = "needs root"]
fn a_host_that_did_not_route_still_does_not() {
    world::run(async |world| {
        let before = world.state();
        start(INSTANCE).await;
        assert!(!routes_for_others(&world).await);
        start(INSTANCE).await;
        assert!(!routes_for_others(&world).await, "after a restart");

        let (_namespace, guest) = Guest::create(&start(OTHER_INSTANCE).await).await;
        guest.dial(INTERNET).await.unwrap();
        Network::remove(INSTANCE).await.unwrap();
        assert!(!routes_for_others(&world).await, "after the first instance has left");
        guest.dial(INTERNET).await.unwrap();

        Network::remove(OTHER_INSTANCE).await.unwrap();
        assert_eq!(world.state(), before);
    });
}

#[test]
#[ignore = "needs root"]
fn a_router_goes_on_routing() {
    world::run(async |world| {
        world.host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
        start(INSTANCE).await;
        assert!(routes_for_others(&world).await);
        Network::remove(INSTANCE).await.unwrap();
        assert!(routes_for_others(&world).await);
    });
}
