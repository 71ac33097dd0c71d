//! A second line of isolation, enforced inside each guest's namespace, that does not depend on the host's
//! firewall.
//!
//! `nft flush ruleset` deletes the instance's table on the host. A reload of the host's firewall runs that
//! command, possibly while no server is running to restore the table. Changes in the host's namespace never
//! affect a guest's namespace. So each guest's namespace has a table too, which refuses traffic to the host's
//! addresses, to other guests and to the private ranges.

use std::io;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::sync::Arc;

use egress_relay::protocol::UPLINK;
use ipnet::{Ipv4Net, Ipv4Subnets};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::error::{Context, Error};
use crate::firewall::Firewall;
use crate::netlink::nftables::{REFUSE, Transaction};
use crate::netlink::rule::End::Destination;
use crate::netlink::rule::Step::{Accept, Goto, IsIn, LeavesBy};
use crate::netns;
use crate::policy::merge;
use crate::slot::Slot;
use route_netlink::Routing;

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
    host: Vec<RangeInclusive<u32>>,
    /// The operator's exceptions to [`DENIED`].
    opened: Vec<RangeInclusive<u32>>,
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

    /// Installs or replaces the table in the calling thread's namespace, in one transaction.
    fn enforce(&self) -> io::Result<()> {
        let uplink = Routing::open()?.link(UPLINK)?.index;
        let mut table = Transaction::new("backstop");
        table.range_set("host", &self.host);
        table.range_set("opened", &self.opened);
        table.range_set("denied", &merge(DENIED.into_iter()));
        table.refusing_chain();
        table.chain("outbound");
        table.rules(
            "outbound",
            &[
                &[IsIn(Destination, "host"), Goto(REFUSE)],
                &[IsIn(Destination, "opened"), Accept],
                &[IsIn(Destination, "denied"), Goto(REFUSE)],
            ],
        );
        // The output hook is filtered too, because the relay connects from the namespace itself, and so does the
        // forwarder to the name servers that a policy has chosen.
        for (chain, hook) in
            [("forward", libc::NF_INET_FORWARD), ("output", libc::NF_INET_LOCAL_OUT)]
        {
            table.base_chain(chain, "filter", hook, libc::NF_IP_PRI_FILTER);
            table.rules(chain, &[&[LeavesBy(uplink), Goto("outbound")]]);
        }
        table.commit()
    }
}

/// Keeps one namespace's table up to date. Dropping this stops the updates, but leaves the table in place.
#[derive(Debug)]
pub(crate) struct Backstop(JoinHandle<()>);

impl Backstop {
    /// Installs the table, and then starts the task that updates it. This blocks, and needs a Tokio runtime.
    pub(crate) fn start(
        slot: &Arc<Slot>,
        mut blocked: watch::Receiver<BlockedAddresses>,
    ) -> Result<Self, Error> {
        let first = blocked.borrow_and_update().clone();
        netns::within(slot.namespace.as_fd(), || first.enforce())
            .context("isolate the guest's namespace")?;
        // The task must not keep the namespace alive.
        let slot = Arc::downgrade(slot);
        Ok(Self(tokio::spawn(async move {
            while blocked.changed().await.is_ok()
                && let Some(slot) = slot.upgrade()
            {
                let next = blocked.borrow_and_update().clone();
                if let Err(error) = slot.inside(move || next.enforce()).await {
                    tracing::warn!(%error, "cannot tell a guest's namespace of the host's addresses");
                }
            }
        })))
    }
}

impl Drop for Backstop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
