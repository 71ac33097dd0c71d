//! How much CPU, memory and disk the machine uses.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use envd_proto::report::Usage;

/// All that is wanted of either file is in its first lines.
const HEAD: usize = 2048;

pub(super) struct Gauges {
    stat: File,
    meminfo: File,
    root: File,
    /// The CPUs' ticks at the last reading.
    ticks: Ticks,
}

#[derive(Clone, Copy, Default)]
struct Ticks {
    busy: u64,
    idle: u64,
}

impl Gauges {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self {
            stat: File::open("/proc/stat")?,
            meminfo: File::open("/proc/meminfo")?,
            root: File::open("/")?,
            ticks: Ticks::default(),
        })
    }

    pub(super) fn read(&mut self) -> io::Result<Usage> {
        let (meminfo, disk) = (head(&self.meminfo)?, rustix::fs::fstatvfs(&self.root)?);
        let bytes = |name| numbers(&meminfo, name).next().unwrap_or(0) << 10;
        let mut usage = Usage::default();
        usage.cpu_percent = self.cpu_percent()?;
        usage.memory_total = bytes("MemTotal:");
        usage.memory_used = usage.memory_total.saturating_sub(bytes("MemAvailable:"));
        usage.memory_cached =
            (bytes("Buffers:") + bytes("Cached:")).saturating_sub(bytes("Shmem:"));
        usage.disk_total = disk.f_blocks * disk.f_frsize;
        usage.disk_used = disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize;
        Ok(usage)
    }

    /// The busy share of the time since the last call.
    pub(super) fn cpu_percent(&mut self) -> io::Result<f32> {
        let mut ticks = Ticks::default();
        // The columns after these count nested guests, whose time is in the first two as well.
        for (column, count) in numbers(&head(&self.stat)?, "cpu ").take(8).enumerate() {
            match column {
                // Idle, and waiting for I/O.
                3 | 4 => ticks.idle += count,
                _ => ticks.busy += count,
            }
        }
        let last = std::mem::replace(&mut self.ticks, ticks);
        let busy = ticks.busy.saturating_sub(last.busy);
        let all = busy + ticks.idle.saturating_sub(last.idle);
        Ok(busy as f32 / all.max(1) as f32 * 100.0)
    }
}

fn head(file: &File) -> io::Result<String> {
    let mut text = [0; HEAD];
    let len = file.read_at(&mut text, 0)?;
    Ok(String::from_utf8_lossy(&text[..len]).into_owned())
}

/// The numbers on the line that starts with `label`.
fn numbers<'a>(text: &'a str, label: &str) -> impl Iterator<Item = u64> + use<'a> {
    let line = text.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default();
    line.split_whitespace().map_while(|word| word.parse().ok())
}
