//! Coexistence with the host's other firewalls, which drop forwarded traffic and get reloaded.

use std::net::TcpListener;

use sandbox_net::{Network, Probe};

use crate::guest::Guest;
use crate::isolation::routes_for_others;
use crate::world::{self, DENIED, HOST, INSTANCE, INTERNET, LAN, Netns, World};
use crate::world::{assert_echoes, start, until};

/// What Docker does at its start, with the LAN as its bridge. It sets the policy only if it is the
/// one to turn forwarding on.
fn start_docker(world: &World, iptables: &str) {
    world.host.sh(&format!(
        "if [ $(cat /proc/sys/net/ipv4/ip_forward) = 0 ]; then
            echo 1 > /proc/sys/net/ipv4/ip_forward
            {iptables} -P FORWARD DROP
        fi
        {iptables} -N DOCKER-USER
        {iptables} -A DOCKER-USER -j RETURN
        {iptables} -I FORWARD -i lan ! -o lan -j ACCEPT
        {iptables} -I FORWARD -o lan -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        {iptables} -I FORWARD -j DOCKER-USER"
    ));
}

fn exceptions(world: &World, listing: &str) -> usize {
    world.host.sh(listing).matches("AgentENV sandboxes").count()
}

async fn assert_isolated(guest: &Guest) {
    for address in DENIED.into_iter().chain([LAN, HOST, "192.168.5.1"]) {
        guest.assert_refused(address).await;
    }
}

#[test]
#[ignore = "needs root"]
fn guests_get_out_beside_a_docker_that_started_first_and_its_rules_are_left_as_they_were() {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        world::run(async |world| {
            start_docker(&world, iptables);
            let state =
                || world.host.sh(&format!("{iptables} -S; cat /proc/sys/net/ipv4/ip_forward"));
            let before = state();

            let network = start(INSTANCE).await;
            let (_namespace, guest) = Guest::create(&network).await;
            assert_echoes(&mut guest.dial(INTERNET).await.unwrap().0).await;
            assert_isolated(&guest).await;
            world.lan.dial(INTERNET).await.unwrap();
            // Docker can still read and change its table.
            assert_eq!(exceptions(&world, &format!("{iptables} -S FORWARD")), 2);

            network.shut_down().await.unwrap();
            assert_eq!(state(), before);
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_docker_that_starts_later_works_beside_guests_and_after_they_are_gone() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let (_namespace, guest) = Guest::create(&network).await;
        start_docker(&world, "iptables-nft");
        until(|| exceptions(&world, "iptables-nft -S FORWARD") == 2).await;
        assert!(world.host.sh("iptables-nft -S FORWARD").starts_with("-P FORWARD DROP"));
        guest.dial(INTERNET).await.unwrap();
        assert_isolated(&guest).await;
        world.lan.dial(INTERNET).await.unwrap();

        network.shut_down().await.unwrap();
        world.lan.dial(INTERNET).await.unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn guests_pass_a_final_reject_but_not_a_rule_that_is_meant_for_them() {
    let chains = [
        "nft 'table inet operator { chain forward {
            type filter hook forward priority filter
            ip daddr 198.51.100.8 reject with tcp reset
            counter log reject
        }; }'",
        "iptables-nft -A FORWARD -d 198.51.100.8 -p tcp -j REJECT --reject-with tcp-reset
        iptables-nft -A FORWARD -j REJECT --reject-with icmp-host-prohibited",
    ];
    for chain in chains {
        world::run(async |world| {
            world.outside.sh("ip address add 198.51.100.8 dev lo");
            world.host.sh(chain);
            let (_namespace, guest) = Guest::create(&start(INSTANCE).await).await;
            guest.dial(INTERNET).await.unwrap();
            guest.assert_refused("198.51.100.8").await;
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_guest_stays_isolated_when_the_rules_are_flushed_and_no_server_runs() {
    world::run(async |world| {
        let (_, guest) = Guest::create(&start(INSTANCE).await).await;
        world.host.sh("nft flush ruleset");
        assert_isolated(&guest).await;
        assert_eq!(world.host.sh("nft list ruleset"), "");
    });
}

#[test]
#[ignore = "needs root"]
fn an_address_that_the_host_gains_is_closed_inside_each_namespace_too() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let (namespace, _guest) = Guest::create(&network).await;
        world.host.sh("ip address add 198.51.100.200 dev lo");
        let inside = Netns::of(&namespace);
        until(|| inside.sh("nft list set ip backstop host").contains("198.51.100.200")).await;
    });
}

#[test]
#[ignore = "needs root"]
fn a_reload_of_the_hosts_firewall_is_repaired() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let (_namespace, guest) = Guest::create(&network).await;
        world.host.sh("nft 'flush ruleset; table inet filter { chain forward {
            type filter hook forward priority filter; policy drop
            ct state invalid drop
        }; }'");
        let (_other, newcomer) = Guest::create(&network).await;
        until(|| exceptions(&world, "nft list ruleset") == 2).await;
        for guest in [&guest, &newcomer] {
            guest.dial(INTERNET).await.unwrap();
            assert_isolated(guest).await;
        }

        world.host.sh("nft flush ruleset");
        until(|| world.host.sh("nft list tables").contains(INSTANCE)).await;
        assert!(!routes_for_others(&world).await);
    });
}

#[test]
#[ignore = "needs root"]
fn forwarding_that_somebody_turns_off_comes_back_for_guests_alone() {
    world::run(async |world| {
        world.host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward");
        let network = start(INSTANCE).await;
        let (_namespace, guest) = Guest::create(&network).await;
        world.host.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
        guest.dial(INTERNET).await.unwrap();
        assert!(!routes_for_others(&world).await);
    });
}

#[test]
#[ignore = "needs root"]
fn the_main_switch_that_an_earlier_release_turned_on_is_turned_off() {
    world::run(async |world| {
        let before = world.state();
        world.host.sh(&format!(
            "echo 1 > /proc/sys/net/ipv4/ip_forward
            nft 'table inet aenv{INSTANCE} {{ chain aenv_forwards_only_guests {{
                type filter hook forward priority filter
                iifname != \"aenv*\" oifname != \"aenv*\" drop
            }}; }}'"
        ));
        let (_namespace, guest) = Guest::create(&start(INSTANCE).await).await;
        guest.dial(INTERNET).await.unwrap();
        assert!(!routes_for_others(&world).await);
        Network::remove(INSTANCE).await.unwrap();
        assert_eq!(world.state(), before);
    });
}

#[test]
#[ignore = "needs root"]
fn a_guest_reaches_a_probes_test_host_and_not_its_other_end() {
    world::run(async |world| {
        let network = start(INSTANCE).await;
        let (_namespace, guest) = Guest::create(&network).await;
        let before = world.state();
        let probes = [Probe::start().unwrap(), Probe::start().unwrap()];
        let connect = |to: &TcpListener| guest.tcp().connect(to.local_addr().unwrap());
        for probe in probes {
            connect(&probe.outside).await.unwrap();
            connect(&probe.host).await.unwrap_err();
        }
        assert_eq!(world.state(), before);
    });
}
