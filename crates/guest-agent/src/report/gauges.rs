//! How much CPU, memory and disk the machine uses.

use std::io;

use envd_proto::report::Usage;

use crate::procfs::{Meminfo, Stat, Ticks};

const TICKS_PER_SECOND: u64 = 100;

pub(super) struct Gauges {
    stat: Stat,
    meminfo: Meminfo,
    /// The last two readings that were taken at least a second apart, the earlier one first.
    readings: Option<[Ticks; 2]>,
}

impl Gauges {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self { stat: Stat::open()?, meminfo: Meminfo::open()?, readings: None })
    }

    pub(super) fn read(&mut self) -> io::Result<Usage> {
        let memory = self.meminfo.read()?;
        let disk = rustix::fs::statvfs("/")?;
        let mut usage = Usage::default();
        usage.cpu_percent = self.cpu_percent()?;
        usage.memory_total = memory.total;
        usage.memory_used = memory.total.saturating_sub(memory.available);
        usage.memory_cached = memory.cached;
        usage.disk_total = disk.f_blocks * disk.f_frsize;
        usage.disk_used = disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize;
        Ok(usage)
    }

    /// Discards the CPU readings. It takes no new reading, because that would delay every start of a sandbox.
    /// So the next report shows a CPU usage of zero.
    pub(super) fn restart(&mut self) {
        self.readings = None;
    }

    /// Returns the percentage of CPU time that was busy since an earlier reading. It uses a reading that is
    /// at least a second old if there is one, because a figure over only a few ticks would be noise.
    fn cpu_percent(&mut self) -> io::Result<f32> {
        let now = self.stat.read()?;
        let since = |then: Ticks| {
            let busy = now.busy.saturating_sub(then.busy);
            (busy, busy + now.idle.saturating_sub(then.idle))
        };
        let [earlier, later] = self.readings.get_or_insert([now; 2]);
        if since(*later).1 >= TICKS_PER_SECOND {
            *earlier = *later;
            *later = now;
        }
        let (busy, all) = since(*earlier);
        Ok(busy as f32 / all.max(1) as f32 * 100.0)
    }
}
