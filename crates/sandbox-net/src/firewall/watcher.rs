//! A thread that repairs the firewall as soon as it changes, and follows the host's addresses.

use std::error::Error as _;
use std::io::{self, PipeReader, PipeWriter};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::watch;

use super::{Firewall, legacy};
use crate::backstop::Closed;
use crate::error::{Context, Error};
use crate::netlink::Notifications;

/// The forwarding switches and `iptables-legacy` are not heard from, so they are read this often.
const INTERVAL: Duration = Duration::from_secs(2);
/// After each look, the thread rests for this many times as long as the look took. That bounds its
/// cost on a host whose firewall changes all the time, as a Kubernetes node's does.
const REST_FACTOR: u32 = 4;

/// Dropping it ends the thread, and waits for a repair that is under way.
#[derive(Debug)]
pub(crate) struct Watcher {
    /// The thread, after the pipe whose closing ends it.
    running: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Watcher {
    /// Starts to watch the calling thread's namespace, and keeps `closed` up to date.
    pub(crate) fn start(
        firewall: Arc<Firewall>,
        closed: watch::Sender<Closed>,
    ) -> Result<Self, Error> {
        let (stopped, stop) = io::pipe().context("create a pipe")?;
        let mut watch = Watch {
            rules: Notifications::of_nftables().context("listen for changes to the firewall")?,
            addresses: Notifications::of_addresses().context("listen for new addresses")?,
            stopped,
            firewall,
            closed,
            addresses_changed: true,
            last_failure: None,
        };
        // The first guest finds the exceptions in place.
        watch.look();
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
    closed: watch::Sender<Closed>,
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
            self.look();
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

    /// Logs a failure once, and not again at each of the tries that follow.
    fn look(&mut self) {
        self.rules.take();
        self.addresses_changed |= self.addresses.take();
        let outcomes =
            [self.follow_addresses(), self.firewall.repair(), legacy::add(&self.firewall.instance)];
        let failure = outcomes.into_iter().find_map(Result::err).map(|error| {
            error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
        });
        if let Some(error) = failure.as_ref().filter(|_| failure != self.last_failure) {
            tracing::warn!(error, "guests may have no internet");
        }
        self.last_failure = failure;
    }

    fn follow_addresses(&mut self) -> Result<(), Error> {
        if self.addresses_changed {
            let current = Closed::on_this_host(&self.firewall)?;
            if *self.closed.borrow() != current {
                self.closed.send_replace(current);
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
