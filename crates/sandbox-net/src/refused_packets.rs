//! Turns the packets that the kernel has refused into notices.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use envd_proto::net::GUEST_ADDRESS;
use tokio::time::sleep;

use crate::egress::{Egress, HTTPS_PORT};
use crate::netlink::packet_log::{Packet, PacketLog};

/// The pause after each packet, which bounds what a flood costs the server. The kernel drops what does not fit meanwhile.
const PACE: Duration = Duration::from_millis(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until it is dropped.
pub(crate) async fn keep_reporting(egress: Arc<Egress>) {
    // The last server may still have the log.
    while let Err(error) = report(&egress).await {
        tracing::debug!(%error, "cannot read a namespace's log of refused packets");
        sleep(RETRY_INTERVAL).await;
    }
}

async fn report(egress: &Egress) -> io::Result<()> {
    let log = PacketLog::new(egress.slot.inside(PacketLog::bind).await?)?;
    loop {
        if let Some(reason) = explain(egress, &log.next().await?) {
            egress.notices.refuse(reason);
        }
        sleep(PACE).await;
    }
}

fn explain(egress: &Egress, &Packet { protocol, source, destination }: &Packet) -> Option<String> {
    let address = *destination.ip();
    let target = egress.describe(destination);
    let what = match protocol {
        _ if source != GUEST_ADDRESS => return None,
        libc::IPPROTO_TCP => format!("a connection to {target}"),
        // A client whose QUIC is refused goes on over TCP.
        libc::IPPROTO_UDP if destination.port() == HTTPS_PORT => return None,
        libc::IPPROTO_UDP => format!("a datagram to {target}"),
        _ => format!("a packet to {address}"),
    };
    if let Some((hostname, port)) = egress.host.services.behind(address) {
        return Some(format!(
            "{what} was refused: the service {hostname} has only TCP port {port}, for the sandboxes that allow its name"
        ));
    }
    let why = if egress.host.blocks(address) {
        crate::firewall::BLOCKED
    } else {
        "its address is denied"
    };
    Some(format!("{what} was refused: {why}"))
}
