//! A second line of isolation, enforced inside each guest's namespace, that does not depend on the host's
//! firewall.
//!
//! `nft flush ruleset` deletes the instance's table on the host. A reload of the host's firewall runs that
//! command, possibly while no server is running to restore the table. Changes in the host's namespace never
//! affect a guest's namespace. So each guest's namespace has a table too, which refuses traffic to the host's
//! addresses, to other guests and to the private ranges.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use egress_relay::protocol::UPLINK;
use route_netlink::Routing;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::error::{Context, Error};
use crate::firewall::{BlockedAddresses, DENIED};
use crate::netlink::nftables::{REFUSE, Transaction};
use crate::netlink::rule::End::Destination;
use crate::netlink::rule::Step::{Accept, Goto, IsIn, LeavesBy};
use crate::netns;
use crate::policy::merge;
use crate::slot::Slot;

/// Installs or replaces the table in the calling thread's namespace, in one transaction.
fn enforce(blocked: &BlockedAddresses) -> io::Result<()> {
    let uplink = Routing::open()?.link(UPLINK)?.index;
    let mut table = Transaction::new("backstop");
    table.range_set("host", &blocked.host);
    table.range_set("opened", &blocked.opened);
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
    for (chain, hook) in [("forward", libc::NF_INET_FORWARD), ("output", libc::NF_INET_LOCAL_OUT)] {
        table.base_chain(chain, "filter", hook, libc::NF_IP_PRI_FILTER);
        table.rules(chain, &[&[LeavesBy(uplink), Goto("outbound")]]);
    }
    table.commit()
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
        netns::within(slot.namespace.as_fd(), || enforce(&first))
            .context("isolate the guest's namespace")?;
        // The task must not keep the namespace alive.
        let slot = Arc::downgrade(slot);
        Ok(Self(tokio::spawn(async move {
            while blocked.changed().await.is_ok()
                && let Some(slot) = slot.upgrade()
            {
                let next = blocked.borrow_and_update().clone();
                if let Err(error) = slot.inside(move || enforce(&next)).await {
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
