//! Calling the kernel's OOM killer when it is due, and not minutes later.
//!
//! The kernel kills only once it can reclaim nothing. With no swap, it can go on for a long time
//! evicting the code of running programs and reading it back. Three signs together tell that state:
//! tasks stall on memory, next to none is available, and mapped pages keep being read. Streaming
//! files shows only the first. The kernel reports the stalls, so watching takes no timer.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::Interest;

use crate::procfs::{Meminfo, Memory, Paging, Vmstat};
use crate::runtime::pollable_for;

/// Asks to hear of each second in which tasks waited for memory for a quarter of it.
const STALL: &[u8] = b"some 250000 1000000\0";

/// Memory is scarce when no more than this part of it is available, and no more than this much.
const SCARCE_PART: u64 = 32;
const SCARCE_BYTES: u64 = 64 << 20;

/// Stalls in scarce memory make one episode while they are no further apart than this.
const MAX_GAP: Duration = Duration::from_secs(5);

/// How many major faults in one episode mean that code is being read back again and again.
const THRASHING_FAULTS: u64 = 500;

/// The system request that runs the OOM killer once.
const KILL: &[u8] = b"f";

/// Returns a task that watches for ever.
pub(crate) fn end_thrashing() -> io::Result<impl Future<Output = ()>> {
    let mut pressure = File::options().read(true).write(true).open("/proc/pressure/memory")?;
    pressure.write_all(STALL)?;
    let stalls = pollable_for(Arc::new(pressure.into()), Interest::PRIORITY)?;
    let mut requests = File::options().write(true).open("/proc/sysrq-trigger")?;
    let (meminfo, vmstat) = (Meminfo::open()?, Vmstat::open()?);
    Ok(async move {
        let mut judge = Judge::default();
        while let Ok(mut stall) = stalls.ready(Interest::PRIORITY).await {
            stall.clear_ready();
            if let (Ok(memory), Ok(paging)) = (meminfo.read(), vmstat.read())
                && judge.should_kill(Instant::now(), &memory, paging)
            {
                let _ = requests.write_all(KILL);
            }
        }
    })
}

/// Decides at each stall.
#[derive(Default)]
struct Judge {
    /// When the present episode last stalled, and the counters at its start.
    episode: Option<(Instant, Paging)>,
}

impl Judge {
    fn should_kill(&mut self, now: Instant, memory: &Memory, paging: Paging) -> bool {
        let scarce = memory.available <= SCARCE_BYTES.min(memory.total / SCARCE_PART);
        // A kill ends the episode: its victim needs a moment to give the memory back.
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

    /// The verdicts on stalls, each given as its second, available MiB, major faults and kills.
    fn verdicts<const N: usize>(stalls: [(u64, u64, u64, u64); N]) -> [bool; N] {
        let (mut judge, start) = (Judge::default(), Instant::now());
        stalls.map(|(second, available, major_faults, kills)| {
            let memory = Memory { total: 512 << 20, available: available << 20, cached: 0 };
            let now = start + Duration::from_secs(second);
            judge.should_kill(now, &memory, Paging { major_faults, kills })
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
