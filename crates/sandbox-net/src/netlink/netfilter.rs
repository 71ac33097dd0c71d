//! Looking up nftables tables, and forgetting tracked connections, without starting a program.
//!
//! Everything here acts on the calling thread's namespace. Numbers are big-endian, unlike routing's.

use std::io;
use std::net::Ipv4Addr;

use rustix::io::Errno;

use super::nftables::NFTA_CHAIN_NAME;
use super::{AF_INET, Message, NLM_F_ACK, NLM_F_DUMP, Socket, attribute, fixed, text, unless};

const NFNL_SUBSYS_CTNETLINK: u8 = 1;
pub(super) const NFNL_SUBSYS_NFTABLES: u8 = 10;
const NFPROTO_INET: u8 = 1;

const NFT_MSG_GETTABLE: u8 = 1;
const NFT_MSG_GETCHAIN: u8 = 4;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_CHAIN_TABLE: u16 = 1;

const IPCTNL_MSG_CT_GET: u8 = 1;
const IPCTNL_MSG_CT_DELETE: u8 = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_FILTER_F_CTA_IP_SRC: u32 = 1;

pub(super) fn open() -> io::Result<Socket> {
    Socket::open(Some(rustix::net::netlink::NETFILTER))
}

pub(super) fn nftables(kind: u8, flags: u16, family: u8) -> Message {
    Message::new(u16::from_be_bytes([NFNL_SUBSYS_NFTABLES, kind]), flags, &[family, 0, 0, 0])
}

fn conntrack(kind: u8, flags: u16) -> Message {
    Message::new(u16::from_be_bytes([NFNL_SUBSYS_CTNETLINK, kind]), flags, &[AF_INET, 0, 0, 0])
}

/// Whether the `inet` family has a table of this name.
pub(crate) fn has_table(name: &str) -> io::Result<bool> {
    let message = nftables(NFT_MSG_GETTABLE, NLM_F_ACK, NFPROTO_INET).text(NFTA_TABLE_NAME, name);
    Ok(unless(Errno::NOENT, open()?.request(message))?.is_some())
}

/// The `inet` tables that have a chain of this name.
pub(crate) fn tables_with_chain(name: &str) -> io::Result<Vec<String>> {
    let chains = open()?.request(nftables(NFT_MSG_GETCHAIN, NLM_F_DUMP, NFPROTO_INET))?;
    Ok(chains
        .iter()
        .filter_map(|body| body.get(4..))
        .filter(|chain| text(chain, NFTA_CHAIN_NAME).as_deref() == Some(name))
        .filter_map(|chain| text(chain, NFTA_CHAIN_TABLE))
        .collect())
}

/// Forgets every connection that `source` opened. This walks the kernel's whole table.
pub(crate) fn forget_connections(source: Ipv4Addr) -> io::Result<()> {
    let socket = open()?;
    let dump = conntrack(IPCTNL_MSG_CT_GET, NLM_F_DUMP)
        .nested(CTA_TUPLE_ORIG, |tuple| {
            tuple.nested(CTA_TUPLE_IP, |ip| ip.attribute(CTA_IP_V4_SRC, source.octets()))
        })
        .nested(CTA_FILTER, |filter| {
            filter.attribute(CTA_FILTER_ORIG_FLAGS, CTA_FILTER_F_CTA_IP_SRC.to_ne_bytes())
        });

    for entry in socket.request(dump)?.iter().filter_map(|body| body.get(4..)) {
        // A kernel that does not know the filter ignores it, and sends everybody's connections.
        let is_ours = |tuple: &&[u8]| {
            attribute(tuple, CTA_TUPLE_IP).and_then(|ip| fixed(ip, CTA_IP_V4_SRC))
                == Some(source.octets())
        };
        let Some(tuple) = attribute(entry, CTA_TUPLE_ORIG).filter(is_ours) else { continue };
        let mut delete =
            conntrack(IPCTNL_MSG_CT_DELETE, NLM_F_ACK).nested(CTA_TUPLE_ORIG, |to| to.raw(tuple));
        if let Some(zone) = attribute(entry, CTA_ZONE) {
            delete = delete.attribute(CTA_ZONE, zone);
        }
        unless(Errno::NOENT, socket.request(delete))?;
    }
    Ok(())
}
