//! The guest's side of [`envd_proto::net`], set up with five rtnetlink requests.
//!
//! Nothing here expires or is learned, so the guest can answer as soon as it is restored. Each
//! request's fixed part is laid out as the kernel structure that its comment names.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use envd_proto::net::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LEN};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netdevice};

use super::await_device;
use crate::error::{Context, StartError};

const INTERFACE: &str = "eth0";

/// `AF_INET`, in the one byte that rtnetlink has for it.
const INET: u8 = 2;

/// `NLM_F_REQUEST | NLM_F_ACK`.
const CHANGE: u16 = 0x005;

/// The same, with `NLM_F_CREATE | NLM_F_REPLACE`.
const CREATE: u16 = CHANGE | 0x500;

/// The size of `nlmsghdr`.
const HEADER_LEN: usize = 16;

pub(super) fn configure() -> Result<(), StartError> {
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None);
    let netlink = Netlink(socket.step("open a netlink socket")?);
    let index_of = |name| await_device(name, || netdevice::name_to_index(&netlink.0, name));
    netlink.bring_up(index_of("lo")?, &[]).step("bring up lo")?;

    let index = index_of(INTERFACE)?;
    disable_ipv6().step("turn off IPv6 on eth0")?;
    netlink.bring_up(index, &[(libc::IFLA_ADDRESS, &GUEST_MAC)]).step("bring up eth0")?;
    netlink.add_address(index).step("give eth0 its address")?;
    netlink.add_gateway_neighbour(index).step("add the gateway as a neighbour")?;
    netlink.add_default_route(index).step("add the default route")
}

/// The link has no IPv6 router, and looking for one would wake an idle guest for ever.
fn disable_ipv6() -> io::Result<()> {
    match std::fs::write(format!("/proc/sys/net/ipv6/conf/{INTERFACE}/disable_ipv6"), "1") {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        written => written,
    }
}

type Attribute<'a> = (u16, &'a [u8]);

struct Netlink(OwnedFd);

impl Netlink {
    fn bring_up(&self, index: u32, attributes: &[Attribute]) -> io::Result<()> {
        let up = libc::IFF_UP.to_ne_bytes();
        // ifinfomsg: family and type, index, flags, which flags to change.
        let link = [[0; 4], index.to_ne_bytes(), up, up];
        self.request(libc::RTM_NEWLINK, CHANGE, &link, attributes)
    }

    fn add_address(&self, index: u32) -> io::Result<()> {
        // ifaddrmsg: family, prefix length, flags, scope; index.
        let address = [[INET, PREFIX_LEN, 0, libc::RT_SCOPE_UNIVERSE], index.to_ne_bytes()];
        let local = (libc::IFA_LOCAL, &GUEST_ADDRESS.octets()[..]);
        self.request(libc::RTM_NEWADDR, CREATE, &address, &[local])
    }

    fn add_gateway_neighbour(&self, index: u32) -> io::Result<()> {
        let state = libc::NUD_PERMANENT.to_ne_bytes();
        // ndmsg: family; index; state, flags, type.
        let neighbour = [[INET, 0, 0, 0], index.to_ne_bytes(), [state[0], state[1], 0, 0]];
        let attributes: [Attribute; 2] =
            [(libc::NDA_DST, &GATEWAY_ADDRESS.octets()), (libc::NDA_LLADDR, &GATEWAY_MAC)];
        self.request(libc::RTM_NEWNEIGH, CREATE, &neighbour, &attributes)
    }

    fn add_default_route(&self, index: u32) -> io::Result<()> {
        // rtmsg: family, two prefix lengths, TOS; table, protocol, scope, type; flags.
        let route = [
            [INET, 0, 0, 0],
            [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST],
            [0; 4],
        ];
        let attributes: [Attribute; 2] =
            [(libc::RTA_GATEWAY, &GATEWAY_ADDRESS.octets()), (libc::RTA_OIF, &index.to_ne_bytes())];
        self.request(libc::RTM_NEWROUTE, CREATE, &route, &attributes)
    }

    /// Sends one request and waits for the kernel's verdict.
    fn request(
        &self,
        kind: u16,
        flags: u16,
        fixed: &[[u8; 4]],
        attributes: &[Attribute],
    ) -> io::Result<()> {
        let mut body = fixed.concat();
        for (kind, value) in attributes {
            let len = u16::try_from(4 + value.len()).map_err(io::Error::other)?;
            body.extend([&len.to_ne_bytes(), &kind.to_ne_bytes(), *value].concat());
            body.resize(body.len().next_multiple_of(4), 0);
        }
        let len = u32::try_from(HEADER_LEN + body.len()).map_err(io::Error::other)?;
        // nlmsghdr: length, type, flags, and a sequence number and port that can both be zero.
        let message: [&[u8]; 5] =
            [&len.to_ne_bytes(), &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body];
        net::send(&self.0, &message.concat(), SendFlags::empty())?;

        // The answer is a header and a negated errno. What follows them can be cut off.
        let mut answer = [0; HEADER_LEN + 4];
        net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            negated => Err(io::Error::from_raw_os_error(-negated)),
        }
    }
}
