//! The steps that nftables rules are made of here, as the kernel's expressions.

use std::net::Ipv4Addr;

use super::Message;

pub(super) const NFTA_LIST_ELEM: u16 = 1;
pub(super) const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
/// `meta`, `ct`, `payload` and `immediate` all name the register that they load in this attribute.
const DREG: u16 = 1;
/// `meta` and `ct` say what to load in this one.
const KEY: u16 = 2;
const NFTA_PAYLOAD_BASE: u16 = 2;
const NFTA_PAYLOAD_OFFSET: u16 = 3;
const NFTA_PAYLOAD_LEN: u16 = 4;
const NFTA_CMP_SREG: u16 = 1;
const NFTA_CMP_OP: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_IMMEDIATE_DATA: u16 = 2;
const NFTA_REJECT_TYPE: u16 = 1;
const NFTA_REJECT_ICMP_CODE: u16 = 2;

const REGISTER: [u8; 4] = libc::NFT_REG_1.to_be_bytes();
const CT_STATE_RELATED: u32 = 1 << 2;
const ICMP_PKT_FILTERED: u8 = 13;
const TCP: u8 = 6;

/// One of a packet's addresses, by its offset in the IPv4 header.
#[derive(Clone, Copy)]
pub(crate) enum End {
    Source = 12,
    Destination = 16,
}

/// A condition, which ends its rule unless it holds, or an action.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    LeavesBy(u32),
    IsTcp,
    /// The packet is an ICMP error about a known connection.
    IsRelated,
    Is(End, Ipv4Addr),
    IsIn(End, &'static str),
    Accept,
    Goto(&'static str),
    Reset,
    Prohibit,
    Masquerade,
}

impl Step {
    /// Appends the step to a list of expressions.
    pub(super) fn encode(self, list: Message) -> Message {
        match self {
            Self::LeavesBy(link) => {
                equals(load(list, "meta", libc::NFT_META_OIF), &link.to_ne_bytes())
            }
            Self::IsTcp => equals(load(list, "meta", libc::NFT_META_L4PROTO), &[TCP]),
            Self::IsRelated => {
                equals(load(list, "ct", libc::NFT_CT_STATE), &CT_STATE_RELATED.to_ne_bytes())
            }
            Self::Is(end, address) => equals(load_address(list, end), &address.octets()),
            Self::IsIn(end, set) => expression(load_address(list, end), "lookup", |lookup| {
                lookup.text(NFTA_LOOKUP_SET, set).attribute(NFTA_LOOKUP_SREG, REGISTER)
            }),
            Self::Accept => verdict(list, libc::NF_ACCEPT, |verdict| verdict),
            Self::Goto(chain) => {
                verdict(list, libc::NFT_GOTO, |verdict| verdict.text(NFTA_VERDICT_CHAIN, chain))
            }
            Self::Reset => expression(list, "reject", |reject| {
                reject.attribute(NFTA_REJECT_TYPE, libc::NFT_REJECT_TCP_RST.to_be_bytes())
            }),
            Self::Prohibit => expression(list, "reject", |reject| {
                reject
                    .attribute(NFTA_REJECT_TYPE, libc::NFT_REJECT_ICMP_UNREACH.to_be_bytes())
                    .attribute(NFTA_REJECT_ICMP_CODE, [ICMP_PKT_FILTERED])
            }),
            Self::Masquerade => expression(list, "masq", |masq| masq),
        }
    }
}

fn load(list: Message, from: &str, key: i32) -> Message {
    expression(list, from, |load| load.attribute(DREG, REGISTER).attribute(KEY, key.to_be_bytes()))
}

fn load_address(list: Message, end: End) -> Message {
    expression(list, "payload", |payload| {
        payload
            .attribute(DREG, REGISTER)
            .attribute(NFTA_PAYLOAD_BASE, libc::NFT_PAYLOAD_NETWORK_HEADER.to_be_bytes())
            .attribute(NFTA_PAYLOAD_OFFSET, (end as u32).to_be_bytes())
            .attribute(NFTA_PAYLOAD_LEN, 4_u32.to_be_bytes())
    })
}

fn equals(list: Message, value: &[u8]) -> Message {
    expression(list, "cmp", |cmp| {
        cmp.attribute(NFTA_CMP_SREG, REGISTER)
            .attribute(NFTA_CMP_OP, libc::NFT_CMP_EQ.to_be_bytes())
            .nested(NFTA_CMP_DATA, |data| data.attribute(NFTA_DATA_VALUE, value))
    })
}

fn verdict(list: Message, code: i32, fill: impl FnOnce(Message) -> Message) -> Message {
    let verdict = |verdict: Message| fill(verdict.attribute(NFTA_VERDICT_CODE, code.to_be_bytes()));
    expression(list, "immediate", |immediate| {
        immediate
            .attribute(DREG, libc::NFT_REG_VERDICT.to_be_bytes())
            .nested(NFTA_IMMEDIATE_DATA, |data| data.nested(NFTA_DATA_VERDICT, verdict))
    })
}

fn expression(list: Message, name: &str, fill: impl FnOnce(Message) -> Message) -> Message {
    list.nested(NFTA_LIST_ELEM, |item| item.text(NFTA_EXPR_NAME, name).nested(NFTA_EXPR_DATA, fill))
}
