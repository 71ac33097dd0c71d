//! Receives the packets that the rules of a namespace [log](super::rule::Step::Log).

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{AF_INET, Message, NLM_F_ACK, attribute, field, netfilter};

pub(super) const GROUP: u16 = 1;

const NFNL_SUBSYS_ULOG: u8 = 4;
const NFULNL_MSG_CONFIG: u8 = 1;
const NFULA_CFG_CMD: u16 = 1;
const NFULA_CFG_MODE: u16 = 2;
const NFULA_CFG_QTHRESH: u16 = 5;
const NFULNL_CFG_CMD_BIND: u8 = 1;
const NFULNL_COPY_PACKET: u8 = 2;
const NFULA_PAYLOAD: u16 = 9;
/// The longest IPv4 header, and the two ports after it.
const COPIED_BYTES: u8 = 64;
/// The length of netlink's header and netfilter's, after which a message's attributes begin.
const HEADERS_LEN: usize = 20;

/// The addresses of a logged packet. The port is 0 unless the packet is TCP or UDP.
pub(crate) struct Packet {
    pub(crate) protocol: i32,
    pub(crate) source: Ipv4Addr,
    pub(crate) destination: SocketAddrV4,
}

pub(crate) struct PacketLog(AsyncFd<OwnedFd>);

impl PacketLog {
    /// Opens the log of the calling thread's namespace, which only one socket at a time can have.
    pub(crate) fn bind() -> io::Result<OwnedFd> {
        let [high, low] = GROUP.to_be_bytes();
        let kind = u16::from_be_bytes([NFNL_SUBSYS_ULOG, NFULNL_MSG_CONFIG]);
        let request = Message::new(kind, NLM_F_ACK, &[AF_INET, 0, high, low])
            .attribute(NFULA_CFG_CMD, [NFULNL_CFG_CMD_BIND])
            .attribute(NFULA_CFG_MODE, [0, 0, 0, COPIED_BYTES, NFULNL_COPY_PACKET, 0])
            // Each packet comes at once, in a datagram of its own.
            .attribute(NFULA_CFG_QTHRESH, 1_u32.to_be_bytes());
        let socket = netfilter::open()?;
        socket.exchange(&request.finish())?;
        socket.as_fd().try_clone_to_owned()
    }

    /// Takes the socket that [`bind`](Self::bind) has returned.
    pub(crate) fn new(socket: OwnedFd) -> io::Result<Self> {
        #[expect(unsafe_code, reason = "tokio has no safe way to wait on a netlink socket")]
        // SAFETY: an `OwnedFd` keeps the same descriptor open for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    pub(crate) async fn next(&self) -> io::Result<Packet> {
        let mut datagram = [0; 512];
        loop {
            let receive = |socket: &OwnedFd| match rustix::net::recv(
                socket,
                &mut datagram,
                RecvFlags::DONTWAIT,
            ) {
                // The packets came faster than they were read, and some are lost.
                Err(Errno::NOBUFS) => Ok(0),
                received => Ok(received?.0),
            };
            let length = self.0.async_io(Interest::READABLE, receive).await?;
            if let Some(packet) = parse(&datagram[..length]) {
                return Ok(packet);
            }
        }
    }
}

fn parse(datagram: &[u8]) -> Option<Packet> {
    let packet = attribute(datagram.get(HEADERS_LEN..)?, NFULA_PAYLOAD)?;
    let header_len = usize::from(packet.first()? & 0xf) * 4;
    let protocol = i32::from(*packet.get(9)?);
    let has_ports = [libc::IPPROTO_TCP, libc::IPPROTO_UDP].contains(&protocol);
    let port = if has_ports { u16::from_be_bytes(field(packet, header_len + 2)?) } else { 0 };
    let destination = SocketAddrV4::new(field::<4>(packet, 16)?.into(), port);
    Some(Packet { protocol, source: field::<4>(packet, 12)?.into(), destination })
}
