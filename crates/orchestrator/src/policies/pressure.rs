//! Keeps the host from running out of memory, because the kernel's remedy is to kill a VM.
//!
//! Below [`min_free_memory`](crate::Capacity::min_free_memory), no sandbox is admitted, and guests are asked to
//! drop their caches. Below half of it, sandboxes are paused one after another. They are resumed when there is
//! room again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use node_tasks::{Tasks, lock, warn_if_failed};
use sandbox_model::{AutoPause, Event, SandboxId};
use tokio::time::{Instant, sleep, timeout};
use vm_runtime::{HostRuntime, VmHandle};

use super::shortage::Shortage;
use crate::error::Error;
use crate::handle::SandboxHandle;
use crate::registry::Registry;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Caches that are dropped more often than this only have to be read again.
const DROP_CACHES_INTERVAL: Duration = Duration::from_secs(30);
const DROP_CACHES_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a resumed guest gets to take its memory back, before the next one is resumed.
const RESUME_INTERVAL: Duration = Duration::from_secs(2);
/// How long a sandbox that could not be paused is passed over.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct MemoryPressure {
    min_free: u64,
    /// The sandboxes that are being paused, each with the bytes that its pause will free.
    pausing: Arc<Mutex<HashMap<SandboxId, u64>>>,
    registry: Arc<Registry>,
    runtime: Arc<HostRuntime>,
    tasks: Tasks,
}

impl MemoryPressure {
    pub(crate) fn new(
        min_free: u64,
        registry: Arc<Registry>,
        runtime: Arc<HostRuntime>,
        tasks: Tasks,
    ) -> Self {
        Self { min_free, pausing: Arc::default(), registry, runtime, tasks }
    }

    /// Checks the host's free memory again and again, and drops caches, pauses or resumes to match. Never returns.
    pub(crate) async fn keep_relieving(self) {
        let mut next_cache_drop = Instant::now();
        let mut next_resume = Instant::now();
        let mut shortage = Shortage::default();
        loop {
            sleep(CHECK_INTERVAL).await;
            self.runtime.lingering().make_room();
            // Read first: a pause that ends between the two readings is then counted twice, and never missed.
            let being_freed: u64 = lock(&self.pausing).values().sum();
            let free = self.runtime.resources().free_memory();
            shortage.observe(&self.registry.all(), free);
            let now = Instant::now();
            if free < self.min_free && now >= next_cache_drop {
                next_cache_drop = now + DROP_CACHES_INTERVAL;
                tracing::warn!(
                    free_mib = free >> 20,
                    "memory is short, so guests drop their caches"
                );
                self.drop_all_caches();
            }
            if free.saturating_add(being_freed) < self.min_free / 2 {
                self.pause_one(free, &shortage);
            } else if free >= self.min_free && now >= next_resume {
                next_resume = now + RESUME_INTERVAL;
                self.resume_one(free - self.min_free);
            }
        }
    }

    fn drop_all_caches(&self) {
        self.runtime.empty_pools();
        for vm in self.registry.all().iter().filter_map(SandboxHandle::vm) {
            self.tasks.spawn_until_closing(async move { drop_caches(vm.as_ref()).await });
        }
    }

    fn pause_one(&self, free: u64, shortage: &Shortage) {
        let mut candidates = self.registry.all();
        candidates.retain(|sandbox| !lock(&self.pausing).contains_key(&sandbox.id));
        let sizes = candidates
            .into_iter()
            .filter_map(|sandbox| Some((sandbox.vm()?.private_memory(), sandbox)));
        let sizes = Vec::from_iter(sizes);
        let being_freed: u64 = lock(&self.pausing).values().sum();
        let of_all = being_freed + sizes.iter().map(|(bytes, _)| bytes).sum::<u64>();
        let Some((bytes, sandbox)) = choose(sizes, free) else { return };
        sandbox.incidents.set_to_blame_for_shortage(shortage.is_caused_by(
            &sandbox.id,
            bytes,
            of_all,
            free,
        ));
        lock(&self.pausing).insert(sandbox.id.clone(), bytes);
        let pausing = Arc::clone(&self.pausing);
        let tasks = self.tasks.clone();
        self.tasks.spawn(async move {
            match sandbox.apply(Event::AutoPause(AutoPause::MemoryPressure)).await {
                Ok(_) | Err(Error::Paused(_) | Error::Ended { .. } | Error::ShuttingDown) => {}
                failed => {
                    warn_if_failed("pause a sandbox for its memory", failed);
                    let _ = tasks.unless_closing(sleep(RETRY_INTERVAL)).await;
                }
            }
            lock(&pausing).remove(&sandbox.id);
        });
    }

    /// Of the sandboxes that were paused for memory and whose whole memory fits in `spare`, resumes the one whose
    /// deadline comes first.
    fn resume_one(&self, spare: u64) {
        let deadline_if_candidate = |handle: &SandboxHandle| {
            handle.inspect(|sandbox| {
                let is_waiting = sandbox.lifecycle.auto_paused == Some(AutoPause::MemoryPressure);
                (is_waiting && sandbox.machine.memory_bytes() <= spare)
                    .then_some(sandbox.lifecycle.deadline)
            })
        };
        let candidates = self
            .registry
            .all()
            .into_iter()
            .filter_map(|it| Some((deadline_if_candidate(&it)?, it)));
        if let Some((_, sandbox)) = candidates.min_by_key(|(deadline, _)| *deadline) {
            // If this fails, a later round tries again.
            self.tasks
                .spawn_until_closing(async move { drop(sandbox.apply(Event::AutoResume).await) });
        }
    }
}

/// Chooses the sandbox to pause. A pause first copies the guest's private memory, so this takes the largest sandbox
/// whose copy fits in `free`, or else the smallest.
fn choose<T>(mut sizes: Vec<(u64, T)>, free: u64) -> Option<(u64, T)> {
    sizes.sort_by_key(|(bytes, _)| *bytes);
    sizes.truncate(sizes.partition_point(|(bytes, _)| *bytes < free).max(1));
    sizes.pop()
}

/// Asks a guest to drop its caches. A failure is ignored: at worst, sandboxes must be paused sooner.
pub(super) async fn drop_caches(vm: &dyn VmHandle) {
    let _ = vm.ended().run_until_cancelled(timeout(DROP_CACHES_TIMEOUT, vm.drop_caches())).await;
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
