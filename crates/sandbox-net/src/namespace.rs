//! A guest's network namespace, as the server holds it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use envd_proto::net::{CONTROL_ADDRESS, ENVD_PORT, GUEST_ADDRESS};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{OnceCell, watch};
use tokio::time::{sleep, timeout};

use crate::backstop::{Backstop, BlockedAddresses};
use crate::egress::Egress;
use crate::error::{Context, Error};
use crate::netlink::netfilter;
use crate::netns::{self, unblock};
use crate::slot::{DIAL_RANGE, UPLINK};
use crate::{Policy, TAP_NAME, dns};
use route_netlink::Routing;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
const ATTACH_POLL: Duration = Duration::from_millis(2);
/// The receive buffer of a connection to envd, which Linux doubles. What it holds is lost when the VM ends, so
/// it must be less than what envd keeps to send again.
const ENVD_RECEIVE_BUFFER: u32 = 208 << 10;

/// The network of one guest. [`AsFd`] gives the descriptor with which a VMM joins it.
///
/// Dropping it stops the DNS forwarder, and the updates to the namespace's list of blocked host addresses. A VMM
/// that lives on in the namespace keeps its connections, and can open new ones.
#[derive(Debug)]
pub struct Namespace {
    egress: Arc<Egress>,
    dns: dns::Forwarder,
    _backstop: Backstop,
    /// Set once the tap has been seen to carry packets.
    attached: OnceCell<()>,
}

impl Namespace {
    /// Installs the backstop table, which isolates the guest from inside its namespace, and starts the guest's
    /// DNS forwarder. This blocks, and needs a Tokio runtime.
    pub(crate) fn serve(
        egress: Egress,
        name_servers: Arc<[SocketAddr]>,
        blocked: watch::Receiver<BlockedAddresses>,
    ) -> Result<Self, Error> {
        let backstop = Backstop::start(&egress.slot, blocked)?;
        let egress = Arc::new(egress);
        let resolver = dns::Resolver { egress: egress.clone(), name_servers };
        let dns = netns::within(egress.slot.namespace.as_fd(), dns::Listeners::bind)
            .and_then(|listeners| dns::Forwarder::start(listeners, resolver))
            .context("listen for the guest's DNS queries")?;
        Ok(Self { egress, dns, _backstop: backstop, attached: OnceCell::new() })
    }

    /// Replaces the guest's policy atomically. On an error, the old policy stays.
    ///
    /// Open connections that the new policy does not allow stop carrying data. Other connections are not
    /// disturbed, and neither are those from [`connect`](Self::connect). The kernel keeps enforcing the
    /// policy after this `Namespace` is dropped.
    pub async fn set_policy(&self, policy: &Policy) -> Result<(), Error> {
        policy.check()?;
        let egress = self.egress.clone();
        let policy = policy.clone();
        unblock(move || egress.set(policy)).await.context("set the egress policy")
    }

    /// Makes the namespace drop all of its guest's outbound traffic, and answer no DNS query, until it next gets
    /// a [policy](Self::set_policy).
    pub async fn hold(&self) -> Result<(), Error> {
        let egress = self.egress.clone();
        unblock(move || egress.hold()).await.context("hold back the guest's traffic")
    }

    /// Limits the traffic that the guest receives, and the traffic that it sends out of the namespace, to
    /// `bytes` per second each. What the guest sends on a connection from [`connect`](Self::connect) is not
    /// limited.
    pub async fn limit_rate(&self, bytes: NonZeroU32) -> Result<(), Error> {
        let limit = move || {
            let inside = Routing::open()?;
            let limit = |name| inside.set_rate(inside.link(name)?.index, bytes.get());
            [TAP_NAME, UPLINK].into_iter().try_for_each(limit)
        };
        self.egress.slot.inside(limit).await.context("limit the guest's rate, which needs sch_tbf")
    }

    pub(crate) fn link(&self) -> u32 {
        self.egress.slot.link
    }

    /// Connects to a TCP port of the guest, with `TCP_NODELAY` set.
    ///
    /// This avoids two problems that would each cost a one-second SYN retransmission. First, the SYN is not
    /// sent until a VMM has opened the tap. Second, each connection comes from a random link-local address,
    /// so that a restored guest does not mistake it for a connection from before its snapshot.
    ///
    /// # Errors
    ///
    /// Fails with `ConnectionRefused` if nothing listens on the port, and with `HostUnreachable` if no VMM
    /// opens the tap within ten seconds. If the guest does not answer, this waits until TCP gives up.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.connect_to(GUEST_ADDRESS, port).await
    }

    /// Like [`connect`](Self::connect), for envd on its [control interface](CONTROL_ADDRESS).
    pub async fn connect_to_control_interface(&self) -> io::Result<TcpStream> {
        self.connect_to(CONTROL_ADDRESS, ENVD_PORT).await
    }

    /// Whether the guest has opened a TCP connection to the outside that is still established.
    pub async fn has_outbound_connections(&self) -> io::Result<bool> {
        self.egress.slot.inside(|| netfilter::has_established_connection(GUEST_ADDRESS)).await
    }

    /// Stops answering the guest's DNS queries, so that the next server can. The rest stays as it is.
    pub async fn stop_serving(&self) {
        self.dns.stop().await;
    }

    async fn connect_to(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        self.attached.get_or_try_init(|| self.wait_for_vmm()).await?;
        let socket = self.egress.slot.inside(TcpSocket::new_v4).await?;
        socket.set_nodelay(true)?;
        if port == ENVD_PORT {
            socket.set_recv_buffer_size(ENVD_RECEIVE_BUFFER)?;
        }
        socket.bind(SocketAddrV4::new(dial_address()?, 0).into())?;
        socket.connect((address, port).into()).await
    }

    /// Stops DNS, deletes the link to the host, and deletes the host's conntrack entries for the guest.
    ///
    /// The kernel frees the namespace itself once nothing holds it any more. Calling this again does no harm.
    pub async fn destroy(&self) -> Result<(), Error> {
        self.dns.stop().await;
        let slot = self.egress.slot.clone();
        unblock(move || slot.unlink()).await
    }

    async fn wait_for_vmm(&self) -> io::Result<()> {
        let attached = async {
            while !self.egress.slot.inside(|| Routing::open()?.link(TAP_NAME)).await?.operational {
                sleep(ATTACH_POLL).await;
            }
            Ok(())
        };
        timeout(ATTACH_TIMEOUT, attached).await.map_err(|_| {
            io::Error::new(io::ErrorKind::HostUnreachable, "no VMM has opened the tap")
        })?
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.egress.slot.namespace.as_fd()
    }
}

/// A random address in [`DIAL_RANGE`], other than its first and its last.
fn dial_address() -> io::Result<Ipv4Addr> {
    let offset =
        getrandom::u32().map_err(io::Error::other)? % (DIAL_RANGE.hostmask().to_bits() - 1);
    Ok(Ipv4Addr::from_bits(DIAL_RANGE.network().to_bits() + 1 + offset))
}
