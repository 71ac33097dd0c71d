//! Allocates each slot (a guest's namespace) an address on the host. Several processes can safely allocate from
//! the same range.
//!
//! The host's routing table is the only record. Each address in use has two routes:
//!
//! - The **claim** routes the address to the slot's link. The kernel refuses a second such route, so the
//!   claim acts as a lock. The kernel also deletes it together with the link, so it cannot leak.
//! - The **marker** is an "unreachable" route with a lower priority, which outlives the link. It means that
//!   the host may still have conntrack entries for this address.
//!
//! Only the holder of a claim changes the marker, and it removes the marker only after deleting those
//! conntrack entries. So no slot inherits connections, no matter how the previous slot with that address
//! ended. And a slot whose address has no marker avoids the cost of walking the kernel's conntrack table.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};

use ipnet::Ipv4Net;

use crate::error::{Context, Error};
use crate::netlink::netfilter;
use route_netlink::{HostRoute, Routing};

/// Ranges that cannot be routed to a slot. Link-local addresses are among them because each namespace uses
/// those internally.
const UNUSABLE: [Ipv4Net; 5] = [
    Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 4),
    Ipv4Net::new_assert(Ipv4Addr::BROADCAST, 32),
];

/// A range of addresses, which other processes may be drawing from too.
#[derive(Debug)]
pub(crate) struct Pool {
    range: Ipv4Net,
    /// The offset at which the next search starts. It cycles through the range, so that the first address
    /// tried is nearly always free.
    cursor: AtomicU32,
}

impl Pool {
    /// Checks that `range` overlaps neither an unusable range nor a network of the host. The search for free
    /// addresses begins at the offset `start`.
    pub(crate) fn new(host: &Routing, range: Ipv4Net, start: u32) -> Result<Self, Error> {
        let range = range.trunc();
        let own = host.addresses().context("list the host's addresses")?;
        let mut taken = UNUSABLE.into_iter().chain(own.iter().map(|(_, network)| network.trunc()));
        match taken.find(|taken| taken.contains(&range) || range.contains(taken)) {
            Some(taken) => Err(Error::PoolOverlap { pool: range, taken }),
            None => Ok(Self { range, cursor: AtomicU32::new(start) }),
        }
    }

    /// Claims a free address by routing it to `link`. The link holds the address until the link is deleted.
    pub(crate) fn allocate(&self, host: &Routing, link: u32) -> Result<Ipv4Addr, Error> {
        let mask = self.range.hostmask().to_bits();
        let start = self.cursor.fetch_add(1, Ordering::Relaxed);
        for skipped in 0..=mask {
            let address = Ipv4Addr::from_bits(
                self.range.network().to_bits() | start.wrapping_add(skipped) & mask,
            );
            if take(host, address, link).context("route an address to the namespace")? {
                self.cursor.fetch_add(skipped, Ordering::Relaxed);
                return Ok(address);
            }
        }
        Err(Error::PoolExhausted(self.range))
    }
}

fn claim(to: Ipv4Addr, link: Option<u32>) -> HostRoute {
    HostRoute { to, link, metric: 0 }
}

fn marker(to: Ipv4Addr) -> HostRoute {
    HostRoute { to, link: None, metric: 1 }
}

fn take(host: &Routing, address: Ipv4Addr, link: u32) -> io::Result<bool> {
    let claimed = host.add_route(claim(address, Some(link)))?;
    if claimed && !host.add_route(marker(address))? {
        netfilter::forget_connections(address)?;
    }
    Ok(claimed)
}

/// Whether `link` holds `address`.
pub(crate) fn holds(host: &Routing, link: u32, address: Ipv4Addr) -> io::Result<bool> {
    Ok(host.routes()?.contains(&claim(address, Some(link))))
}

/// Deletes the conntrack entries and the marker route of an address whose link is gone. If another slot has
/// claimed the address meanwhile, this does nothing, because that slot has already deleted the entries.
pub(crate) fn clean(host: &Routing, address: Ipv4Addr) -> io::Result<()> {
    if !host.add_route(claim(address, None))? {
        return Ok(());
    }
    let cleaned =
        netfilter::forget_connections(address).and_then(|()| host.delete_route(marker(address)));
    host.delete_route(claim(address, None)).and(cleaned)
}

/// Deletes the conntrack entries and marker routes left by slots that ended without being destroyed.
pub(crate) fn sweep(host: &Routing) -> io::Result<()> {
    let mut markers = host.routes()?.into_iter().filter(|route| *route == marker(route.to));
    markers.try_for_each(|route| clean(host, route.to))
}
