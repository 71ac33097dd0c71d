//! How much CPU, memory and disk the machine uses.

use std::fs::File;
use std::io;

use envd_proto::report::Usage;

use crate::procfs::{Meminfo, Stat, Ticks};

pub(super) struct Gauges {
    stat: Stat,
    meminfo: Meminfo,
    root: File,
    /// As of the last reading.
    ticks: Ticks,
}

impl Gauges {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self {
            stat: Stat::open()?,
            meminfo: Meminfo::open()?,
            root: File::open("/")?,
            ticks: Ticks::default(),
        })
    }

    pub(super) fn read(&mut self) -> io::Result<Usage> {
        let (memory, disk) = (self.meminfo.read()?, rustix::fs::fstatvfs(&self.root)?);
        let mut usage = Usage::default();
        usage.cpu_percent = self.cpu_percent()?;
        usage.memory_total = memory.total;
        usage.memory_used = memory.total.saturating_sub(memory.available);
        usage.memory_cached = memory.cached;
        usage.disk_total = disk.f_blocks * disk.f_frsize;
        usage.disk_used = disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize;
        Ok(usage)
    }

    /// The busy share of the time since the last call.
    pub(super) fn cpu_percent(&mut self) -> io::Result<f32> {
        let last = std::mem::replace(&mut self.ticks, self.stat.read()?);
        let busy = self.ticks.busy.saturating_sub(last.busy);
        let all = busy + self.ticks.idle.saturating_sub(last.idle);
        Ok(busy as f32 / all.max(1) as f32 * 100.0)
    }
}
