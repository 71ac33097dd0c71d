//! The kernel's counters, through descriptors that stay open whatever becomes of `/proc`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// All that is wanted of each file is in its first page.
const HEAD: usize = 4096;

/// In bytes.
pub(crate) struct Memory {
    pub(crate) total: u64,
    /// What is free, or could be freed.
    pub(crate) available: u64,
    /// What caches the disk.
    pub(crate) cached: u64,
}

pub(crate) struct Meminfo(File);

impl Meminfo {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/proc/meminfo").map(Self)
    }

    pub(crate) fn read(&self) -> io::Result<Memory> {
        let text = head(&self.0)?;
        let bytes = |label| numbers(&text, label).next().unwrap_or(0) << 10;
        Ok(Memory {
            total: bytes("MemTotal:"),
            available: bytes("MemAvailable:"),
            cached: (bytes("Buffers:") + bytes("Cached:")).saturating_sub(bytes("Shmem:")),
        })
    }
}

/// The time of all CPUs since boot.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ticks {
    pub(crate) busy: u64,
    pub(crate) idle: u64,
}

pub(crate) struct Stat(File);

impl Stat {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/proc/stat").map(Self)
    }

    pub(crate) fn read(&self) -> io::Result<Ticks> {
        let mut ticks = Ticks::default();
        // The columns after these count nested guests, whose time is in the first two as well.
        for (column, count) in numbers(&head(&self.0)?, "cpu ").take(8).enumerate() {
            match column {
                // Idle, and waiting for I/O.
                3 | 4 => ticks.idle += count,
                _ => ticks.busy += count,
            }
        }
        Ok(ticks)
    }

    /// How many are online, whichever of them this process may run on.
    pub(crate) fn cpus(&self) -> io::Result<usize> {
        Ok(head(&self.0)?.lines().skip(1).take_while(|line| line.starts_with("cpu")).count())
    }
}

/// What the memory manager has done since boot.
#[derive(Clone, Copy)]
pub(crate) struct Paging {
    /// Waits for a mapped page to be read from the disk.
    pub(crate) major_faults: u64,
    pub(crate) kills: u64,
}

pub(crate) struct Vmstat(File);

impl Vmstat {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/proc/vmstat").map(Self)
    }

    pub(crate) fn read(&self) -> io::Result<Paging> {
        let text = head(&self.0)?;
        let count = |label| numbers(&text, label).next().unwrap_or(0);
        Ok(Paging { major_faults: count("pgmajfault "), kills: count("oom_kill ") })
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
