//! Measures what a guest's services have done, for a host that waits until they have started.

use std::time::Duration;
use std::{fs, io};

use envd_proto::build::Work;

use crate::container::{cgroup_of, in_networks_of};
use crate::report::{activity, outside_connections};

/// Measures the containers of `pids`, or the whole guest if there are none. This blocks.
pub(super) fn measure(pids: &[u32]) -> io::Result<Work> {
    if pids.is_empty() {
        let guest = activity(0)?;
        return Ok(Work {
            cpu_time: guest.busy,
            network_bytes: network_bytes(),
            outside_connections: guest.connections,
        });
    }
    Ok(Work {
        cpu_time: pids.iter().filter_map(|pid| cpu_time_of_container(*pid)).sum(),
        network_bytes: in_networks_of(pids, network_bytes).into_iter().sum(),
        outside_connections: in_networks_of(pids, outside_connections).into_iter().sum(),
    })
}

/// Returns `None` if the container has exited.
fn cpu_time_of_container(pid: u32) -> Option<Duration> {
    let counters = fs::read_to_string(cgroup_of(pid).ok()?.join("cpu.stat")).ok()?;
    let usage = counters.lines().find_map(|line| line.strip_prefix("usage_usec "))?;
    usage.parse().ok().map(Duration::from_micros)
}

/// What `eth0` of the calling thread's network has received and sent. It is 0 if there is no such interface.
fn network_bytes() -> u64 {
    const RECEIVED_COLUMN: usize = 0;
    const SENT_COLUMN: usize = 8;
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
    let row = table.lines().find_map(|row| row.trim_start().strip_prefix("eth0:"));
    let counter = |column| row?.split_whitespace().nth(column)?.parse::<u64>().ok();
    [RECEIVED_COLUMN, SENT_COLUMN].into_iter().filter_map(counter).sum()
}
