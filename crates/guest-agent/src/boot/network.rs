//! The guest's side of [`envd_proto::net`].
//!
//! The configuration is static, with no DHCP lease to expire and no ARP entry to learn. So the guest can
//! answer as soon as it is restored.

use std::io::{self, ErrorKind};

use envd_proto::net::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LEN};
use ipnet::Ipv4Net;
use route_netlink::Routing;

use super::await_device;
use crate::error::{Context, StartError};

const INTERFACE: &str = "eth0";
const ADDRESS: Ipv4Net = Ipv4Net::new_assert(GUEST_ADDRESS, PREFIX_LEN);

pub(super) fn configure() -> Result<(), StartError> {
    let routing = Routing::open().step("open a netlink socket")?;
    let index_of = |name| await_device(name, || routing.link(name).map(|link| link.index));
    routing.set_up(index_of("lo")?).step("bring up lo")?;

    let index = index_of(INTERFACE)?;
    disable_ipv6().step("turn off IPv6 on eth0")?;
    routing.set_mac(index, GUEST_MAC).step("give eth0 its Ethernet address")?;
    routing.set_up(index).step("bring up eth0")?;
    routing.add_address(index, ADDRESS).step("give eth0 its address")?;
    routing
        .add_neighbour(index, GATEWAY_ADDRESS, GATEWAY_MAC)
        .step("add the gateway as a neighbour")?;
    routing.add_default_route(index, GATEWAY_ADDRESS).step("add the default route")
}

/// Turns IPv6 off on the interface. The link has no IPv6 router, and router solicitations would keep waking
/// an idle guest.
fn disable_ipv6() -> io::Result<()> {
    match std::fs::write(format!("/proc/sys/net/ipv6/conf/{INTERFACE}/disable_ipv6"), "1") {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        written => written,
    }
}
