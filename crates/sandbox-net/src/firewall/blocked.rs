//! The addresses that no guest may reach.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ipnet::{Ipv4Net, Ipv4Subnets};
use route_netlink::Routing;

use super::Firewall;
use crate::error::{Context, Error};
use crate::policy::merge;

/// The ranges that are not the public internet.
pub(crate) const DENIED: [Ipv4Net; 13] = [
    // This host.
    network([0, 0, 0, 0], 8),
    network([127, 0, 0, 0], 8),
    // Private networks, and carrier-grade NAT.
    network([10, 0, 0, 0], 8),
    network([172, 16, 0, 0], 12),
    network([192, 168, 0, 0], 16),
    network([100, 64, 0, 0], 10),
    // Link-local, which includes most clouds' metadata services, and Azure's platform services.
    network([169, 254, 0, 0], 16),
    network([168, 63, 129, 16], 32),
    // Special purposes.
    network([192, 0, 0, 0], 24),
    network([192, 88, 99, 0], 24),
    network([198, 18, 0, 0], 15),
    // Multicast, and the reserved range with the broadcast address.
    network([224, 0, 0, 0], 4),
    network([240, 0, 0, 0], 4),
];

const fn network(address: [u8; 4], prefix_len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(address), prefix_len)
}

/// How a refusal of such an address is explained to the user.
pub(crate) const BLOCKED: &str =
    "its address is private or the host's, and only the operator can open it";

/// The addresses that no guest may reach.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BlockedAddresses {
    /// The addresses of the host and of the other guests. No setting can open these.
    pub(crate) host: Vec<RangeInclusive<u32>>,
    /// The operator's exceptions to [`DENIED`].
    pub(crate) opened: Vec<RangeInclusive<u32>>,
}

impl BlockedAddresses {
    /// Computes the blocked addresses from `firewall` and from the local addresses of the calling thread's
    /// namespace, which must be the host's.
    pub(crate) fn on_this_host(firewall: &Firewall) -> Result<Self, Error> {
        let local = Routing::open().and_then(|host| host.local_networks());
        let mut local = local.context("list the host's addresses")?;
        // Leave out host addresses that are denied anyway. Otherwise every namespace would need an update
        // whenever Docker adds or removes a bridge.
        let overlaps = |a: &Ipv4Net, b: &Ipv4Net| a.contains(b) || b.contains(a);
        local.retain(|own| {
            let is_denied = DENIED.iter().any(|range| range.contains(own));
            !is_denied || firewall.open.iter().any(|range| overlaps(range, own))
        });
        Ok(Self {
            host: merge(local.into_iter().chain([firewall.pool])),
            opened: merge(firewall.open.iter().copied()),
        })
    }

    /// Ranges in which every address is blocked, in ascending order. They leave out the private ranges that are
    /// partly opened.
    pub(crate) fn ranges(&self) -> Vec<RangeInclusive<u32>> {
        let is_closed = |range: &Ipv4Net| {
            !self.opened.iter().any(|it| {
                *it.start() <= range.broadcast().to_bits() && range.network().to_bits() <= *it.end()
            })
        };
        let host = self
            .host
            .iter()
            .flat_map(|it| Ipv4Subnets::new((*it.start()).into(), (*it.end()).into(), 0));
        merge(DENIED.into_iter().filter(is_closed).chain(host))
    }

    pub(crate) fn contains(&self, address: Ipv4Addr) -> bool {
        let is_in = |ranges: &[RangeInclusive<u32>]| {
            ranges.iter().any(|it| it.contains(&address.to_bits()))
        };
        is_in(&self.host) || !is_in(&self.opened) && DENIED.iter().any(|it| it.contains(&address))
    }
}
