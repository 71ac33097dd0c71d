//! A guest's network namespace, as the server holds it.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use egress_relay::protocol::UPLINK;
use envd_proto::net::{CONTROL_ADDRESS, ENVD_PORT, GUEST_ADDRESS};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};

use crate::backstop::Backstop;
use crate::egress::Egress;
use crate::error::{Context, Error};
use crate::inspection::Inspector;
use crate::netlink::netfilter;
use crate::netns::{self, unblock};
use crate::slot::DIAL_RANGE;
use crate::task::Task;
use crate::{Credentials, Notice, Policy, TAP_NAME, dns, refused_packets};
use route_netlink::Routing;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
const ATTACH_POLL: Duration = Duration::from_millis(2);
/// The receive buffer of a connection to envd, which Linux doubles. What it holds is lost when the VM ends, so
/// it must be less than what envd keeps to send again.
const ENVD_RECEIVE_BUFFER: u32 = 208 << 10;

/// The network of one guest. [`AsFd`] gives the descriptor with which a VMM joins it.
///
/// Dropping it stops the DNS forwarder, and the updates to the namespace's list of blocked host addresses. A VMM
/// that lives on in the namespace keeps its connections, and can open those that need no relay.
#[derive(Debug)]
pub struct Namespace {
    egress: Arc<Egress>,
    dns: dns::Forwarder,
    inspector: Inspector,
    refused_packets: Task,
    _backstop: Backstop,
    /// Set once the tap has been seen to carry packets.
    attached: OnceCell<()>,
}

impl Namespace {
    /// Installs the backstop table, which isolates the guest from inside its namespace, and starts the guest's
    /// DNS forwarder. This blocks, and needs a Tokio runtime.
    pub(crate) fn serve(egress: Egress) -> Result<Self, Error> {
        let backstop = Backstop::start(&egress.slot, egress.host.blocked.clone())?;
        let egress = Arc::new(egress);
        let resolver = Arc::new(dns::Resolver { egress: egress.clone() });
        let dns = netns::within(egress.slot.namespace.as_fd(), dns::Listeners::bind)
            .and_then(|listeners| dns::Forwarder::start(listeners, resolver.clone()))
            .context("listen for the guest's DNS queries")?;
        Ok(Self {
            dns,
            inspector: Inspector::new(resolver),
            refused_packets: Task::spawn(refused_packets::keep_reporting(egress.clone())),
            egress,
            _backstop: backstop,
            attached: OnceCell::new(),
        })
    }

    pub(crate) async fn adopt_relay(&self) -> Result<(), Error> {
        self.inspector.adopt().await.context("take over the guest's relay")
    }

    /// Sets the id by which [services](crate::Service::sandbox_header) know this guest. Call it before a policy lets
    /// the guest reach any.
    pub fn set_sandbox_id(&self, id: &str) {
        self.egress.set_sandbox_id(id);
    }

    /// Waits until there is something to tell the guest's user, and takes all of it. Under one policy, each refusal is
    /// told only once.
    pub async fn take_notices(&self) -> Vec<Notice> {
        self.egress.notices.take().await
    }

    /// Adds a [refusal](Notice::Refused) of the caller's own to the notices.
    pub fn report(&self, reason: String) {
        self.egress.notices.refuse(reason);
    }

    /// The source of secrets and certificates, if the guest's policy has rules. The guest must then trust that source's
    /// authority.
    pub fn credentials_in_use(&self) -> Option<&dyn Credentials> {
        let has_rules =
            self.egress.watch().borrow().as_ref().is_some_and(|it| !it.rules.is_empty());
        self.egress.host.credentials.as_deref().filter(|_| has_rules)
    }

    /// Replaces the guest's policy atomically. On an error, the old policy stays.
    ///
    /// Open connections that the new policy does not allow stop carrying data. Other connections are not
    /// disturbed, and neither are those from [`connect`](Self::connect). The kernel keeps enforcing the
    /// policy after this `Namespace` is dropped.
    pub async fn set_policy(&self, policy: &Policy) -> Result<(), Error> {
        policy.check()?;
        if policy.needs_relay() {
            self.inspector.start().await.context("listen for the guest's diverted connections")?;
        }
        let egress = self.egress.clone();
        let policy = policy.clone();
        unblock(move || egress.set(policy)).await.context("set the egress policy")?;
        self.inspector.review().await.context("apply the egress policy to the relay's connections")
    }

    /// Makes the namespace drop all of its guest's outbound traffic, and answer no DNS query, until it next gets
    /// a [policy](Self::set_policy). Its relayed connections are cut.
    pub async fn hold(&self) -> Result<(), Error> {
        self.inspector.stop_relay().await;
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

    /// Stops taking the guest's DNS queries and diverted connections, so that the next server can. The rest stays as
    /// it is.
    pub async fn stop_serving(&self) {
        tokio::join!(self.dns.stop(), self.inspector.stop_serving(), self.refused_packets.stop());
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

    /// Stops DNS and the relay, deletes the link to the host, and deletes the host's conntrack entries for the guest.
    ///
    /// The kernel frees the namespace itself once nothing holds it any more. Calling this again does no harm.
    pub async fn destroy(&self) -> Result<(), Error> {
        self.stop_serving().await;
        self.inspector.stop_relay().await;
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
