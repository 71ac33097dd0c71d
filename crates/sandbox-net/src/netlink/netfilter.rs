//! The parts of nftables and connection tracking that cannot wait for a program to start.
//!
//! Everything here acts on the calling thread's namespace. Numbers are big-endian, unlike routing's.

use std::io;
use std::net::Ipv4Addr;

use rustix::io::Errno;

use super::{
    AF_INET, CREATE, Message, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, Socket, attribute, fixed, text,
    unless,
};

const NFNL_MSG_BATCH_BEGIN: u16 = 16;
const NFNL_MSG_BATCH_END: u16 = 17;
const NFNL_SUBSYS_CTNETLINK: u8 = 1;
const NFNL_SUBSYS_NFTABLES: u8 = 10;
const NFPROTO_INET: u8 = 1;

const NFT_MSG_NEWTABLE: u8 = 0;
const NFT_MSG_GETTABLE: u8 = 1;
const NFT_MSG_NEWCHAIN: u8 = 3;
const NFT_MSG_GETCHAIN: u8 = 4;
const NFT_MSG_NEWRULE: u8 = 6;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_META_DREG: u16 = 1;
const NFTA_META_KEY: u16 = 2;
const NFTA_CMP_SREG: u16 = 1;
const NFTA_CMP_OP: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_DATA_VALUE: u16 = 1;

const IPCTNL_MSG_CT_GET: u8 = 1;
const IPCTNL_MSG_CT_DELETE: u8 = 2;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_ZONE: u16 = 18;
const CTA_FILTER: u16 = 25;
const CTA_TUPLE_IP: u16 = 1;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_FILTER_ORIG_FLAGS: u16 = 1;
const CTA_FILTER_F_CTA_IP_SRC: u32 = 1;

fn open() -> io::Result<Socket> {
    Socket::open(Some(rustix::net::netlink::NETFILTER))
}

fn nftables(kind: u8, flags: u16, family: u8) -> Message {
    Message::new(u16::from_be_bytes([NFNL_SUBSYS_NFTABLES, kind]), flags, &[family, 0, 0, 0])
}

fn conntrack(kind: u8, flags: u16) -> Message {
    Message::new(u16::from_be_bytes([NFNL_SUBSYS_CTNETLINK, kind]), flags, &[AF_INET, 0, 0, 0])
}

/// Installs `table ip slot { chain nat { type nat hook postrouting priority srcnat; oif LINK masquerade } }`.
pub(crate) fn masquerade(link: u32) -> io::Result<()> {
    const TABLE: &str = "slot";
    const CHAIN: &str = "nat";

    let table = nftables(NFT_MSG_NEWTABLE, NLM_F_CREATE, AF_INET).text(NFTA_TABLE_NAME, TABLE);
    let chain = nftables(NFT_MSG_NEWCHAIN, NLM_F_CREATE, AF_INET)
        .text(NFTA_CHAIN_TABLE, TABLE)
        .text(NFTA_CHAIN_NAME, CHAIN)
        .text(NFTA_CHAIN_TYPE, "nat")
        .nested(NFTA_CHAIN_HOOK, |hook| {
            hook.attribute(NFTA_HOOK_HOOKNUM, libc::NF_INET_POST_ROUTING.to_be_bytes())
                .attribute(NFTA_HOOK_PRIORITY, libc::NF_IP_PRI_NAT_SRC.to_be_bytes())
        });
    // Only the last request asks for an acknowledgement, so any error arrives before it.
    let rule = nftables(NFT_MSG_NEWRULE, CREATE, AF_INET)
        .text(NFTA_RULE_TABLE, TABLE)
        .text(NFTA_RULE_CHAIN, CHAIN)
        .nested(NFTA_RULE_EXPRESSIONS, |list| {
            let list = expression(list, "meta", |meta| {
                meta.attribute(NFTA_META_KEY, libc::NFT_META_OIF.to_be_bytes())
                    .attribute(NFTA_META_DREG, libc::NFT_REG_1.to_be_bytes())
            });
            let list = expression(list, "cmp", |cmp| {
                cmp.attribute(NFTA_CMP_SREG, libc::NFT_REG_1.to_be_bytes())
                    .attribute(NFTA_CMP_OP, libc::NFT_CMP_EQ.to_be_bytes())
                    .nested(NFTA_CMP_DATA, |data| {
                        data.attribute(NFTA_DATA_VALUE, link.to_ne_bytes())
                    })
            });
            expression(list, "masq", |masq| masq)
        });

    let bracket = |kind| Message::new(kind, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES]);
    let batch = [bracket(NFNL_MSG_BATCH_BEGIN), table, chain, rule, bracket(NFNL_MSG_BATCH_END)];
    open()?.exchange(&batch.map(Message::finish).concat()).map(drop)
}

fn expression(list: Message, name: &str, fill: impl FnOnce(Message) -> Message) -> Message {
    list.nested(NFTA_LIST_ELEM, |item| item.text(NFTA_EXPR_NAME, name).nested(NFTA_EXPR_DATA, fill))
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
