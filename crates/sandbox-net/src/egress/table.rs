//! The chains of the table that enforces a guest's policy.

use std::net::SocketAddrV4;

use envd_proto::net::{GATEWAY_ADDRESS, GUEST_ADDRESS};

use crate::firewall::BlockedAddresses;
use crate::netlink::nftables::{REFUSE, Transaction};
use crate::netlink::rule::End::{Destination, Source};
use crate::netlink::rule::Step::{
    self, Accept, Goto, Is, IsIn, IsNew, IsRelated, IsTcp, IsUdp, Redirect, ToPort,
};
use crate::slot::ignore_closed_port;

pub(super) const TABLE: &str = "guest";
pub(super) const ALLOWED: &str = "allowed";
pub(super) const RESOLVED: &str = "resolved";
pub(super) const DENIED: &str = "denied";
pub(super) const DIVERTED: &str = "diverted";
const BLOCKED: &str = "blocked";

pub(crate) const HTTPS_PORT: u16 = 443;
/// The port of the guest's gateway to which connections are diverted.
pub(crate) const DIVERSION_PORT: u16 = 3129;

/// Adds the chains that judge forwarded packets by their remote address.
pub(super) fn add_filter(table: &mut Transaction) {
    table.refusing_chain();
    for (chain, peer) in [("outbound", Destination), ("inbound", Source)] {
        table.chain(chain);
        table.rules(
            chain,
            &[
                &[IsIn(peer, ALLOWED), Accept],
                // Where only a name opens an address, each new TCP connection has to be diverted. One that has got here
                // has slipped past that, for example while the address was being added.
                &[IsTcp, IsNew, IsIn(peer, DENIED), Goto(REFUSE)],
                &[IsIn(peer, RESOLVED), Accept],
                &[IsIn(peer, DENIED), Goto(REFUSE)],
            ],
        );
    }
    let to_guest = Is(Destination, GUEST_ADDRESS);
    table.base_chain("forward", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER);
    table.rules(
        "forward",
        &[
            // Accept ICMP errors about known connections, such as "fragmentation needed". They come from
            // routers, whose addresses the policy need not allow.
            &[to_guest, IsRelated, Accept],
            &[to_guest, Goto("inbound")],
            &[Goto("outbound")],
        ],
    );
}

/// Adds the chains that divert new TCP connections: those to `services`, and those to the set [`DIVERTED`].
///
/// With `has_rules`, every allowed connection is diverted too. Only its first bytes tell whether a rule applies, since a
/// guest may have a host's address from before its fork, or from no name server at all.
pub(super) fn add_diversion(
    table: &mut Transaction,
    services: impl Iterator<Item = SocketAddrV4>,
    blocked: &BlockedAddresses,
    has_rules: bool,
) {
    const PORT: &[u8] = &DIVERSION_PORT.to_be_bytes();
    const DIVERT: Step = Redirect(DIVERSION_PORT);
    table.range_set(BLOCKED, &blocked.ranges());
    let to_services =
        Vec::from_iter(services.map(|it| [Is(Destination, *it.ip()), ToPort(it.port()), DIVERT]));
    let mut rules = Vec::from_iter(to_services.iter().map(|rule| &rule[..]));
    // What is not diverted is forwarded, and so is refused before the guest takes it for connected.
    rules.extend([
        &[IsIn(Destination, BLOCKED), Accept][..],
        &[IsIn(Destination, DIVERTED), DIVERT],
    ]);
    if has_rules {
        rules.extend([
            &[Is(Destination, GATEWAY_ADDRESS), Accept][..],
            &[IsIn(Destination, ALLOWED), DIVERT],
            &[IsIn(Destination, DENIED), Accept],
            &[DIVERT],
        ]);
    }
    table.chain("divert");
    table.rules("divert", &rules);
    table.base_chain("prerouting", "nat", libc::NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST);
    table.rules("prerouting", &[&[Is(Source, GUEST_ADDRESS), IsTcp, Goto("divert")]]);

    // The relay cannot read QUIC. A client that finds it refused uses TCP.
    let mut quic = vec![IsUdp, ToPort(HTTPS_PORT)];
    quic.extend((!has_rules).then_some(IsIn(Destination, DIVERTED)));
    quic.push(Goto(REFUSE));
    table.base_chain("quic", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER);
    table.rules("quic", &[&quic]);

    // While no server listens, a new connection waits for the next one.
    table.base_chain("output", "filter", libc::NF_INET_LOCAL_OUT, libc::NF_IP_PRI_FILTER);
    table.rules("output", &[&ignore_closed_port(PORT)]);
}
