//! Enforcing a [`Policy`], with a table in the guest's namespace.
//!
//! The table judges every forwarded packet by the address of its far end, and not by its
//! connection, so a change applies to open connections too. The server's own connections to the
//! guest are not forwarded, and never meet it. Under the default policy there is no table.
//!
//! The set of resolved addresses holds exactly the remembered answers whose names are allowed. Each
//! has its name as a comment, from which the next server recovers them. Of a very long name, the
//! end is kept, which a wildcard still matches. All of this blocks.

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

/// One guest's policy, and the answers that it has been given.
#[derive(Debug)]
pub(crate) struct Egress {
    pub(crate) slot: Arc<Slot>,
    /// `None` while the kernel holds a policy that an earlier server set, or the guest is held.
    policy: watch::Sender<Option<Arc<Policy>>>,
    /// Oldest first. Also the lock under which the policy and the table change.
    answers: Mutex<VecDeque<Answer>>,
    is_held: AtomicBool,
}

/// Names that are not allowed are remembered too, since the next policy may allow them.
#[derive(Debug, Clone)]
struct Answer {
    name: Arc<str>,
    address: Ipv4Addr,
    allowed: bool,
}

impl Egress {
    /// For a slot that has just been made.
    pub(crate) fn new(slot: Slot) -> Self {
        Self::with(slot, Some(Arc::default()), VecDeque::new())
    }

    /// For a slot that may have a policy already.
    pub(crate) fn recover(slot: Slot) -> io::Result<Self> {
        let found = netns::within(slot.namespace.as_fd(), || nftables::addresses(TABLE, RESOLVED))?;
        let Some(found) = found else { return Ok(Self::new(slot)) };
        let answer =
            |(address, name): (_, String)| Answer { name: name.into(), address, allowed: true };
        Ok(Self::with(slot, None, found.into_iter().map(answer).collect()))
    }

    fn with(slot: Slot, policy: Option<Arc<Policy>>, answers: VecDeque<Answer>) -> Self {
        let (slot, policy) = (Arc::new(slot), watch::Sender::new(policy));
        Self { slot, policy, answers: answers.into(), is_held: false.into() }
    }

    /// For a slot that has had no policy. Nothing is refused, so what is sent again later gets through.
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
        if policy == Policy::default() {
            change.delete_table();
        } else {
            change.range_set(ALLOWED, &policy.allowed());
            change.range_set(DENIED, &policy.denied());
            change.address_set(RESOLVED);
            change.add(RESOLVED, reachable(&next).into_iter());
            add_rules(&mut change);
        }
        let is_held = self.is_held.load(Ordering::Relaxed);
        if !is_held || policy != Policy::default() {
            self.commit(change)?;
        }
        if is_held {
            self.forward(true)?;
            self.is_held.store(false, Ordering::Relaxed);
        }
        *answers = next;
        self.policy.send_replace(Some(Arc::new(policy)));
        Ok(())
    }

    /// Remembers that `name` has `addresses`, and opens the way to them if the name is allowed.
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

        let (old, new) = (reachable(&answers), reachable(&next));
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

/// The addresses that allowed names lead to, each with one such name.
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
            // An error such as "fragmentation needed" comes from a router, whatever its address.
            &[to_guest, IsRelated, Accept],
            &[to_guest, Goto("inbound")],
            &[Goto("outbound")],
        ],
    );
}
