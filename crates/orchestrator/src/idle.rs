//! Takes back what a sandbox does not use while it waits.
//!
//! It is *quiet* while it has no request open or arriving, no command running, no connection to the
//! outside, and next to no use of its CPUs, nor much waiting for the host's. One that has an [idle timeout](crate::NewSandbox::idle_timeout)
//! then [rests](Rest::Idle) until the next request. Any other is asked to give up its caches.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use envd_proto::report::Activity;
use tokio::sync::{OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};
use tokio::time::{Instant, sleep, timeout};

use crate::error::{Error, Result, warn_if_failed};
use crate::handle::{Handle, View};
use crate::lifecycle::{Event, Rest};
use crate::node::Node;
use crate::{greet, pressure};

/// How many times a guest is looked at within the time for which it must be quiet.
const LOOKS: u32 = 4;
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// The share of one CPU that timers and sleeping daemons may take, and what a look itself may cost.
const HUM: (f64, Duration) = (0.02, Duration::from_millis(30));
/// A guest whose own memory has grown by less keeps its caches.
const WORTH_RECLAIMING: u64 = 64 << 20;

/// What all requests for a guest pass, and an idle pause or a move shuts. So the two never meet.
#[derive(Default)]
pub(crate) struct Gate {
    lock: Arc<RwLock<()>>,
    passed: AtomicU64,
}

/// Keeps a sandbox from being paused for idleness.
pub struct InUse {
    gate: Arc<Gate>,
    _open: OwnedRwLockReadGuard<()>,
}

impl Gate {
    pub(crate) async fn enter(self: &Arc<Self>) -> InUse {
        InUse { _open: Arc::clone(&self.lock).read_owned().await, gate: Arc::clone(self) }
    }

    /// Shuts it once all inside have left, if they do that within `grace`. Those who come meanwhile
    /// are let in now and then, since they may be what the others wait for.
    pub(crate) async fn shut_within(&self, grace: Duration) -> Option<RwLockWriteGuard<'_, ()>> {
        const HELD_BACK: Duration = Duration::from_secs(2);
        let deadline = Instant::now() + grace;
        while Instant::now() < deadline {
            if let Ok(shut) = timeout(HELD_BACK, self.lock.write()).await {
                return Some(shut);
            }
            sleep(HELD_BACK / 2).await;
        }
        None
    }

    /// How many have come and gone, if none is inside.
    pub(crate) fn tally(&self) -> Option<u64> {
        self.lock.try_write().ok().map(|_shut| self.passed.load(Ordering::SeqCst))
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.gate.passed.fetch_add(1, Ordering::SeqCst);
    }
}

impl std::fmt::Debug for InUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("InUse")
    }
}

/// Watches a sandbox whenever it runs, until it ends.
pub(crate) async fn watch(node: Arc<Node>, mut sandbox: Handle) {
    let idle_timeout = sandbox.view().sandbox.lifecycle.idle_timeout;
    let Some(span) = idle_timeout.or(node.config.reclaim_after) else { return };
    while sandbox.view.wait_for(|view| view.link.is_some()).await.is_ok() {
        let Some(link) = sandbox.view().link else { continue };
        if idle_timeout.is_none() {
            link.ended.run_until_cancelled(reclaim_when_quiet(&sandbox, span)).await;
        } else if let Some(tally) = link.ended.run_until_cancelled(quiet(&sandbox, span)).await {
            rest(&node, &sandbox, tally).await;
            continue;
        }
        if sandbox.view.changed().await.is_err() {
            return;
        }
    }
}

async fn rest(node: &Node, sandbox: &Handle, tally: u64) {
    let Ok(_shut) = sandbox.gate.lock.try_write() else { return };
    if sandbox.gate.passed.load(Ordering::SeqCst) == tally {
        match sandbox.apply(node, Event::Rest(Rest::Idle)).await {
            Err(Error::Paused(_) | Error::Ended { .. } | Error::Moved(_) | Error::ShuttingDown) => {
            }
            outcome => warn_if_failed("pause an idle sandbox", outcome),
        }
    }
}

async fn reclaim_when_quiet(sandbox: &Handle, span: Duration) {
    let mut least = u64::MAX;
    loop {
        let held = sandbox.private_memory().unwrap_or(0);
        least = least.min(held);
        if held - least >= WORTH_RECLAIMING {
            quiet(sandbox, span).await;
            pressure::reclaim(sandbox.clone()).await;
            least = u64::MAX;
        } else {
            sleep(span / LOOKS).await;
        }
    }
}

/// Waits until the sandbox has been quiet for `span`, and gives its gate's tally.
async fn quiet(sandbox: &Handle, span: Duration) -> u64 {
    let (mut tally, mut last) = (None, None::<(Instant, Activity)>);
    let mut since = Instant::now();
    loop {
        sleep(span / LOOKS).await;
        let before = std::mem::replace(&mut tally, sandbox.gate.tally());
        let unvisited = tally.filter(|_| before.is_none_or(|_| before == tally));
        let seen = if unvisited.is_some() { look(&sandbox.view()).await } else { None };
        let now = Instant::now();
        match (unvisited, last, seen) {
            (Some(tally), Some((then, earlier)), Some(seen))
                if is_calm(earlier, seen, now - then) =>
            {
                if now - since >= span {
                    return tally;
                }
            }
            _ => since = now,
        }
        last = seen.map(|seen| (now, seen));
    }
}

fn is_calm(earlier: Activity, later: Activity, between: Duration) -> bool {
    [earlier, later].iter().all(|it| it.commands == 0 && it.connections == 0)
        && later.busy.saturating_sub(earlier.busy) <= between.mul_f64(HUM.0) + HUM.1
        // A guest that the host starves of CPU uses little, though it never stops working.
        && later.awake.saturating_sub(earlier.awake) <= between / 2
}

/// A guest that does not answer may well be busy.
async fn look(view: &View) -> Option<Activity> {
    let link = view.link.as_ref()?;
    let ask =
        async { Result::<_>::Ok(greet::connect(link).await?.activity(&view.control_key).await?) };
    timeout(ANSWER_LIMIT, ask).await.ok()?.ok()
}
