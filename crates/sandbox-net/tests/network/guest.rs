//! A guest without a VM: a namespace whose tap is wired to the slot's, as a VMM would wire it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use envd_proto::net::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LEN};
use sandbox_net::{Namespace, Network, TAP_NAME};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinHandle;

use crate::world::Netns;

/// A running guest with an echo server. Dropping it lets go of the slot's namespace.
pub(crate) struct Guest {
    netns: Netns,
    vmm: JoinHandle<()>,
}

impl Guest {
    pub(crate) async fn create(network: &Network) -> (Namespace, Self) {
        let namespace = network.create(0).await.unwrap();
        let guest = Self::boot(&namespace);
        (namespace, guest)
    }

    /// The guest does not speak ARP, so it works only if the slot's neighbours are static.
    pub(crate) fn boot(namespace: &Namespace) -> Self {
        let netns = Netns::new();
        let inner = netns.enter(|| attach(tun(), "eth0")).unwrap();
        let text = |mac: [u8; 6]| mac.map(|byte| format!("{byte:02x}")).join(":");
        netns.sh(&format!(
            "ip link set lo up
            ip link set eth0 address {} arp off up
            ip address add {GUEST_ADDRESS}/{PREFIX_LEN} dev eth0
            ip neighbour replace {GATEWAY_ADDRESS} lladdr {} dev eth0
            ip route add default via {GATEWAY_ADDRESS}",
            text(GUEST_MAC),
            text(GATEWAY_MAC),
        ));
        netns.serve_tcp_echo();

        let outer = Netns::of(namespace).enter(|| attach(tun(), TAP_NAME)).unwrap();
        // Looking at a link makes the kernel act on its new carrier at once.
        Netns::of(namespace).sh(&format!("ip link show {TAP_NAME}"));
        #[expect(unsafe_code, reason = "tokio has no safe way to wait on a device")]
        // SAFETY: a `File` keeps the same descriptor open for as long as it lives.
        let [inner, outer] = [inner, outer].map(|tap| unsafe { AsyncFd::register(tap) }.unwrap());
        let vmm = tokio::spawn(async move {
            tokio::join!(pump(&inner, &outer), pump(&outer, &inner));
        });
        Self { netns, vmm }
    }
}

impl Deref for Guest {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.vmm.abort();
    }
}

async fn pump(from: &AsyncFd<File>, to: &AsyncFd<File>) {
    let mut frame = vec![0; 1 << 16];
    while let Ok(len) = from.async_io(Interest::READABLE, |mut tap| tap.read(&mut frame)).await {
        to.get_ref().write_all(&frame[..len]).unwrap();
    }
}

pub(crate) fn tun() -> File {
    File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")
        .unwrap()
}

/// Opens a tap by name, with vnet headers.
#[expect(unsafe_code, reason = "a tap can only be opened with an ioctl")]
pub(crate) fn attach(tun: File, name: &str) -> io::Result<File> {
    let flags = u16::try_from(libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).unwrap();
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the call reads and writes one `ifreq`, and `request` is that large.
    match unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) } {
        0 => Ok(tun),
        _ => Err(io::Error::last_os_error()),
    }
}
