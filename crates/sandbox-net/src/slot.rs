//! Builds, finds again and deletes the kernel objects of one slot, which is a guest's namespace with its links.
//!
//! Nothing here runs an external program. If creating a slot fails half-way, there is nothing to undo: the
//! kernel deletes the namespace when its last descriptor closes, and the links with it.

use std::collections::HashSet;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use egress_relay::protocol::UPLINK;
use envd_proto::net::{
    CONTROL_ADDRESS, CONTROL_MAC, GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC,
    PREFIX_LEN,
};
use ipnet::Ipv4Net;

use crate::error::{Context, Error};
use crate::firewall::Firewall;
use crate::instance::{Instance, LINK_NAMES};
use crate::netlink::nftables::Transaction;
use crate::netlink::rule::{End, Step};
use crate::netns;
use crate::pool::{self, Pool};
use crate::tap::{self, TAP_NAME};
use route_netlink::{HostRoute, Link, Mac, Routing};

/// The source addresses of the host's connections to a guest. All of them are local inside each namespace.
pub(crate) const DIAL_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 192, 0), 18);

const LOOPBACK: u32 = 1;
const UPLINK_MAC: Mac = [0x02, 0xae, 0, 0, 1, 2];
const HOST_MAC: Mac = [0x02, 0xae, 0, 0, 1, 1];
/// The next hop of the namespace's default route. No link has this address. A permanent neighbour entry maps it
/// to the host's end of the veth, which has no address of its own.
const NEXT_HOP: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 5);

/// Creates, finds and removes the slots (guests' namespaces) of one instance, that is, of one server.
#[derive(Debug)]
pub(crate) struct Slots {
    pub(crate) firewall: Arc<Firewall>,
    pool: Pool,
    next_link: AtomicU32,
}

/// A namespace that is linked to the host.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) namespace: OwnedFd,
    /// The index of the host's end of the veth. Unlike a name, it is not reused.
    pub(crate) link: u32,
    address: Ipv4Addr,
}

impl Slots {
    /// Prepares the host: installs the firewall, and cleans up the addresses of slots that no longer exist.
    pub(crate) fn start(
        instance: Instance,
        range: Ipv4Net,
        open: &[Ipv4Net],
    ) -> Result<Self, Error> {
        let host = open_host()?;
        let start = getrandom::u32().map_err(io::Error::other).context("draw a random number")?;
        let pool = Pool::new(&host, range, start)?;
        let firewall = Arc::new(Firewall { instance, pool: range.trunc(), open: open.to_vec() });
        firewall.install()?;
        pool::sweep(&host).context("clear the addresses of past sandboxes")?;
        Ok(Self { firewall, pool, next_link: AtomicU32::new(start) })
    }

    /// Deletes everything that `instance` has on the host. The links are deleted before the firewall, so that
    /// no link is ever unfiltered.
    pub(crate) fn remove(instance: &Instance) -> Result<(), Error> {
        unlink_all(instance, &HashSet::new())?;
        Firewall::remove(instance)
    }

    /// Deletes the link of every slot, except for the [links](Slot::link) in `links`.
    pub(crate) fn keep_only(&self, links: &HashSet<u32>) -> Result<(), Error> {
        unlink_all(&self.firewall.instance, links)
    }

    pub(crate) fn create(&self, tap_owner: u32) -> Result<Slot, Error> {
        self.firewall.ensure_table()?;
        let host = open_host()?;
        let namespace = netns::within_new(|| {
            set_sysctls().context("set the namespace's sysctls")?;
            tap::create(tap_owner).context("create a tap with /dev/net/tun")?;
            netns::current().map(OwnedFd::from).context("open the new namespace")
        })?;
        let link = self.add_veth(&host, &namespace).context("create a veth pair")?;
        let address = self.pool.allocate(&host, link.index)?;
        host.add_neighbour(link.index, address, UPLINK_MAC)
            .context("add the namespace as a neighbour")?;
        netns::within(namespace.as_fd(), || {
            let inside = Routing::open()?;
            configure_tap(&inside)?;
            configure_uplink(&inside, address)
        })
        .context("set up the namespace's links, routes and NAT")?;
        // The host's end has only just got its carrier. Querying the link makes the kernel act on that at
        // once, so that the link starts transmitting.
        host.link(&link.name).context("look up the veth pair")?;
        Ok(Slot { namespace, link: link.index, address })
    }

    fn add_veth(&self, host: &Routing, namespace: &OwnedFd) -> io::Result<Link> {
        for _ in 0..LINK_NAMES {
            let number = self.next_link.fetch_add(1, Ordering::Relaxed);
            let name = self.firewall.instance.link_name(number);
            if host.add_veth((&name, HOST_MAC), (UPLINK, UPLINK_MAC), namespace.as_fd())? {
                let link = host.link(&name)?;
                netns::disable_ipv6(&name)?;
                host.set_up(link.index)?;
                return Ok(link);
            }
        }
        Err(io::Error::other("every link name is in use"))
    }

    /// Finds a slot again from its namespace. Fails with `ForeignNamespace` if the namespace is not linked to
    /// this instance.
    pub(crate) fn find(&self, namespace: OwnedFd) -> Result<Slot, Error> {
        let (link, address) = netns::within(namespace.as_fd(), || {
            let inside = Routing::open()?;
            let uplink = inside.links()?.into_iter().find(|link| link.name == UPLINK);
            let Some(Link { index, peer: Some(peer), .. }) = uplink else { return Ok(None) };
            let address = inside.addresses()?.into_iter().find(|(link, _)| *link == index);
            Ok(address.map(|(_, address)| (peer, address.addr())))
        })
        .context("inspect the namespace")?
        .ok_or(Error::ForeignNamespace)?;

        let host = open_host()?;
        let host_end = host.link_at(link).context("look up the veth pair")?;
        let is_ours = host_end
            .is_some_and(|link| link.name.starts_with(self.firewall.instance.name()))
            && pool::holds(&host, link, address).context("list the host's routes")?;
        if is_ours { Ok(Slot { namespace, link, address }) } else { Err(Error::ForeignNamespace) }
    }
}

impl Slot {
    /// Runs `work` in the namespace, off the async threads.
    pub(crate) async fn inside<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let slot = self.clone();
        netns::unblock(move || netns::within(slot.namespace.as_fd(), work)).await
    }

    /// Cuts the namespace off from the host, and frees its address.
    pub(crate) fn unlink(&self) -> Result<(), Error> {
        let host = open_host()?;
        host.delete_link(self.link).context("delete the veth pair")?;
        pool::clean(&host, self.address).context("forget the sandbox's connections")
    }
}

fn unlink_all(instance: &Instance, spared: &HashSet<u32>) -> Result<(), Error> {
    let host = open_host()?;
    // A listing can miss links while others come and go, so repeat until a listing has no link to delete.
    loop {
        let mut links = host.links().context("list the host's links")?;
        links
            .retain(|link| link.name.starts_with(instance.name()) && !spared.contains(&link.index));
        if links.is_empty() {
            return pool::sweep(&host).context("clear the addresses of past sandboxes");
        }
        links
            .iter()
            .try_for_each(|link| host.delete_link(link.index))
            .context("delete a veth pair")?;
    }
}

fn open_host() -> Result<Routing, Error> {
    Routing::open().context("open a netlink socket")
}

/// A new namespace copies the host's IPv4 settings, so set each one that matters.
fn set_sysctls() -> io::Result<()> {
    netns::set_sysctl("ipv4/ip_forward", true)?;
    // Drops what a guest sends from an address that is not its own.
    netns::set_sysctl("ipv4/conf/all/rp_filter", true)?;
    netns::set_sysctl("ipv4/conf/default/rp_filter", true)?;
    netns::set_sysctl("ipv4/conf/all/accept_source_route", false)?;
    netns::disable_ipv6("default")
}

fn configure_tap(inside: &Routing) -> io::Result<()> {
    inside.set_up(LOOPBACK)?;
    inside.add_address(LOOPBACK, DIAL_RANGE)?;

    let tap = inside.link(TAP_NAME)?.index;
    inside.set_mac(tap, GATEWAY_MAC)?;
    inside.set_noqueue(tap)?;
    inside.set_up(tap)?;
    inside.add_address(tap, Ipv4Net::new_assert(GATEWAY_ADDRESS, PREFIX_LEN))?;
    inside.add_neighbour(tap, GUEST_ADDRESS, GUEST_MAC)?;
    inside.add_neighbour(tap, CONTROL_ADDRESS, CONTROL_MAC)?;
    inside.add_route(HostRoute { to: CONTROL_ADDRESS, link: Some(tap), metric: 0 }).map(drop)
}

fn configure_uplink(inside: &Routing, address: Ipv4Addr) -> io::Result<()> {
    let uplink = inside.link(UPLINK)?.index;
    inside.set_up(uplink)?;
    inside.add_address(uplink, address.into())?;
    inside.add_neighbour(uplink, NEXT_HOP, HOST_MAC)?;
    inside.add_onlink_default_route(uplink, NEXT_HOP)?;

    let mut table = Transaction::new("slot");
    table.base_chain("nat", "nat", libc::NF_INET_POST_ROUTING, libc::NF_IP_PRI_NAT_SRC);
    table.rules("nat", &[&[Step::LeavesBy(uplink), Step::Masquerade]]);
    // An egress policy knows only the guest's own address, so envd's control address must lead nowhere else.
    table.base_chain("forward", "filter", libc::NF_INET_FORWARD, libc::NF_IP_PRI_FILTER);
    table.rules("forward", &[&[Step::Is(End::Source, CONTROL_ADDRESS), Step::Drop]]);
    leave_dns_unanswered(&mut table);
    table.commit()
}

/// Adds rules that drop the errors which the kernel sends when nothing listens for the guest's DNS queries, as
/// happens while no server runs. Such an error would fail the guest's lookup at once. If no error arrives, the
/// guest's resolver retries, so the lookup survives a restart of the server.
fn leave_dns_unanswered(table: &mut Transaction) {
    const DNS_PORT: &[u8] = &crate::hostname::DNS_PORT.to_be_bytes();
    const PORT_UNREACHABLE: Step = Step::Has(0, &[3, 3]);
    /// Matches the destination port of the query that an ICMP error quotes. The offset skips the ICMP header,
    /// the query's IP header and its source port.
    const QUERY_TO_DNS: Step = Step::Has(8 + 20 + 2, DNS_PORT);
    let from_gateway = Step::Is(End::Source, GATEWAY_ADDRESS);
    table.base_chain("output", "filter", libc::NF_INET_LOCAL_OUT, libc::NF_IP_PRI_FILTER);
    table.rules(
        "output",
        &[
            &[from_gateway, Step::IsIcmp, PORT_UNREACHABLE, QUERY_TO_DNS, Step::Drop],
            &ignore_closed_port(DNS_PORT),
        ],
    );
}

/// A rule for the output hook, which drops the reset with which the kernel refuses a connection to this port of the
/// gateway. The guest then tries again.
pub(crate) fn ignore_closed_port(port: &'static [u8]) -> [Step; 6] {
    const RESET_AND_ACK: Step = Step::Has(13, &[0x14]);
    /// Matches only a reset that refuses a SYN, which has the sequence number 0. A reset that ends an open
    /// connection must still arrive, or the guest would wait on that connection for ever.
    const ANSWERS_SYN: Step = Step::Has(4, &[0; 4]);
    [
        Step::Is(End::Source, GATEWAY_ADDRESS),
        Step::IsTcp,
        Step::Has(0, port),
        RESET_AND_ACK,
        ANSWERS_SYN,
        Step::Drop,
    ]
}
