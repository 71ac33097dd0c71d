//! A stand-in for a host on the internet, with which guests' outbound connectivity can be tested on any host.
//!
//! It is a namespace that is linked to the host like an uplink, so a guest's packets to it pass the
//! host's routing and all of its firewalls. Nothing leaves the machine.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};

use ipnet::Ipv4Net;

use crate::error::{Context, Error};
use crate::{firewall, netns};
use route_netlink::Routing;

const HOST_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 2, 1];
const OUTSIDE_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 2, 2];
const OUTSIDE_LINK: &str = "outside";
/// The /24 network that the probe's addresses come from. It is reserved for documentation, so the firewall
/// treats it as public, but it is not routed on the internet.
const RANGE: [u8; 3] = [192, 0, 2];

/// A simulated outside host, with one listener on it and another on the real host. Dropping this removes
/// both.
#[derive(Debug)]
#[non_exhaustive]
pub struct Probe {
    /// Listens on the simulated outside host, which a guest should reach.
    pub outside: TcpListener,
    /// Listens on the host's end of the link, which a guest must not reach.
    pub host: TcpListener,
    link: u32,
    _namespace: OwnedFd,
}

impl Probe {
    /// Makes the simulated outside host and links it to the calling thread's namespace. This blocks.
    pub fn start() -> Result<Self, Error> {
        let namespace = netns::within_new(|| {
            netns::current().map(OwnedFd::from).context("open the new namespace")
        })?;
        Self::link(namespace).context("link a test host to this one")
    }

    /// Returns the forward chains of other programs that might be dropping a guest's packets. Each is named
    /// in the form that `nft list chain` takes.
    pub fn suspects() -> Result<Vec<String>, Error> {
        firewall::chains_that_may_drop()
    }

    fn link(namespace: OwnedFd) -> io::Result<Self> {
        let host = Routing::open()?;
        let own = host.addresses()?;
        // The link's name is derived from its pair of addresses. Link names are unique, so two probes never
        // get the same pair.
        for first in (2..254).step_by(2).rev() {
            let near = Ipv4Addr::new(RANGE[0], RANGE[1], RANGE[2], first);
            let far = Ipv4Addr::from_bits(near.to_bits() + 1);
            let name = format!("probe-aenv{first}");
            let is_free = !own.iter().any(|(_, it)| [near, far].contains(&it.addr()));
            let ends = ((name.as_str(), HOST_MAC), (OUTSIDE_LINK, OUTSIDE_MAC));
            if is_free && host.add_veth(ends.0, ends.1, namespace.as_fd())? {
                let outside = netns::within(namespace.as_fd(), || listen(OUTSIDE_LINK, far))?;
                let link = host.link(&name)?.index;
                return Ok(Self {
                    outside,
                    host: listen(&name, near)?,
                    link,
                    _namespace: namespace,
                });
            }
        }
        Err(io::Error::other("every test address is in use"))
    }
}

/// Gives a link in the calling thread's namespace an address, and listens there.
fn listen(link: &str, address: Ipv4Addr) -> io::Result<TcpListener> {
    let routing = Routing::open()?;
    let index = routing.link(link)?.index;
    routing.add_address(index, Ipv4Net::new_assert(address, 31))?;
    routing.set_up(index)?;
    TcpListener::bind((address, 0))
}

impl Drop for Probe {
    fn drop(&mut self) {
        // The kernel would delete the link along with its namespace anyway, but only after a delay.
        let _ = Routing::open().and_then(|host| host.delete_link(self.link));
    }
}
