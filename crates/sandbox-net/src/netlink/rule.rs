//! Encodes the conditions and actions of this crate's nftables rules as kernel expressions, and decodes the
//! few expressions that it needs to recognise in other programs' rules.

use std::net::Ipv4Addr;

use super::{Message, attribute, fixed, text};

pub(super) const NFTA_LIST_ELEM: u16 = 1;
pub(super) const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
/// `meta`, `ct`, `payload` and `immediate` all name the register that they load in this attribute.
const DREG: u16 = 1;
/// `meta` and `ct` say in this attribute which value to load.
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
/// An `iptables` match or target has its name in this attribute.
const NFTA_XT_NAME: u16 = 1;
const NFTA_LOG_GROUP: u16 = 1;
const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
const NFTA_REJECT_TYPE: u16 = 1;
const NFTA_REJECT_ICMP_CODE: u16 = 2;

const REGISTER: [u8; 4] = libc::NFT_REG_1.to_be_bytes();
const CT_STATE_RELATED: u32 = 1 << 2;
const CT_STATE_NEW: u32 = 1 << 3;
const ICMP_PKT_FILTERED: u8 = 13;
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;

/// One of a packet's addresses, by its offset in the IPv4 header.
#[derive(Clone, Copy)]
pub(crate) enum End {
    Source = 12,
    Destination = 16,
}

/// One step of a rule: a condition or an action. If a condition does not hold, the rest of the rule is
/// skipped.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    LeavesBy(u32),
    IsTcp,
    IsUdp,
    IsIcmp,
    /// The TCP or UDP header has this destination port.
    ToPort(u16),
    /// The transport header has these bytes at this offset.
    Has(u32, &'static [u8]),
    /// The packet is an ICMP error about a known connection.
    IsRelated,
    /// The packet belongs to no connection that has been answered.
    IsNew,
    Is(End, Ipv4Addr),
    IsIn(End, &'static str),
    Accept,
    Drop,
    Goto(&'static str),
    Reset,
    Prohibit,
    Masquerade,
    /// Sends the connection to this port of the namespace itself.
    Redirect(u16),
    /// Copies the packet's headers to the namespace's [log](super::packet_log).
    Log,
}

impl Step {
    /// Appends the step to a list of expressions.
    pub(super) fn encode(self, list: Message) -> Message {
        match self {
            Self::LeavesBy(link) => {
                equals(load(list, "meta", libc::NFT_META_OIF), &link.to_ne_bytes())
            }
            Self::IsTcp => equals(load(list, "meta", libc::NFT_META_L4PROTO), &[TCP]),
            Self::IsUdp => equals(load(list, "meta", libc::NFT_META_L4PROTO), &[UDP]),
            Self::ToPort(port) => equals(
                load_bytes(list, libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2),
                &port.to_be_bytes(),
            ),
            Self::IsIcmp => equals(load(list, "meta", libc::NFT_META_L4PROTO), &[ICMP]),
            Self::Has(offset, bytes) => {
                let length = bytes.len().try_into().expect("it fits a register");
                equals(load_bytes(list, libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length), bytes)
            }
            Self::IsRelated => {
                equals(load(list, "ct", libc::NFT_CT_STATE), &CT_STATE_RELATED.to_ne_bytes())
            }
            Self::IsNew => {
                equals(load(list, "ct", libc::NFT_CT_STATE), &CT_STATE_NEW.to_ne_bytes())
            }
            Self::Is(end, address) => equals(load_address(list, end), &address.octets()),
            Self::IsIn(end, set) => expression(load_address(list, end), "lookup", |lookup| {
                lookup.text(NFTA_LOOKUP_SET, set).attribute(NFTA_LOOKUP_SREG, REGISTER)
            }),
            Self::Accept => verdict(list, libc::NF_ACCEPT, |verdict| verdict),
            Self::Drop => verdict(list, libc::NF_DROP, |verdict| verdict),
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
            Self::Redirect(port) => {
                let loaded = expression(list, "immediate", |immediate| {
                    immediate.attribute(DREG, REGISTER).nested(NFTA_IMMEDIATE_DATA, |data| {
                        data.attribute(NFTA_DATA_VALUE, port.to_be_bytes())
                    })
                });
                expression(loaded, "redir", |redir| {
                    redir.attribute(NFTA_REDIR_REG_PROTO_MIN, REGISTER)
                })
            }
            Self::Log => expression(list, "log", |log| {
                log.attribute(NFTA_LOG_GROUP, super::packet_log::GROUP.to_be_bytes())
            }),
        }
    }
}

/// Which of a forwarded packet's two links is meant.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Incoming,
    Outgoing,
}

impl Side {
    fn name_key(self) -> i32 {
        match self {
            Self::Incoming => libc::NFT_META_IIFNAME,
            Self::Outgoing => libc::NFT_META_OIFNAME,
        }
    }
}

/// Appends the expressions that `iptables` generates for `-i PREFIX+ -j ACCEPT`, or for the same with `-o`.
pub(super) fn accept_by_link_name(list: Message, side: Side, prefix: &str) -> Message {
    let matched = equals(load(list, "meta", side.name_key()), prefix.as_bytes());
    Step::Accept.encode(expression(matched, "counter", |counter| counter))
}

/// A part of a rule that was read from the kernel.
#[derive(PartialEq)]
pub(super) enum Expression {
    LinkName(Side),
    Equals(Vec<u8>),
    Accept,
    /// Drops or rejects.
    Drop,
    Other,
}

impl Expression {
    /// Decodes an expression. Returns `None` for one that does not affect the verdict, such as a counter.
    pub(super) fn decode(encoded: &[u8]) -> Option<Self> {
        let data = attribute(encoded, NFTA_EXPR_DATA).unwrap_or_default();
        let is_xt = |name| text(data, NFTA_XT_NAME).as_deref() == Some(name);
        let known = match text(encoded, NFTA_EXPR_NAME).as_deref().unwrap_or_default() {
            "counter" | "log" => return None,
            "match" if is_xt("comment") => return None,
            "reject" => Some(Self::Drop),
            "target" if is_xt("REJECT") => Some(Self::Drop),
            "immediate" => Self::verdict(data),
            "meta" => [Side::Incoming, Side::Outgoing]
                .into_iter()
                .find(|side| fixed(data, KEY) == Some(side.name_key().to_be_bytes()))
                .map(Self::LinkName),
            "cmp" if fixed(data, NFTA_CMP_OP) == Some(libc::NFT_CMP_EQ.to_be_bytes()) => {
                let value =
                    attribute(data, NFTA_CMP_DATA).and_then(|it| attribute(it, NFTA_DATA_VALUE));
                value.map(|value| Self::Equals(value.to_vec()))
            }
            _ => None,
        };
        Some(known.unwrap_or(Self::Other))
    }

    fn verdict(immediate: &[u8]) -> Option<Self> {
        let verdict = attribute(attribute(immediate, NFTA_IMMEDIATE_DATA)?, NFTA_DATA_VERDICT)?;
        match i32::from_be_bytes(fixed(verdict, NFTA_VERDICT_CODE)?) {
            libc::NF_ACCEPT => Some(Self::Accept),
            libc::NF_DROP => Some(Self::Drop),
            _ => None,
        }
    }
}

fn load(list: Message, from: &str, key: i32) -> Message {
    expression(list, from, |load| load.attribute(DREG, REGISTER).attribute(KEY, key.to_be_bytes()))
}

fn load_address(list: Message, end: End) -> Message {
    load_bytes(list, libc::NFT_PAYLOAD_NETWORK_HEADER, end as u32, 4)
}

fn load_bytes(list: Message, header: i32, offset: u32, length: u32) -> Message {
    expression(list, "payload", |payload| {
        payload
            .attribute(DREG, REGISTER)
            .attribute(NFTA_PAYLOAD_BASE, header.to_be_bytes())
            .attribute(NFTA_PAYLOAD_OFFSET, offset.to_be_bytes())
            .attribute(NFTA_PAYLOAD_LEN, length.to_be_bytes())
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
