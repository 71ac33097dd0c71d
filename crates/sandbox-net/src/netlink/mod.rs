//! Builds netfilter's netlink requests, and reads the attributes of the answers. This is written by hand because
//! the library for nftables is under the GPL.
//!
//! Constants have the names that they have in the kernel's `uapi` headers.

pub(crate) mod chains;
pub(crate) mod netfilter;
pub(crate) mod nftables;
pub(crate) mod packet_log;
pub(crate) mod rule;

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, iter};

use route_netlink::{Socket, none_if};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::net::netlink::SocketAddrNetlink;

const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_ACK: u16 = 0x4;
const NLM_F_DUMP: u16 = 0x300;
const NLM_F_CREATE: u16 = 0x400;
const NLA_F_NESTED: u16 = 0x8000;
const NLA_TYPE_MASK: u16 = 0x3fff;
const AF_INET: u8 = 2;

/// A request under construction.
struct Message(Vec<u8>);

impl Message {
    /// Starts a request with its family's fixed `header`.
    fn new(kind: u16, flags: u16, header: &[u8]) -> Self {
        let flags = flags | NLM_F_REQUEST;
        Self([&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], header].concat())
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn attribute(self, kind: u16, value: impl AsRef<[u8]>) -> Self {
        self.enclose(kind, |message| message.raw(value.as_ref()))
    }

    fn text(self, kind: u16, value: &str) -> Self {
        self.enclose(kind, |message| message.raw(value.as_bytes()).raw(&[0]))
    }

    fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.enclose(kind | NLA_F_NESTED, fill)
    }

    /// Makes an attribute of whatever `fill` appends.
    fn enclose(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        let Self(mut bytes) = fill(self.raw(&[0; 2]).raw(&kind.to_ne_bytes()));
        let len = u16::try_from(bytes.len() - start).expect("attributes are short");
        bytes[start..start + 2].copy_from_slice(&len.to_ne_bytes());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(bytes)
    }

    /// Asks for an acknowledgement.
    fn acknowledged(mut self) -> Self {
        let flags = u16::from_ne_bytes([self.0[6], self.0[7]]) | NLM_F_ACK;
        self.0[6..8].copy_from_slice(&flags.to_ne_bytes());
        self
    }

    fn finish(mut self) -> Vec<u8> {
        let len = u32::try_from(self.0.len()).expect("requests are short");
        self.0[..4].copy_from_slice(&len.to_ne_bytes());
        self.0
    }
}

/// A socket that becomes readable when something changes in the namespace that it was opened in.
pub(crate) struct Notifications(Socket);

impl Notifications {
    pub(crate) fn of_nftables() -> io::Result<Self> {
        const NFNLGRP_NFTABLES: u32 = 7;
        Self::subscribe(netfilter::open()?, NFNLGRP_NFTABLES)
    }

    pub(crate) fn of_addresses() -> io::Result<Self> {
        Self::subscribe(Socket::open(None)?, libc::RTNLGRP_IPV4_IFADDR)
    }

    fn subscribe(socket: Socket, group: u32) -> io::Result<Self> {
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (group - 1)))?;
        Ok(Self(socket))
    }

    /// Discards all pending notifications, and returns whether there were any.
    pub(crate) fn take(&self) -> bool {
        let has_one = || {
            let received = rustix::net::recv(self, &mut [0_u8; 0], RecvFlags::DONTWAIT);
            // `ENOBUFS` means that notifications overflowed the socket's buffer, so it counts as one.
            matches!(received, Ok(_) | Err(Errno::NOBUFS))
        };
        iter::repeat_with(has_one).take_while(|has_one| *has_one).count() > 0
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The types and values in a list of attributes.
fn attributes(mut list: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let len = usize::from(u16::from_ne_bytes(field(list, 0)?));
        let attribute = (u16::from_ne_bytes(field(list, 2)?) & NLA_TYPE_MASK, list.get(4..len)?);
        list = list.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

/// The value of the first attribute of type `kind` in a list of them.
fn attribute(list: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(list).find_map(|(found, value)| (found == kind).then_some(value))
}

fn fixed<const N: usize>(list: &[u8], kind: u16) -> Option<[u8; N]> {
    field(attribute(list, kind)?, 0)
}

fn text(list: &[u8], kind: u16) -> Option<String> {
    Some(String::from_utf8_lossy(attribute(list, kind)?.strip_suffix(&[0])?).into_owned())
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
