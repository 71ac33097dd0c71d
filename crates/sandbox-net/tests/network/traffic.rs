//! What must get through.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;

use rustix::process::Uid;
use sandbox_net::TAP_NAME;
use tokio::io::AsyncReadExt;

use crate::guest::{self, Guest};
use crate::world::{self, ECHO, HOST, INSTANCE, INTERNET, Netns, assert_echoes, start};

#[test]
#[ignore = "needs root"]
fn guests_with_one_address_all_reach_the_internet_as_the_host() {
    world::run(async |_world| {
        let network = start(INSTANCE).await;
        let sandboxes = [Guest::create(&network).await, Guest::create(&network).await];
        let mut streams = Vec::new();
        for (_, guest) in &sandboxes {
            // The same port too, as two forks would use.
            let socket = guest.tcp();
            socket.bind(world::at("0.0.0.0", 40000)).unwrap();
            let mut stream = socket.connect(world::at(INTERNET, ECHO)).await.unwrap();
            assert_eq!(
                std::net::Ipv4Addr::from(stream.read_u32().await.unwrap()).to_string(),
                HOST
            );
            streams.push(stream);
            guest.ping(INTERNET).await.unwrap();
        }
        for stream in &mut streams {
            assert_echoes(stream).await;
        }
    });
}

#[test]
#[ignore = "needs root"]
fn segments_are_clamped_to_a_narrow_uplink() {
    world::run(async |world| {
        world.host.sh("ip link set wan mtu 1300");
        let (_namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        let (mut stream, _) = guest.dial(INTERNET).await.unwrap();
        // The far end still assumes an MTU of 1500, so without MSS clamping its segments would be lost.
        assert_echoes(&mut stream).await;
        assert_eq!(world.host.counter("Ip", "FragFails"), 0);
    });
}

#[test]
#[ignore = "needs root"]
fn the_host_connects_to_the_right_guests_ports() {
    world::run(async |_world| {
        let network = start(INSTANCE).await;
        let (namespace, guest) = Guest::create(&network).await;
        let (other, _other_guest) = Guest::create(&network).await;
        let socket = guest.tcp();
        socket.bind(world::at("0.0.0.0", 8080)).unwrap();
        let _listener = socket.listen(1).unwrap();

        assert!(namespace.connect(8080).await.unwrap().nodelay().unwrap());
        assert_eq!(other.connect(8080).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);

        let mut sources = HashSet::new();
        for _ in 0..4 {
            let mut stream = namespace.connect(ECHO).await.unwrap();
            sources.insert(stream.read_u32().await.unwrap());
            assert_echoes(&mut stream).await;
        }
        assert!(sources.len() > 1, "every connection came from one address");
    });
}

#[test]
#[ignore = "needs root"]
fn no_syn_is_lost_to_a_vmm_that_attaches_late() {
    world::run(async |_world| {
        let network = start(INSTANCE).await;
        for _ in 0..10 {
            let namespace = Arc::new(network.create(0).await.unwrap());
            let early = tokio::spawn({
                let namespace = namespace.clone();
                async move { namespace.connect(ECHO).await }
            });
            let _guest = Guest::boot(&namespace);
            early.await.unwrap().unwrap();
            assert_eq!(Netns::of(&namespace).counter("TcpExt", "TCPTimeouts"), 0);
        }
    });
}

#[test]
#[ignore = "needs root"]
fn only_its_owner_can_open_the_tap() {
    world::run(async |_world| {
        let namespace = start(INSTANCE).await.create(4242).await.unwrap();
        let open_as = |user| {
            Netns::of(&namespace).enter(|| {
                let tun = guest::tun();
                rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
                guest::attach(tun, TAP_NAME)
            })
        };
        assert_eq!(open_as(4243).unwrap_err().kind(), ErrorKind::PermissionDenied);
        open_as(4242).unwrap();
    });
}
