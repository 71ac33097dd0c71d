//! Enforcing a [`Policy`], with a table in the guest's namespace.
//!
//! The table filters every forwarded packet by its remote address and not by its connection, so a change of
//! policy also applies to open connections. The server's own connections to the guest are not forwarded, so
//! the table does not affect them. Under the default policy there is no table.
//!
//! A TCP connection to an address that only a hostname opens is not forwarded, but [diverted](crate::inspection). So
//! is one to a service, and each one of a guest that has rules.
//!
//! The `resolved` set holds exactly the addresses of the remembered DNS answers whose names are allowed. Each
//! element has its name as a comment, from which a restarted server recovers the answers. If a name is too
//! long for a comment, its end is kept, so that a wildcard still matches it. The functions that change the table block.

mod table;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::watch;

use self::table::{ALLOWED, DENIED, DIVERTED, RESOLVED, TABLE};
pub(crate) use self::table::{DIVERSION_PORT, HTTPS_PORT};
use crate::host::Host;
use crate::netlink::nftables::{self, Transaction};
use crate::notices::Notices;
use crate::slot::Slot;
use crate::{Policy, netns};

const MAX_ANSWERS: usize = 1024;

/// One guest's policy, and the DNS answers that the guest has been given.
#[derive(Debug)]
pub(crate) struct Egress {
    pub(crate) slot: Arc<Slot>,
    pub(crate) host: Arc<Host>,
    pub(crate) notices: Notices,
    sandbox_id: Mutex<String>,
    /// The current policy. It is `None` while the kernel enforces a policy that an earlier server set, and
    /// while the guest's traffic is [held](Egress::hold).
    policy: watch::Sender<Option<Arc<Policy>>>,
    /// The remembered answers, oldest first.
    answers: Mutex<VecDeque<Answer>>,
    /// Held throughout each change to the policy, the answers and the table.
    changing: Mutex<()>,
    is_held: AtomicBool,
    has_table: AtomicBool,
    /// Whether the table may have the chains that divert connections.
    has_diverted: AtomicBool,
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
    pub(crate) fn new(slot: Slot, host: Arc<Host>) -> Self {
        Self::with(slot, host, Some(Arc::default()), VecDeque::new())
    }

    /// Makes the state for a slot that an earlier server created. If the slot has a policy's table, the resolved
    /// addresses are read back from the table, and the policy is unknown until it is set again. Otherwise the
    /// slot has the default policy.
    pub(crate) fn recover(slot: Slot, host: Arc<Host>) -> io::Result<Self> {
        let read = || nftables::addresses(TABLE, RESOLVED);
        let Some(resolved) = netns::within(slot.namespace.as_fd(), read)? else {
            return Ok(Self::new(slot, host));
        };
        let answers = resolved
            .into_iter()
            .map(|(address, name)| Answer { name: name.into(), address, allowed: true })
            .collect();
        Ok(Self::with(slot, host, None, answers))
    }

    fn with(
        slot: Slot,
        host: Arc<Host>,
        policy: Option<Arc<Policy>>,
        answers: VecDeque<Answer>,
    ) -> Self {
        Self {
            slot: Arc::new(slot),
            host,
            notices: Notices::default(),
            sandbox_id: Mutex::default(),
            has_table: policy.is_none().into(),
            has_diverted: policy.is_none().into(),
            policy: watch::Sender::new(policy),
            answers: answers.into(),
            changing: Mutex::default(),
            is_held: false.into(),
        }
    }

    pub(crate) fn sandbox_id(&self) -> String {
        self.sandbox_id.lock().expect("no holder panics").clone()
    }

    pub(crate) fn set_sandbox_id(&self, id: &str) {
        id.clone_into(&mut self.sandbox_id.lock().expect("no holder panics"));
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

    /// Returns the policy, and waits while there is none.
    pub(crate) async fn policy(&self) -> Arc<Policy> {
        let known = self.watch().wait_for(Option::is_some).await.map(|policy| policy.clone());
        known.ok().flatten().expect("`self` holds the sender")
    }

    /// Whether the guest was told that `name` has `address`.
    pub(crate) fn has_answered(&self, name: &str, address: Ipv4Addr) -> bool {
        self.answers().iter().any(|it| it.address == address && *it.name == *name)
    }

    pub(crate) fn is_opened_by_name(&self, address: Ipv4Addr) -> bool {
        self.answers().iter().any(|it| it.address == address && it.allowed)
    }

    /// Describes `address` for the user, with the latest name for which the guest was given it.
    pub(crate) fn describe(&self, address: SocketAddrV4) -> String {
        match self.answers().iter().rfind(|it| it.address == *address.ip()) {
            Some(answer) => format!("{address} ({})", answer.name),
            None => address.to_string(),
        }
    }

    fn answers(&self) -> MutexGuard<'_, VecDeque<Answer>> {
        self.answers.lock().expect("no holder panics")
    }

    pub(crate) fn set(&self, policy: Policy) -> io::Result<()> {
        let _only_change = self.changing.lock().expect("no holder panics");
        if self.policy.borrow().as_deref() == Some(&policy) {
            return Ok(());
        }
        let mut next = self.answers().clone();
        next.iter_mut().for_each(|answer| answer.allowed = policy.allows_name(&answer.name));

        let mut change = Transaction::new(TABLE);
        let needs_table = policy != Policy::default();
        if needs_table {
            change.range_set(ALLOWED, &policy.allowed());
            change.range_set(DENIED, &policy.denied());
            change.address_set(RESOLVED);
            change.add(RESOLVED, reachable(&next).into_iter());
            table::add_filter(&mut change);
            if policy.needs_relay() || self.has_diverted.load(Ordering::Relaxed) {
                self.has_diverted.store(true, Ordering::Relaxed);
                change.address_set(DIVERTED);
                change.add(DIVERTED, diverted(&next, &policy).into_iter());
                let services = policy.services().filter_map(|it| self.host.services.endpoint(it));
                table::add_diversion(
                    &mut change,
                    services,
                    &self.host.blocked.borrow(),
                    !policy.rules.is_empty(),
                );
            }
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
        *self.answers() = next;
        self.notices.begin_anew();
        self.policy.send_replace(Some(Arc::new(policy)));
        Ok(())
    }

    /// Remembers that `name` resolved to `addresses`, and lets the guest reach them if the name is allowed.
    pub(crate) fn learn(&self, name: Arc<str>, addresses: &[Ipv4Addr]) -> io::Result<()> {
        let _only_change = self.changing.lock().expect("no holder panics");
        let answers = self.answers().clone();
        let policy = self.policy.borrow().clone().unwrap_or_default();
        let allowed = policy.allows_name(&name);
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

        let mut change = Transaction::new(TABLE);
        let resolved_differs =
            replace(&mut change, RESOLVED, &reachable(&answers), &reachable(&next));
        let diverted_differs =
            replace(&mut change, DIVERTED, &diverted(&answers, &policy), &diverted(&next, &policy));
        if resolved_differs || diverted_differs {
            self.commit(change)?;
        }
        *self.answers() = next;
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

/// Returns the addresses that only a name opens, each with one name that resolved to it.
fn diverted<'a>(answers: &'a VecDeque<Answer>, policy: &Policy) -> BTreeMap<Ipv4Addr, &'a str> {
    let mut addresses = reachable(answers);
    addresses.retain(|address, _| !policy.allows_address(*address));
    addresses
}

/// Has `change` turn the `old` addresses of `set` into the `new`. Returns whether they differ.
fn replace(
    change: &mut Transaction,
    set: &str,
    old: &BTreeMap<Ipv4Addr, &str>,
    new: &BTreeMap<Ipv4Addr, &str>,
) -> bool {
    change.remove(set, old.keys().copied().filter(|it| !new.contains_key(it)));
    change.add(
        set,
        new.iter().map(|(address, name)| (*address, *name)).filter(|(it, _)| !old.contains_key(it)),
    );
    !old.keys().eq(new.keys())
}
