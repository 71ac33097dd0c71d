//! A thread that repairs the firewall as soon as it changes, and tracks the host's addresses.

use std::error::Error as _;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::watch;

use super::BlockedAddresses;
use super::{Firewall, legacy};
use crate::error::{Context, Error};
use crate::netlink::Notifications;

/// How often the forwarding switches and `iptables-legacy` are polled. The thread gets no notification when
/// they change.
const INTERVAL: Duration = Duration::from_secs(2);
/// After each check, the thread sleeps for this many times as long as the check took. That bounds its cost on
/// a host whose firewall changes all the time, such as a Kubernetes node.
const REST_FACTOR: u32 = 4;

/// The handle of the thread. Dropping it stops the thread, and waits for any repair that is in progress.
#[derive(Debug)]
pub(crate) struct Watcher {
    /// The pipe whose closing stops the thread, and the thread's handle.
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Watcher {
    /// Starts to watch the calling thread's namespace, and keeps `blocked` up to date.
    pub(crate) fn start(
        firewall: Arc<Firewall>,
        blocked: watch::Sender<BlockedAddresses>,
    ) -> Result<Self, Error> {
        let (stopped, stop) = io::pipe().context("create a pipe")?;
        let mut watch = Watch {
            rules: Notifications::of_nftables().context("listen for changes to the firewall")?,
            addresses: Notifications::of_addresses().context("listen for new addresses")?,
            stopped,
            firewall,
            blocked,
            addresses_changed: true,
            last_failure: None,
        };
        // Check once before returning, so that the exceptions are in place for the first guest.
        watch.check_and_repair();
        let thread = thread::Builder::new().name("firewall".into()).spawn(move || watch.run());
        Ok(Self { running: Some((stop, thread.context("start a thread")?)) })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct Watch {
    firewall: Arc<Firewall>,
    blocked: watch::Sender<BlockedAddresses>,
    rules: Notifications,
    addresses: Notifications,
    stopped: PipeReader,
    addresses_changed: bool,
    last_failure: Option<String>,
}

impl Watch {
    fn run(mut self) {
        loop {
            let start = Instant::now();
            self.check_and_repair();
            let stopped = PollFd::new(&self.stopped, PollFlags::IN);
            let [rules, addresses] =
                [&self.rules, &self.addresses].map(|it| PollFd::new(it, PollFlags::IN));
            let mut sources = [stopped, rules, addresses];
            wait(&mut sources[..1], (start.elapsed() * REST_FACTOR).min(INTERVAL));
            wait(&mut sources, INTERVAL);
            if !sources[0].revents().is_empty() {
                return;
            }
        }
    }

    /// Updates the host's addresses and repairs the firewall. A failure is logged once, and not again while
    /// it repeats.
    fn check_and_repair(&mut self) {
        self.rules.take();
        self.addresses_changed |= self.addresses.take();
        let outcomes =
            [self.follow_addresses(), self.firewall.repair(), legacy::add(&self.firewall.instance)];
        let failure = outcomes.into_iter().find_map(Result::err).map(|error| {
            error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
        });
        if let Some(error) = failure.as_ref()
            && failure != self.last_failure
        {
            tracing::warn!(error, "guests may have no internet");
        }
        self.last_failure = failure;
    }

    fn follow_addresses(&mut self) -> Result<(), Error> {
        if self.addresses_changed {
            let current = BlockedAddresses::on_this_host(&self.firewall)?;
            if *self.blocked.borrow() != current {
                self.blocked.send_replace(current);
            }
            self.addresses_changed = false;
        }
        Ok(())
    }
}

/// Waits until one of `sources` is readable or `timeout` has passed. A signal may end it sooner.
fn wait(sources: &mut [PollFd<'_>], timeout: Duration) {
    let _ = poll(sources, Timespec::try_from(timeout).ok().as_ref());
}
