//! Triggers the kernel's OOM killer as soon as the guest is thrashing, and not minutes later.
//!
//! The kernel kills a process only once it can reclaim no more memory. Without swap, it can spend a long time
//! evicting the code of running programs and reading it back. Three signs together identify that state: tasks
//! stall on memory, almost no memory is available, and major page faults keep occurring. A workload that
//! streams files shows only the first sign. The kernel reports stalls through a PSI trigger, so no timer is
//! needed.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::Interest;

use crate::procfs::{Meminfo, Memory, Paging, Vmstat};
use crate::runtime::pollable_for;

/// The PSI trigger. It fires when tasks have stalled on memory for a quarter of a one-second window.
const STALL: &[u8] = b"some 250000 1000000\0";

/// Memory is scarce when the available amount is at most `1 / SCARCE_PART` of the total, and also at most
/// `SCARCE_BYTES`.
const SCARCE_PART: u64 = 32;
const SCARCE_BYTES: u64 = 64 << 20;

/// While memory is scarce, stalls that are at most this far apart count as one episode.
const MAX_GAP: Duration = Duration::from_secs(5);

/// How many major faults in one episode mean that code is being read back again and again.
const THRASHING_FAULTS: u64 = 500;

/// The SysRq command that runs the OOM killer once.
const KILL: &[u8] = b"f";

/// Returns a task that runs for ever, and triggers the OOM killer whenever the guest thrashes.
pub(crate) fn end_thrashing() -> io::Result<impl Future<Output = ()>> {
    let mut pressure = File::options().read(true).write(true).open("/proc/pressure/memory")?;
    pressure.write_all(STALL)?;
    let stalls = pollable_for(Arc::new(pressure.into()), Interest::PRIORITY)?;
    let mut requests = File::options().write(true).open("/proc/sysrq-trigger")?;
    let meminfo = Meminfo::open()?;
    let vmstat = Vmstat::open()?;
    Ok(async move {
        let mut policy = OomPolicy::default();
        while let Ok(mut stall) = stalls.ready(Interest::PRIORITY).await {
            stall.clear_ready();
            if let (Ok(memory), Ok(paging)) = (meminfo.read(), vmstat.read())
                && policy.should_kill(Instant::now(), &memory, paging)
            {
                let _ = requests.write_all(KILL);
            }
        }
    })
}

/// Decides at each stall whether to trigger the OOM killer.
#[derive(Default)]
struct OomPolicy {
    /// The time of the current episode's last stall, and the paging counters at the episode's start.
    episode: Option<(Instant, Paging)>,
}

impl OomPolicy {
    fn should_kill(&mut self, now: Instant, memory: &Memory, paging: Paging) -> bool {
        let scarce = memory.available <= SCARCE_BYTES.min(memory.total / SCARCE_PART);
        // An OOM kill ends the episode, because the killed process needs a moment to release its memory.
        let ongoing = self
            .episode
            .filter(|&(last, start)| now <= last + MAX_GAP && start.kills == paging.kills);
        let start = ongoing.map_or(paging, |(_, start)| start);
        let thrashing = paging.major_faults >= start.major_faults + THRASHING_FAULTS;
        self.episode = (scarce && !thrashing).then_some((now, start));
        scarce && thrashing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the policy's decision for each stall. A stall is given as its time in seconds, the available
    /// MiB, and the counts of major faults and of kills.
    fn verdicts<const N: usize>(stalls: [(u64, u64, u64, u64); N]) -> [bool; N] {
        let mut policy = OomPolicy::default();
        let start = Instant::now();
        stalls.map(|(second, available, major_faults, kills)| {
            let memory = Memory { total: 512 << 20, available: available << 20, cached: 0 };
            let now = start + Duration::from_secs(second);
            policy.should_kill(now, &memory, Paging { major_faults, kills })
        })
    }

    #[test]
    fn lasting_thrashing_gets_one_kill() {
        let stalls = [(0, 1, 0, 0), (4, 1, 300, 0), (8, 1, 600, 0), (9, 1, 1200, 0)];
        assert_eq!(verdicts(stalls), [false, false, true, false]);
    }

    #[test]
    fn any_sign_that_is_missing_spares_the_workload() {
        for stalls in [
            [(0, 40, 0, 0), (1, 40, 999, 0)],
            [(0, 1, 0, 0), (1, 1, 99, 0)],
            [(0, 1, 0, 0), (60, 1, 999, 0)],
            [(0, 1, 0, 0), (1, 1, 999, 1)],
        ] {
            assert_eq!(verdicts(stalls), [false; 2], "{stalls:?}");
        }
    }
}
