//! How large the host is, and how much of it is free. Free memory or disk space that cannot be measured is
//! reported as `u64::MAX`.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use node_tasks::lock;
use sandbox_model::limits::MAX_CPUS;
use vmm::{Cgroups, Machine};

/// A share of CPU time is computed over at least this many ticks. Fewer would be mostly noise.
const LEAST_TICKS: u64 = 100;

/// The number of CPUs that this process may use.
pub fn host_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The largest machine that the host could run: all of its memory, and its CPUs up to `MAX_CPUS`.
pub fn host_size() -> Machine {
    let host = rustix::system::sysinfo();
    let memory_mib = host.totalram.saturating_mul(host.mem_unit.into()) >> 20;
    let cpus = u32::try_from(host_cpus()).map_or(MAX_CPUS, |cpus| cpus.min(MAX_CPUS));
    Machine::new(cpus, memory_mib.try_into().unwrap_or(u32::MAX))
}

/// Measures the host's free memory, free disk and CPU load. Each call asks the kernel, and so may block briefly.
#[derive(Clone)]
pub struct HostResources {
    home: Arc<PathBuf>,
    cgroups: Option<Arc<Cgroups>>,
    last_cpu_reading: Arc<Mutex<CpuReading>>,
    reclaimable_bytes: Arc<AtomicU64>,
}

/// Memory that is in use, but counts as free because it is given up on demand. It counts until this is dropped.
pub(crate) struct Reclaimable {
    bytes: u64,
    total: Arc<AtomicU64>,
}

impl Reclaimable {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Reclaimable {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct CpuReading {
    all_ticks: u64,
    idle_ticks: u64,
    busy_share: f32,
}

impl HostResources {
    /// `cgroups` is the parent of the VMs' cgroups, whose limit may be below the host's memory.
    pub fn new(home: PathBuf, cgroups: Option<Cgroups>) -> Self {
        Self {
            home: Arc::new(home),
            cgroups: cgroups.map(Arc::new),
            last_cpu_reading: Arc::default(),
            reclaimable_bytes: Arc::default(),
        }
    }

    /// The bytes that running VMs can still take. That includes the memory of lingering VMs.
    pub fn free_memory(&self) -> u64 {
        self.available_memory(0).saturating_add(self.reclaimable_bytes.load(Ordering::Relaxed))
    }

    pub(crate) fn count_as_reclaimable(&self, bytes: u64) -> Reclaimable {
        self.reclaimable_bytes.fetch_add(bytes, Ordering::Relaxed);
        Reclaimable { bytes, total: Arc::clone(&self.reclaimable_bytes) }
    }

    /// The bytes that can be taken without harm to any VM. The kernel counts the cached files that guests map as
    /// available too, but the guests would have to read those again.
    pub(crate) fn unused_memory(&self) -> u64 {
        self.available_memory(mapped_cache(meminfo).unwrap_or(0))
    }

    /// The bytes that can be taken before the kernel kills a process for memory, if the host keeps `spared` bytes
    /// of its page cache.
    fn available_memory(&self, spared: u64) -> u64 {
        let on_host = meminfo("MemAvailable").map(|available| available.saturating_sub(spared));
        let in_cgroup = self.cgroups.as_deref().and_then(Cgroups::spare_memory);
        on_host.into_iter().chain(in_cgroup).min().unwrap_or(u64::MAX)
    }

    /// The free bytes on the filesystem of the node's home folder.
    pub fn free_disk(&self) -> u64 {
        rustix::fs::statvfs(&*self.home)
            .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// The share of the host's CPU time that was busy since the last measurement, from 0 to 1. A call that
    /// comes too soon after that measurement returns the same value again.
    pub fn cpu_load(&self) -> f32 {
        // The first line has the ticks spent in user, nice, system, idle, iowait, irq, softirq and steal.
        let report = fs::read_to_string("/proc/stat").unwrap_or_default();
        let ticks: Vec<u64> =
            report.split_whitespace().skip(1).take(8).map_while(|it| it.parse().ok()).collect();
        let all_ticks: u64 = ticks.iter().sum();
        let idle_ticks: u64 = ticks.iter().skip(3).take(2).sum();
        let mut last = lock(&self.last_cpu_reading);
        let passed = all_ticks.saturating_sub(last.all_ticks);
        if passed >= LEAST_TICKS {
            let idle_share = idle_ticks.saturating_sub(last.idle_ticks) as f32 / passed as f32;
            *last = CpuReading {
                all_ticks,
                idle_ticks,
                busy_share: (1.0 - idle_share).clamp(0.0, 1.0),
            };
        }
        last.busy_share
    }
}

/// At least the bytes of cached files that are mapped. `Mapped` also counts shared memory, of which a model server may have
/// much. That never counts as available, and it is not on the lists of cached files.
fn mapped_cache(meminfo: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    Some(meminfo("Mapped")?.min(meminfo("Active(file)")? + meminfo("Inactive(file)")?))
}

/// The bytes that a field of `/proc/meminfo` gives.
fn meminfo(field: &str) -> Option<u64> {
    let report = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = report.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(kib.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_is_not_taken_for_mapped_files() {
        let with_30_cached = |mapped| {
            mapped_cache(|field| Some(if field == "Mapped" { mapped } else { 15 })).unwrap()
        };
        assert_eq!([with_30_cached(10), with_30_cached(900)], [10, 30]);
        assert!(mapped_cache(meminfo).is_some());
    }
}
