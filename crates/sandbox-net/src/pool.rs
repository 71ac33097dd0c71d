//! Giving each slot an address on the host, safely between processes.
//!
//! The host's routing table is the only record. Each address in use has two routes:
//!
//! - The **claim** leads to the slot's link. The kernel refuses a second one, which makes it a lock,
//!   and deletes it with the link, so it cannot leak.
//! - The **trace** lies beneath it, says "unreachable", and outlives the link. It means that the
//!   host may still track connections from this address.
//!
//! Only the holder of a claim touches the trace, and removes it only after forgetting those
//! connections. So no slot inherits any, however its predecessor ended, and yet a slot that gets a
//! clean address does not pay for a walk through the kernel's table of connections.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};

use ipnet::Ipv4Net;

use crate::error::{Context, Error};
use crate::netlink::netfilter;
use crate::netlink::route::{HostRoute, Routing};

/// Ranges that cannot be routed to a slot. Link-local addresses are taken inside each namespace.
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
    /// Goes round the range, so that the first address tried is nearly always free.
    cursor: AtomicU32,
}

impl Pool {
    /// Checks that `range` is free for the purpose. The search for addresses begins at `start`.
    pub(crate) fn new(host: &Routing, range: Ipv4Net, start: u32) -> Result<Self, Error> {
        let range = range.trunc();
        let own = host.addresses().context("list the host's addresses")?;
        let mut taken = UNUSABLE.into_iter().chain(own.iter().map(|(_, network)| network.trunc()));
        match taken.find(|taken| taken.contains(&range) || range.contains(taken)) {
            Some(taken) => Err(Error::PoolOverlap { pool: range, taken }),
            None => Ok(Self { range, cursor: AtomicU32::new(start) }),
        }
    }

    /// Routes a free address to `link`, which holds it until it is deleted.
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

fn trace(to: Ipv4Addr) -> HostRoute {
    HostRoute { to, link: None, metric: 1 }
}

fn take(host: &Routing, address: Ipv4Addr, link: u32) -> io::Result<bool> {
    let claimed = host.add_route(claim(address, Some(link)))?;
    if claimed && !host.add_route(trace(address))? {
        netfilter::forget_connections(address)?;
    }
    Ok(claimed)
}

/// Whether `link` holds `address`.
pub(crate) fn holds(host: &Routing, link: u32, address: Ipv4Addr) -> io::Result<bool> {
    Ok(host.routes()?.contains(&claim(address, Some(link))))
}

/// Clears what is left of an address whose link is gone. If it has a new holder, that one has.
pub(crate) fn clean(host: &Routing, address: Ipv4Addr) -> io::Result<()> {
    if !host.add_route(claim(address, None))? {
        return Ok(());
    }
    let cleaned =
        netfilter::forget_connections(address).and_then(|()| host.delete_route(trace(address)));
    host.delete_route(claim(address, None)).and(cleaned)
}

/// Cleans up after every slot that ended without being destroyed.
pub(crate) fn sweep(host: &Routing) -> io::Result<()> {
    let mut traces = host.routes()?.into_iter().filter(|route| *route == trace(route.to));
    traces.try_for_each(|route| clean(host, route.to))
}
