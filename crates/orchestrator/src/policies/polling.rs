//! Decides when a running guest is asked for its usage and its events.

use std::time::Duration;

use sandbox_model::random;
use tokio::time::{sleep, timeout};

use crate::handle::SandboxHandle;
use crate::monitor::Monitor;

/// A guest is polled this soon after a client's request to envd, so that a sudden end loses few of its commands.
const DELAY_AFTER_USE: Duration = Duration::from_secs(1);
/// A guest is calm if it gets no requests and uses less than this share of its CPUs. Answering polls is most of
/// what it does, so it is polled less and less often.
const CALM_CPU_PERCENT: f32 = 2.0;
/// A calm guest is still polled once in this many intervals.
const MAX_INTERVALS_WHEN_CALM: u32 = 6;

/// Polls a sandbox's guest whenever it runs, until the sandbox ends.
pub(crate) async fn keep_polling(sandbox: SandboxHandle, interval: Duration) {
    while let Some(vm) = sandbox.next_vm().await {
        // Without jitter, all children of a fork, or all VMs that a server adopts, would be polled at once.
        let mut wait = interval.mul_f32(0.5 + f32::from(random::bytes::<1>()[0]) / 512.0);
        let mut last_request_count = None;
        while vm.ended().run_until_cancelled(until_due(&sandbox.monitor, wait)).await.is_some() {
            sandbox.monitor.poll_or_reap(vm.as_ref(), sandbox.inspect(|it| it.machine.cpus)).await;
            let request_count = sandbox.gate.finished_requests();
            let had_no_requests = request_count.is_some() && request_count == last_request_count;
            let uses_little =
                sandbox.monitor.last_sample().is_some_and(|it| it.cpu_percent < CALM_CPU_PERCENT);
            wait = if had_no_requests && uses_little {
                (wait * 2).min(interval * MAX_INTERVALS_WHEN_CALM)
            } else {
                interval
            };
            last_request_count = request_count;
        }
    }
}

async fn until_due(monitor: &Monitor, longest_wait: Duration) {
    let after_use = async {
        monitor.envd_used.notified().await;
        sleep(DELAY_AFTER_USE).await;
    };
    let _ = timeout(longest_wait, after_use).await;
}
