//! How much the host has left, in bytes. What cannot be measured counts as plenty.

use std::fs;
use std::sync::Mutex;

use crate::node::Node;

/// What the VMs can still take before the kernel kills for it.
pub(crate) fn free_memory(node: &Node) -> u64 {
    let report = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let size = report.lines().find_map(|it| it.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    let on_host = size.and_then(|kib| kib.trim().parse::<u64>().ok()).map(|kib| kib << 10);
    let in_cgroup = node.cgroups.as_ref().and_then(vmm::Cgroups::spare_memory);
    on_host.into_iter().chain(in_cgroup).min().unwrap_or(u64::MAX)
}

/// Tells how busy the host's CPUs are, however often it is asked.
#[derive(Default)]
pub(crate) struct CpuMeter(Mutex<Reading>);

#[derive(Default)]
struct Reading {
    all_ticks: u64,
    idle_ticks: u64,
    busy: f32,
}

impl CpuMeter {
    /// Fewer ticks than this give no useful share.
    const LEAST_TICKS: u64 = 100;

    /// The share of them that was busy since the reading before, from 0 to 1.
    pub(crate) fn busy(&self) -> f32 {
        let report = fs::read_to_string("/proc/stat").unwrap_or_default();
        let ticks = report.split_whitespace().skip(1).take(8).map_while(|it| it.parse().ok());
        let ticks: Vec<u64> = ticks.collect();
        let (all_ticks, idle_ticks) =
            (ticks.iter().sum::<u64>(), ticks.iter().skip(3).take(2).sum::<u64>());
        let mut last = self.0.lock().expect("not poisoned");
        let passed = all_ticks.saturating_sub(last.all_ticks);
        if passed >= Self::LEAST_TICKS {
            let idle = idle_ticks.saturating_sub(last.idle_ticks) as f32 / passed as f32;
            *last = Reading { all_ticks, idle_ticks, busy: (1.0 - idle).clamp(0.0, 1.0) };
        }
        last.busy
    }
}

/// On the filesystem of the home.
pub(crate) fn free_disk(node: &Node) -> u64 {
    rustix::fs::statvfs(node.home.path())
        .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}
