//! Keeps the host from running out of memory, since the kernel's remedy is to kill a VM.
//!
//! Below [`min_free_memory`](crate::Capacity::min_free_memory), nothing is admitted and guests are
//! asked to give up their caches. Below half of it, sandboxes are [paused](Rest) one after another.
//! They run again when there is room.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};

use crate::error::{Error, Result, warn_if_failed};
use crate::handle::Handle;
use crate::lifecycle::{Event, Rest};
use crate::node::Node;
use crate::{greet, pool, room, standby};

const INTERVAL: Duration = Duration::from_millis(250);
/// Caches that are dropped more often than this only have to be read again.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(30);
const RECLAIM_LIMIT: Duration = Duration::from_secs(10);
/// How long a guest that was woken gets to take its memory back, before the next is.
const WAKE_INTERVAL: Duration = Duration::from_secs(2);
/// How long a sandbox that could not be paused is passed over.
const RETRY: Duration = Duration::from_secs(10);

pub(crate) async fn relieve(node: Arc<Node>) {
    let floor = node.config.capacity.min_free_memory;
    let (mut next_reclaim, mut next_wake) = (Instant::now(), Instant::now());
    // The sandboxes that are being paused, with the memory that each will free.
    let (mut chosen, mut pauses) = (Vec::<(String, u64)>::new(), FuturesUnordered::new());
    loop {
        sleep(INTERVAL).await;
        while let Some(Some(Ok(id))) = pauses.next().now_or_never() {
            chosen.retain(|(other, _)| *other != id);
        }
        let (free, now) = (room::free_memory(&node), Instant::now());
        if free < floor && now >= next_reclaim {
            next_reclaim = now + RECLAIM_INTERVAL;
            tracing::warn!(free_mib = free >> 20, "memory is short, so guests drop their caches");
            pool::drain(&node, |_| true);
            standby::drain(&node);
            node.handles().into_iter().for_each(|sandbox| node.in_background(reclaim(sandbox)));
        }
        let expected = chosen.iter().fold(free, |sum, (_, bytes)| sum.saturating_add(*bytes));
        if expected < floor / 2 {
            let others = node.handles().into_iter().map(|sandbox| (sandbox.id(), sandbox));
            let others = others.filter(|(id, _)| chosen.iter().all(|(other, _)| other != id));
            let sizes = others.filter_map(|(id, it)| Some((it.private_memory()?, (id, it))));
            if let Some((bytes, (id, sandbox))) = choose(sizes.collect(), free) {
                chosen.push((id, bytes));
                pauses.push(node.tasks.spawn(rest(Arc::clone(&node), sandbox)));
            }
        } else if free >= floor && now >= next_wake {
            next_wake = now + WAKE_INTERVAL;
            wake_one(&node, free - floor);
        }
    }
}

/// A capture is a copy. So this takes the largest for which that has room, or else the smallest.
fn choose<T>(mut sizes: Vec<(u64, T)>, free: u64) -> Option<(u64, T)> {
    sizes.sort_by_key(|(bytes, _)| *bytes);
    sizes.truncate(sizes.partition_point(|(bytes, _)| *bytes < free).max(1));
    sizes.pop()
}

/// A guest that does not do as it is asked is paused the sooner.
pub(crate) async fn reclaim(sandbox: Handle) {
    let view = sandbox.view();
    let Some(link) = &view.link else { return };
    let ask =
        async { Result::<_>::Ok(greet::connect(link).await?.reclaim(&view.control_key).await?) };
    let _ = link.ended.run_until_cancelled(timeout(RECLAIM_LIMIT, ask)).await;
}

async fn rest(node: Arc<Node>, sandbox: Handle) -> String {
    match sandbox.apply(&node, Event::Rest(Rest::MemoryPressure)).await {
        Ok(_) | Err(Error::Paused(_) | Error::Ended { .. } | Error::ShuttingDown) => {}
        failed => {
            warn_if_failed("pause a sandbox for its memory", failed);
            node.closing.run_until_cancelled(sleep(RETRY)).await;
        }
    }
    sandbox.id()
}

/// Of those whose whole memory fits in `spare`, the one whose time is up first.
fn wake_one(node: &Arc<Node>, spare: u64) {
    let deadline = |handle: &Handle| {
        let sandbox = &handle.view.borrow().sandbox;
        let fits = sandbox.machine.memory_bytes() <= spare;
        (sandbox.lifecycle.resting == Some(Rest::MemoryPressure) && fits)
            .then_some(sandbox.lifecycle.deadline)
    };
    let waiting = node.handles().into_iter().filter_map(|it| Some((deadline(&it)?, it)));
    if let Some((_, sandbox)) = waiting.min_by_key(|(deadline, _)| *deadline) {
        let shared = Arc::clone(node);
        // If it fails, it is tried again.
        node.in_background(async move { drop(sandbox.apply(&shared, Event::Rouse).await) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_that_can_be_copied_is_chosen_or_else_the_smallest() {
        let chosen = |free| choose(vec![(50, 'b'), (90, 'c'), (10, 'a')], free).unwrap().1;
        assert_eq!([100, 60, 5].map(chosen), ['c', 'b', 'a']);
        assert_eq!(choose(Vec::<(u64, char)>::new(), 5), None);
    }
}
