//! Whether anything goes on in the guest that a pause would disturb.

use std::net::Ipv4Addr;
use std::time::Duration;
use std::{fs, io};

use envd_proto::report::Activity;
use route_netlink::Routing;
use rustix::time::{ClockId, clock_gettime};

use crate::container::in_docker_networks;
use crate::procfs::Stat;

const TICK: Duration = Duration::from_millis(10);

pub(crate) fn activity(commands: usize) -> io::Result<Activity> {
    let mut activity = Activity::default();
    activity.commands = commands;
    let stat = Stat::open()?;
    let cpus = stat.cpus()?;
    let ticks = stat.read()?;
    let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    activity.busy = TICK.mul_f64(ticks.busy as f64);
    activity.awake = uptime.mul_f64(cpus as f64).saturating_sub(TICK.mul_f64(ticks.idle as f64));
    activity.connections = outside_connections();
    activity.connections += in_docker_networks(outside_connections).into_iter().sum::<usize>();
    Ok(activity)
}

/// The far end of each open connection in the calling thread's network that may lead to the outside.
fn outside_peers() -> Vec<Ipv4Addr> {
    // A guest has no external IPv6 address, but an IPv6 socket can still connect to an IPv4 address.
    let tables = ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"];
    let rows = tables.map(|table| fs::read_to_string(table).unwrap_or_default()).concat();
    rows.lines().filter_map(peer).filter(leads_out).collect()
}

/// Counts the connections of the calling thread's network, apart from those to the guest itself or its containers.
pub(crate) fn outside_connections() -> usize {
    let peers = outside_peers();
    let Ok(routing) = Routing::open() else { return peers.len() };
    peers.into_iter().filter(|peer| !matches!(routing.gateway_to(*peer), Ok(None))).count()
}

/// Parses a row of `/proc/net/tcp` or `/proc/net/tcp6`. Returns the remote address if the connection is
/// established or being opened.
fn peer(row: &str) -> Option<Ipv4Addr> {
    const ESTABLISHED: &str = "01";
    const SYN_SENT: &str = "02";
    let mut fields = row.split_whitespace().skip(2);
    let address = fields.next()?.split_once(':')?.0;
    let state = fields.next()?;
    let ipv4 = address.strip_prefix("0000000000000000FFFF0000").unwrap_or(address);
    let is_open = [ESTABLISHED, SYN_SENT].contains(&state) && ipv4.len() == 8;
    if !is_open {
        return None;
    }
    Some(u32::from_str_radix(ipv4, 16).ok()?.to_ne_bytes().into())
}

/// Whether `peer` is in the outside world. Link-local addresses are not, because the host's own connections
/// come from those.
fn leads_out(peer: &Ipv4Addr) -> bool {
    !peer.is_loopback() && !peer.is_link_local()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_open_connections_to_the_outside_count() {
        let counts = |far_end, state| {
            peer(&format!("  0: 024DFEA9:C350 {far_end}:01BB {state} 0:0"))
                .is_some_and(|it| leads_out(&it))
        };
        assert!(counts("0A7100CB", "01") && counts("0000000000000000FFFF00000A7100CB", "02"));
        assert!(!counts("0A7100CB", "06"));
        for local in ["0100007F", "05C8FEA9", "00000000000000000000000001000000"] {
            assert!(!counts(local, "01"), "{local}");
        }
    }
}
