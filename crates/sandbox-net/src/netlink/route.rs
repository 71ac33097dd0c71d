//! Links, addresses, neighbours and routes. IPv4 only.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::Ipv4Net;
use rustix::io::Errno;

use super::{
    AF_INET, CREATE, Message, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, Socket, field,
    fixed, text, unless,
};

const RTM_NEWLINK: u16 = 16;
const RTM_DELLINK: u16 = 17;
const RTM_GETLINK: u16 = 18;
const RTM_NEWADDR: u16 = 20;
const RTM_GETADDR: u16 = 22;
const RTM_NEWROUTE: u16 = 24;
const RTM_DELROUTE: u16 = 25;
const RTM_GETROUTE: u16 = 26;
const RTM_NEWNEIGH: u16 = 28;
const RTM_NEWQDISC: u16 = 36;
const VETH_INFO_PEER: u16 = 1;
const IFF_UP: u32 = 1;
const IF_OPER_UP: u8 = 6;
const RTNH_F_ONLINK: u32 = 4;
const TC_H_ROOT: u32 = u32::MAX;

/// Tells our routes from everyone else's: `ip route show proto 174`.
const ROUTE_PROTOCOL: u8 = 0xae;

pub(crate) type Mac = [u8; 6];

/// A network interface.
pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    /// The index of a veth's other end, in that end's namespace.
    pub(crate) peer: Option<u32>,
    /// Whether it has a carrier, and the kernel has noticed and begun to transmit.
    pub(crate) operational: bool,
}

impl Link {
    fn parse(body: &[u8]) -> Option<Self> {
        let list = body.get(16..)?;
        Some(Self {
            index: u32::from_ne_bytes(field(body, 4)?),
            name: text(list, libc::IFLA_IFNAME)?,
            peer: fixed(list, libc::IFLA_LINK).map(u32::from_ne_bytes),
            operational: fixed(list, libc::IFLA_OPERSTATE) == Some([IF_OPER_UP]),
        })
    }
}

/// A route to one address, in the main table.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct HostRoute {
    pub(crate) to: Ipv4Addr,
    /// The link that leads there. With none, the address is unreachable.
    pub(crate) link: Option<u32>,
    pub(crate) metric: u32,
}

impl HostRoute {
    fn parse(body: &[u8]) -> Option<Self> {
        let list = body.get(12..).filter(|_| body[5] == ROUTE_PROTOCOL)?;
        Some(Self {
            to: fixed(list, libc::RTA_DST)?.into(),
            link: fixed(list, libc::RTA_OIF).map(u32::from_ne_bytes),
            metric: fixed(list, libc::RTA_PRIORITY).map_or(0, u32::from_ne_bytes),
        })
    }

    fn message(self, kind: u16, flags: u16) -> Message {
        let route_type =
            if self.link.is_some() { libc::RTN_UNICAST } else { libc::RTN_UNREACHABLE };
        Message::new(kind, flags, &rtmsg(32, libc::RT_SCOPE_LINK, route_type, 0))
            .attribute(libc::RTA_DST, self.to.octets())
            .attribute(libc::RTA_OIF, self.link.unwrap_or(0).to_ne_bytes())
            .attribute(libc::RTA_PRIORITY, self.metric.to_ne_bytes())
    }
}

/// A handle on the routing of the namespace in which it was opened.
pub(crate) struct Routing(Socket);

impl Routing {
    pub(crate) fn open() -> io::Result<Self> {
        Socket::open(None).map(Self)
    }

    fn apply(&self, message: Message) -> io::Result<()> {
        self.0.request(message).map(drop)
    }

    fn query<T>(&self, message: Message, parse: fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        Ok(self.0.request(message)?.iter().filter_map(|body| parse(body)).collect())
    }

    pub(crate) fn links(&self) -> io::Result<Vec<Link>> {
        self.query(Message::new(RTM_GETLINK, NLM_F_DUMP, &ifinfomsg(0, 0)), Link::parse)
    }

    /// Looks up a link. The kernel first acts on any change of carrier that it had put off.
    pub(crate) fn link(&self, name: &str) -> io::Result<Link> {
        let message =
            Message::new(RTM_GETLINK, NLM_F_ACK, &ifinfomsg(0, 0)).text(libc::IFLA_IFNAME, name);
        self.query(message, Link::parse)?.pop().ok_or_else(|| Errno::NODEV.into())
    }

    /// Looks up a link, if there is one with this index.
    pub(crate) fn link_at(&self, index: u32) -> io::Result<Option<Link>> {
        let message = Message::new(RTM_GETLINK, NLM_F_ACK, &ifinfomsg(index, 0));
        Ok(unless(Errno::NODEV, self.query(message, Link::parse))?
            .and_then(|mut links| links.pop()))
    }

    /// Makes a veth pair with its `far` end in `namespace`. False if a name is taken.
    pub(crate) fn add_veth(
        &self,
        near: (&str, Mac),
        far: (&str, Mac),
        namespace: BorrowedFd<'_>,
    ) -> io::Result<bool> {
        // Unless told otherwise, the kernel allocates queues for every CPU.
        let end = |message: Message, (name, mac): (&str, Mac)| {
            message
                .raw(&ifinfomsg(0, 0))
                .text(libc::IFLA_IFNAME, name)
                .attribute(libc::IFLA_ADDRESS, mac)
                .attribute(libc::IFLA_NUM_TX_QUEUES, 1u32.to_ne_bytes())
                .attribute(libc::IFLA_NUM_RX_QUEUES, 1u32.to_ne_bytes())
        };
        let peer = |peer| {
            end(peer, far).attribute(libc::IFLA_NET_NS_FD, namespace.as_raw_fd().to_ne_bytes())
        };
        let message =
            end(Message::new(RTM_NEWLINK, CREATE, &[]), near).nested(libc::IFLA_LINKINFO, |info| {
                info.text(libc::IFLA_INFO_KIND, "veth")
                    .nested(libc::IFLA_INFO_DATA, |data| data.enclose(VETH_INFO_PEER, peer))
            });
        Ok(unless(Errno::EXIST, self.apply(message))?.is_some())
    }

    /// Deletes a link, if it still exists, and with it its routes and its peer.
    pub(crate) fn delete_link(&self, link: u32) -> io::Result<()> {
        unless(Errno::NODEV, self.apply(Message::new(RTM_DELLINK, NLM_F_ACK, &ifinfomsg(link, 0))))
            .map(drop)
    }

    pub(crate) fn set_up(&self, link: u32) -> io::Result<()> {
        self.apply(Message::new(RTM_NEWLINK, NLM_F_ACK, &ifinfomsg(link, IFF_UP)))
    }

    pub(crate) fn set_mac(&self, link: u32, mac: Mac) -> io::Result<()> {
        self.apply(
            Message::new(RTM_NEWLINK, NLM_F_ACK, &ifinfomsg(link, 0))
                .attribute(libc::IFLA_ADDRESS, mac),
        )
    }

    /// Has packets go straight to the link's driver.
    pub(crate) fn set_noqueue(&self, link: u32) -> io::Result<()> {
        let tcmsg = [0, link, 0, TC_H_ROOT, 0].map(u32::to_ne_bytes);
        self.apply(
            Message::new(RTM_NEWQDISC, CREATE, tcmsg.as_flattened())
                .text(libc::TCA_KIND, "noqueue"),
        )
    }

    /// Has a link send at most `rate` bytes a second, in bursts of a tenth of that.
    pub(crate) fn set_rate(&self, link: u32, rate: u32) -> io::Result<()> {
        const TCA_TBF_PARMS: u16 = 1;
        const TCA_TBF_BURST: u16 = 6;
        const TC_LINKLAYER_ETHERNET: u8 = 1;
        // It has to fit the largest packet that an offload makes.
        let burst = (rate / 10).max(128 << 10);
        // A `tc_tbf_qopt`: a `tc_ratespec`, another for the peak, and the length of the queue.
        let mut options = [[0; 4]; 9];
        options[0][1] = TC_LINKLAYER_ETHERNET;
        (options[2], options[6]) = (rate.to_ne_bytes(), (2 * burst).to_ne_bytes());
        let tcmsg = [0, link, 0, TC_H_ROOT, 0].map(u32::to_ne_bytes);
        let flags = NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
        let message = Message::new(RTM_NEWQDISC, flags, tcmsg.as_flattened());
        self.apply(message.text(libc::TCA_KIND, "tbf").nested(libc::TCA_OPTIONS, |tbf| {
            tbf.attribute(TCA_TBF_PARMS, options.as_flattened())
                .attribute(TCA_TBF_BURST, burst.to_ne_bytes())
        }))
    }

    /// Every address, after the index of its link.
    pub(crate) fn addresses(&self) -> io::Result<Vec<(u32, Ipv4Net)>> {
        self.query(Message::new(RTM_GETADDR, NLM_F_DUMP, &[AF_INET, 0, 0, 0, 0, 0, 0, 0]), |body| {
            let address = fixed(body.get(8..)?, libc::IFA_LOCAL)?.into();
            Some((u32::from_ne_bytes(field(body, 4)?), Ipv4Net::new(address, body[1]).ok()?))
        })
    }

    /// The destinations that are delivered to this namespace itself, broadcasts among them.
    pub(crate) fn local_networks(&self) -> io::Result<Vec<Ipv4Net>> {
        let mut networks =
            self.query(Message::new(RTM_GETROUTE, NLM_F_DUMP, &rtmsg(0, 0, 0, 0)), |body| {
                let list = body.get(12..).filter(|_| body[4] == libc::RT_TABLE_LOCAL)?;
                Ipv4Net::new(fixed(list, libc::RTA_DST)?.into(), body[1]).ok()
            })?;
        // The kernel announces an address a moment before it adds the route to it.
        networks.extend(self.addresses()?.into_iter().map(|(_, it)| Ipv4Net::from(it.addr())));
        Ok(networks)
    }

    pub(crate) fn add_address(&self, link: u32, address: Ipv4Net) -> io::Result<()> {
        let ifaddrmsg = [[AF_INET, address.prefix_len(), 0, 0], link.to_ne_bytes()];
        let message = Message::new(RTM_NEWADDR, CREATE, ifaddrmsg.as_flattened());
        self.apply(message.attribute(libc::IFA_LOCAL, address.addr().octets()))
    }

    /// Adds a permanent neighbour: one that needs no ARP, and is not changed by it.
    pub(crate) fn add_neighbour(&self, link: u32, address: Ipv4Addr, mac: Mac) -> io::Result<()> {
        let [a, b] = libc::NUD_PERMANENT.to_ne_bytes();
        let ndmsg = [[AF_INET, 0, 0, 0], link.to_ne_bytes(), [a, b, 0, 0]];
        let message = Message::new(RTM_NEWNEIGH, CREATE, ndmsg.as_flattened());
        self.apply(
            message.attribute(libc::NDA_DST, address.octets()).attribute(libc::NDA_LLADDR, mac),
        )
    }

    pub(crate) fn add_default_route(&self, link: u32, via: Ipv4Addr) -> io::Result<()> {
        let header = rtmsg(0, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST, RTNH_F_ONLINK);
        let message = Message::new(RTM_NEWROUTE, CREATE, &header);
        self.apply(
            message
                .attribute(libc::RTA_GATEWAY, via.octets())
                .attribute(libc::RTA_OIF, link.to_ne_bytes()),
        )
    }

    /// The routes that this crate added, in any process.
    pub(crate) fn routes(&self) -> io::Result<Vec<HostRoute>> {
        self.query(Message::new(RTM_GETROUTE, NLM_F_DUMP, &rtmsg(0, 0, 0, 0)), HostRoute::parse)
    }

    /// Adds a route. False if there is already one to that address with that metric.
    pub(crate) fn add_route(&self, route: HostRoute) -> io::Result<bool> {
        Ok(unless(Errno::EXIST, self.apply(route.message(RTM_NEWROUTE, CREATE)))?.is_some())
    }

    /// Deletes a route, if it still exists.
    pub(crate) fn delete_route(&self, route: HostRoute) -> io::Result<()> {
        unless(Errno::SRCH, self.apply(route.message(RTM_DELROUTE, NLM_F_ACK))).map(drop)
    }
}

/// The header of a link message, which turns `flags` on and leaves the others alone.
fn ifinfomsg(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn rtmsg(prefix_len: u8, scope: u8, route_type: u8, flags: u32) -> Vec<u8> {
    [
        [AF_INET, prefix_len, 0, 0],
        [libc::RT_TABLE_MAIN, ROUTE_PROTOCOL, scope, route_type],
        flags.to_ne_bytes(),
    ]
    .concat()
}
