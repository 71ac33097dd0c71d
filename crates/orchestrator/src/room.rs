//! How much the host has left, in bytes. What cannot be measured counts as plenty.

use std::fs;

use crate::node::Node;

/// What the VMs can still take before the kernel kills for it.
pub(crate) fn free_memory(node: &Node) -> u64 {
    let report = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let size = report.lines().find_map(|it| it.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    let on_host = size.and_then(|kib| kib.trim().parse::<u64>().ok()).map(|kib| kib << 10);
    let in_cgroup = node.cgroups.as_ref().and_then(vmm::Cgroups::spare_memory);
    on_host.into_iter().chain(in_cgroup).min().unwrap_or(u64::MAX)
}

/// On the filesystem of the home.
pub(crate) fn free_disk(node: &Node) -> u64 {
    rustix::fs::statvfs(node.home.path())
        .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}
