//! Starting, adopting, destroying and removing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use rustix::process::Uid;
use sandbox_net::{Error, Network};
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;

use crate::guest::Guest;
use crate::world::{self, ECHO, HOST, INSTANCE, INTERNET, Netns, OTHER_INSTANCE, World};
use crate::world::{assert_echoes, at, config, start, start_with_pool, until};

#[test]
#[ignore = "needs root"]
fn a_guest_keeps_its_traffic_while_one_server_gives_way_to_the_next() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let (namespace, guest) = Guest::create(&network).await;
        let (mut stream, _) = guest.dial(INTERNET).await.unwrap();
        let survivor = Netns::of(&namespace);

        drop((network, namespace));
        assert_echoes(&mut stream).await;
        guest.dial(INTERNET).await.unwrap();

        let (network, ()) =
            tokio::join!(start_with_pool(INSTANCE, "10.99.0.0/24"), assert_echoes(&mut stream));
        let namespace = network.adopt(survivor.0).await.unwrap();
        assert_echoes(&mut stream).await;
        guest.dial(INTERNET).await.unwrap();
        guest.assert_refused(HOST).await;
        namespace.connect(ECHO).await.unwrap().read_u32().await.unwrap();

        namespace.destroy().await.unwrap();
        assert_eq!(world.host.sh("ip route show proto 174"), "");
    });
}

#[test]
#[ignore = "needs root"]
fn only_an_instances_own_live_namespaces_are_adopted() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let theirs = start(OTHER_INSTANCE).await.create(0).await.unwrap();
        let destroyed = network.create(0).await.unwrap();
        destroyed.destroy().await.unwrap();
        for netns in [Netns::of(&theirs), Netns::of(&destroyed), Netns::new(), world.host] {
            assert!(matches!(network.adopt(netns.0).await, Err(Error::ForeignNamespace)));
        }
        let file = tempfile::tempfile().unwrap();
        assert!(matches!(network.adopt(file.into()).await, Err(Error::Io { .. })));
    });
}

#[test]
#[ignore = "needs root"]
fn instances_share_a_pool_to_its_last_address() {
    world::run(async |world| {
        let pool = "10.99.0.0/28";
        let (a, b) =
            tokio::join!(start_with_pool(INSTANCE, pool), start_with_pool(OTHER_INSTANCE, pool));
        let networks = [Arc::new(a), Arc::new(b)];
        let creations = networks
            .iter()
            .cycle()
            .take(16)
            .cloned()
            .map(|network| async move { network.create(0).await });
        let namespaces = creations.collect::<JoinSet<_>>().join_all().await;
        let namespaces: Vec<_> = namespaces.into_iter().map(Result::unwrap).collect();
        assert_eq!(world.slot_addresses().into_iter().collect::<HashSet<_>>().len(), 16);
        for namespace in &namespaces {
            Guest::boot(namespace).dial(INTERNET).await.unwrap();
        }

        assert!(matches!(networks[0].create(0).await, Err(Error::PoolExhausted(_))));
        until(|| world.host.sh("ip -o link").matches(": aenv").count() == 16).await;
        namespaces[0].destroy().await.unwrap();
        let successor = networks[0].create(0).await.unwrap();
        // A second call must leave the address's new holder alone.
        namespaces[0].destroy().await.unwrap();
        Guest::boot(&successor).dial(INTERNET).await.unwrap();
    });
}

/// Has one guest after another, at the same address, send the same datagram to the same server.
async fn assert_successor_gets_no_old_reply(world: World, destroy: bool) {
    let network = start_with_pool(INSTANCE, "10.99.0.1/32").await;
    let server = world.outside.udp(at(INTERNET, 9));
    let tracked = || world.host.sh("cat /proc/net/nf_conntrack").contains("src=10.99.0.1 ");
    let ask = async |guest: &Guest| {
        let socket = guest.udp(at("0.0.0.0", 40000));
        socket.send_to(b"", at(INTERNET, 9)).await.unwrap();
        (socket, server.recv_from(&mut []).await.unwrap().1)
    };

    let (namespace, guest) = Guest::create(&network).await;
    let (_, old) = ask(&guest).await;
    assert!(tracked());
    if destroy {
        namespace.destroy().await.unwrap();
        assert!(!tracked());
        assert!(!world.host.sh("ip -o link").contains("aenv"));
    } else {
        drop((namespace, guest));
        until(|| world.slot_addresses().is_empty()).await;
        assert!(tracked());
    }

    let (_namespace, guest) = Guest::create(&network).await;
    assert!(!tracked());
    server.send_to(b"old", old).await.unwrap();
    let (socket, new) = ask(&guest).await;
    server.send_to(b"new", new).await.unwrap();
    let mut reply = [0; 3];
    socket.recv(&mut reply).await.unwrap();
    assert_eq!(&reply, b"new");
}

#[test]
#[ignore = "needs root"]
fn a_destroyed_slots_connections_are_not_inherited() {
    world::run(async |world| assert_successor_gets_no_old_reply(world, true).await);
}

#[test]
#[ignore = "needs root"]
fn an_abandoned_slots_connections_are_not_inherited() {
    world::run(async |world| assert_successor_gets_no_old_reply(world, false).await);
}

#[test]
#[ignore = "needs root"]
fn removal_takes_all_of_an_instance_and_nothing_else() {
    world::run(async |world| {
        world.host.sh(
            "nft 'table inet operator { chain input { type filter hook input priority 0; }; }'",
        );
        let (_theirs, guest) = Guest::create(&start(OTHER_INSTANCE).await).await;
        let (mut stream, _) = guest.dial(INTERNET).await.unwrap();
        let before = world.state();

        let network = start(INSTANCE).await;
        let _held = network.create(0).await.unwrap();
        drop(network.create(0).await.unwrap());
        for _ in 0..2 {
            network.shut_down().await.unwrap();
            assert_eq!(world.state(), before);
        }
        assert_echoes(&mut stream).await;
    });
}

#[test]
#[ignore = "needs root"]
fn a_pool_that_is_already_in_use_is_refused() {
    world::run(async |world| {
        let before = world.state();
        for pool in ["192.168.0.0/16", "192.168.5.64/28", "169.254.0.0/24", "0.0.0.0/0"] {
            let mut config = config(INSTANCE);
            config.address_pool = pool.parse().unwrap();
            assert!(
                matches!(Network::start(config).await, Err(Error::PoolOverlap { .. })),
                "{pool}"
            );
        }
        assert_eq!(world.state(), before);
    });
}

#[test]
#[ignore = "needs root"]
fn the_check_needs_privileges_and_changes_nothing() {
    world::run(async |world| {
        let before = world.state();
        sandbox_net::check().unwrap();
        assert_eq!(world.state(), before);

        let error = world::on_thread(|| {
            rustix::thread::set_thread_uid(Uid::from_raw(4242)).unwrap();
            sandbox_net::check().unwrap_err()
        });
        assert_eq!(error.to_string(), "cannot create a network namespace, which takes root");
    });
}

/// Also prints the times, for `--nocapture`.
#[test]
#[ignore = "needs root"]
fn two_hundred_namespaces_come_and_go_without_a_trace() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let before = world.state();
        let mut namespaces = Vec::new();
        let mut creations = Vec::new();
        let mut destructions = Vec::new();
        for _ in 0..200 {
            let began = Instant::now();
            namespaces.push(network.create(0).await.unwrap());
            creations.push(began.elapsed());
        }
        for namespace in namespaces {
            let began = Instant::now();
            namespace.destroy().await.unwrap();
            destructions.push(began.elapsed());
        }
        assert_eq!(world.state(), before);

        for (name, mut times) in [("create", creations), ("destroy", destructions)] {
            times.sort();
            println!("{name}: median {:.1?}, 95th percentile {:.1?}", times[100], times[190]);
        }
    });
}
