//! Enforcing a [`Policy`], with a table in the guest's namespace.
//!
//! The table filters every forwarded packet by its remote address and not by its connection, so a change of
//! policy also applies to open connections. The server's own connections to the guest are not forwarded, so
//! the table does not affect them. Under the default policy there is no table.
//!
//! The `resolved` set holds exactly the addresses of the remembered DNS answers whose names are allowed. Each
//! element has its name as a comment, from which a restarted server recovers the answers. If a name is too
//! long for a comment, its end is kept, so that a wildcard still matches it. Every function here blocks.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use envd_proto::net::GUEST_ADDRESS;
use tokio::sync::watch;

use crate::netlink::nftables::{self, Transaction};
use crate::netlink::rule::End::{Destination, Source};
use crate::netlink::rule::Step::{Accept, Goto, Is, IsIn, IsRelated, IsTcp, Prohibit, Reset};
use crate::slot::Slot;
use crate::{Policy, netns};

const TABLE: &str = "guest";
const ALLOWED: &str = "allowed";
const RESOLVED: &str = "resolved";
const DENIED: &str = "denied";
const MAX_ANSWERS: usize = 1024;

/// One guest's policy, and the DNS answers that the guest has been given.
#[derive(Debug)]
pub(crate) struct Egress {
    pub(crate) slot: Arc<Slot>,
    /// The current policy. It is `None` while the kernel enforces a policy that an earlier server set, and
    /// while the guest's traffic is [held](Egress::hold).
    policy: watch::Sender<Option<Arc<Policy>>>,
    /// The remembered answers, oldest first. This mutex also guards changes to the policy and the table.
    answers: Mutex<VecDeque<Answer>>,
    is_held: AtomicBool,
    has_table: AtomicBool,
}

/// One address from a DNS answer. Answers for names that are not allowed are remembered too, because the next
/// policy may allow them.
#[derive(Debug, Clone)]
struct Answer {
    name: Arc<str>,
    address: Ipv4Addr,
    allowed: bool,
}

impl Egress {
    /// Makes the state for a newly created slot, which has the default policy.
    pub(crate) fn new(slot: Slot) -> Self {
        Self::with(slot, Some(Arc::default()), VecDeque::new())
    }

    /// Makes the state for a slot that an earlier server created. If the slot has a policy's table, the resolved
    /// addresses are read back from the table, and the policy is unknown until it is set again. Otherwise the
    /// slot has the default policy.
    pub(crate) fn recover(slot: Slot) -> io::Result<Self> {
        let found = netns::within(slot.namespace.as_fd(), || nftables::addresses(TABLE, RESOLVED))?;
        let Some(found) = found else { return Ok(Self::new(slot)) };
        let answer =
            |(address, name): (_, String)| Answer { name: name.into(), address, allowed: true };
        Ok(Self::with(slot, None, found.into_iter().map(answer).collect()))
    }

    fn with(slot: Slot, policy: Option<Arc<Policy>>, answers: VecDeque<Answer>) -> Self {
        let slot = Arc::new(slot);
        let has_table = policy.is_none().into();
        let policy = watch::Sender::new(policy);
        Self { slot, policy, answers: answers.into(), is_held: false.into(), has_table }
    }

    /// Turns forwarding off until a policy is next set. Packets are dropped and not rejected, so the guest's
    /// retransmissions get through later.
    pub(crate) fn hold(&self) -> io::Result<()> {
        self.forward(false)?;
        self.is_held.store(true, Ordering::Relaxed);
        self.policy.send_replace(None);
        Ok(())
    }

    fn forward(&self, on: bool) -> io::Result<()> {
        netns::within(self.slot.namespace.as_fd(), || netns::set_sysctl("ipv4/ip_forward", on))
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Option<Arc<Policy>>> {
        self.policy.subscribe()
    }

    pub(crate) fn set(&self, policy: Policy) -> io::Result<()> {
        let mut answers = self.answers.lock().expect("no holder panics");
        if self.policy.borrow().as_deref() == Some(&policy) {
            return Ok(());
        }
        let mut next = answers.clone();
        next.iter_mut().for_each(|answer| answer.allowed = policy.allows_name(&answer.name));

        let mut change = Transaction::new(TABLE);
        let needs_table = policy != Policy::default();
        if needs_table {
            change.range_set(ALLOWED, &policy.allowed());
            change.range_set(DENIED, &policy.denied());
            change.address_set(RESOLVED);
            change.add(RESOLVED, reachable(&next).into_iter());
            add_rules(&mut change);
        } else {
            change.delete_table();
        }
        if needs_table || self.has_table.load(Ordering::Relaxed) {
            self.commit(change)?;
            self.has_table.store(needs_table, Ordering::Relaxed);
        }
        if self.is_held.load(Ordering::Relaxed) {
            self.forward(true)?;
            self.is_held.store(false, Ordering::Relaxed);
        }
        *answers = next;
        self.policy.send_replace(Some(Arc::new(policy)));
        Ok(())
    }

    /// Remembers that `name` resolved to `addresses`, and lets the guest reach them if the name is allowed.
    pub(crate) fn learn(&self, name: Arc<str>, addresses: &[Ipv4Addr]) -> io::Result<()> {
        let mut answers = self.answers.lock().expect("no holder panics");
        let allowed = self.policy.borrow().as_ref().is_some_and(|it| it.allows_name(&name));
        let mut next = answers.clone();
        next.retain(|old| old.name != name || !addresses.contains(&old.address));
        next.extend(addresses.iter().map(|&address| Answer {
            name: name.clone(),
            address,
            allowed,
        }));
        while next.len() > MAX_ANSWERS {
            next.remove(next.iter().position(|answer| !answer.allowed).unwrap_or(0));
        }

        let old = reachable(&answers);
        let new = reachable(&next);
        if !old.keys().eq(new.keys()) {
            let mut change = Transaction::new(TABLE);
            change.remove(RESOLVED, old.keys().copied().filter(|it| !new.contains_key(it)));
            change.add(RESOLVED, new.into_iter().filter(|(it, _)| !old.contains_key(it)));
            self.commit(change)?;
        }
        *answers = next;
        Ok(())
    }

    fn commit(&self, change: Transaction) -> io::Result<()> {
        netns::within(self.slot.namespace.as_fd(), || change.commit())
    }
}

/// Returns the addresses of the allowed names, each with one name that resolved to it.
fn reachable(answers: &VecDeque<Answer>) -> BTreeMap<Ipv4Addr, &str> {
    answers.iter().filter(|it| it.allowed).map(|it| (it.address, &*it.name)).collect()
}

fn add_rules(table: &mut Transaction) {
    table.chain("refuse");
    table.rules("refuse", &[&[IsTcp, Reset], &[Prohibit]]);
    for (chain, peer) in [("outbound", Destination), ("inbound", Source)] {
        table.chain(chain);
        table.rules(
            chain,
            &[
                &[IsIn(peer, ALLOWED), Accept],
                &[IsIn(peer, RESOLVED), Accept],
                &[IsIn(peer, DENIED), Goto("refuse")],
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
