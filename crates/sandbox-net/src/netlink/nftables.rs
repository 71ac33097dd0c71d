//! Changing one nftables table of the `ip` family, in the calling thread's namespace.
//!
//! A [`Transaction`] takes effect whole or not at all. Adding a table, a chain, a set or an element
//! that exists already is not an error.

use std::io;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use rustix::io::Errno;
use rustix::net::sockopt;

use super::netfilter::{NFNL_SUBSYS_NFTABLES, nftables, open};
use super::rule::{NFTA_DATA_VALUE, NFTA_LIST_ELEM, Step};
use super::{AF_INET, Message, NLM_F_CREATE, NLM_F_DUMP, attribute, attributes, fixed, none_if};

const NFNL_MSG_BATCH_BEGIN: u16 = 16;
const NFNL_MSG_BATCH_END: u16 = 17;
pub(super) const NLM_F_APPEND: u16 = 0x800;

const NFT_MSG_NEWTABLE: u8 = 0;
const NFT_MSG_DELTABLE: u8 = 2;
const NFT_MSG_NEWCHAIN: u8 = 3;
pub(super) const NFT_MSG_NEWRULE: u8 = 6;
pub(super) const NFT_MSG_DELRULE: u8 = 8;
const NFT_MSG_NEWSET: u8 = 9;
const NFT_MSG_NEWSETELEM: u8 = 12;
const NFT_MSG_GETSETELEM: u8 = 13;
const NFT_MSG_DELSETELEM: u8 = 14;
/// Every kind of request names its table in this attribute.
pub(super) const TABLE: u16 = 1;
pub(super) const NFTA_CHAIN_NAME: u16 = 3;
pub(super) const NFTA_CHAIN_HOOK: u16 = 4;
pub(super) const NFTA_CHAIN_TYPE: u16 = 7;
pub(super) const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
pub(super) const NFTA_RULE_CHAIN: u16 = 2;
pub(super) const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_USERDATA: u16 = 6;
// These two values are conventions of the `nft` program. Following them lets it list what is created here.
const TYPE_IPADDR: u32 = 7;
const UDATA_COMMENT: u8 = 0;

/// The maximum length of a comment. The kernel allows 255 bytes for a whole set element, and `nft` expects no
/// longer comment than this.
const MAX_COMMENT_LEN: usize = 127;
/// The maximum number of set elements in one request. An error reply quotes its request, and must still fit
/// in the receive buffer.
const ELEMENTS_PER_REQUEST: usize = 64;

/// The chain that logs a packet, and tells its sender that it is refused.
pub(crate) const REFUSE: &str = "refuse";

/// An atomic batch of changes to one table. It creates the table if that does not exist.
pub(crate) struct Transaction {
    table: &'static str,
    requests: Vec<Message>,
}

impl Transaction {
    pub(crate) fn new(table: &'static str) -> Self {
        let mut transaction = Self { table, requests: Vec::new() };
        transaction.push(NFT_MSG_NEWTABLE, NLM_F_CREATE, |table| table);
        transaction
    }

    pub(crate) fn delete_table(&mut self) {
        self.push(NFT_MSG_DELTABLE, 0, |table| table);
    }

    /// Adds a chain of type `kind` that the kernel runs at `hook`.
    pub(crate) fn base_chain(&mut self, name: &str, kind: &str, hook: i32, priority: i32) {
        self.push(NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| {
            chain.text(NFTA_CHAIN_NAME, name).text(NFTA_CHAIN_TYPE, kind).nested(
                NFTA_CHAIN_HOOK,
                |at| {
                    at.attribute(NFTA_HOOK_HOOKNUM, hook.to_be_bytes())
                        .attribute(NFTA_HOOK_PRIORITY, priority.to_be_bytes())
                },
            )
        });
    }

    pub(crate) fn chain(&mut self, name: &str) {
        self.push(NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| chain.text(NFTA_CHAIN_NAME, name));
    }

    /// Adds the chain [`REFUSE`].
    pub(crate) fn refusing_chain(&mut self) {
        self.chain(REFUSE);
        self.rules(REFUSE, &[&[Step::Log], &[Step::IsTcp, Step::Reset], &[Step::Prohibit]]);
    }

    /// Replaces the rules of `chain`.
    pub(crate) fn rules(&mut self, chain: &str, rules: &[&[Step]]) {
        self.push(NFT_MSG_DELRULE, 0, |all| all.text(NFTA_RULE_CHAIN, chain));
        for steps in rules {
            self.push(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, |rule| {
                rule.text(NFTA_RULE_CHAIN, chain).nested(NFTA_RULE_EXPRESSIONS, |list| {
                    steps.iter().fold(list, |list, step| step.encode(list))
                })
            });
        }
    }

    /// Makes `set` hold exactly `ranges`, which must not overlap.
    pub(crate) fn range_set(&mut self, set: &str, ranges: &[RangeInclusive<u32>]) {
        self.empty_set(set, libc::NFT_SET_INTERVAL);
        // A range is stored as two elements: its first address, and an end marker on the address after its
        // last. A range that ends at the highest address has no end marker.
        let bounds = ranges.iter().flat_map(|range| {
            let end = range.end().checked_add(1).map(|end| (end, libc::NFT_SET_ELEM_INTERVAL_END));
            [(*range.start(), 0)].into_iter().chain(end)
        });
        self.elements(NFT_MSG_NEWSETELEM, set, bounds, |element, &(bound, flags)| {
            key(element, bound.into()).attribute(NFTA_SET_ELEM_FLAGS, flags.to_be_bytes())
        });
    }

    /// Makes `set` an empty set of single addresses.
    pub(crate) fn address_set(&mut self, set: &str) {
        self.empty_set(set, 0);
    }

    /// Adds addresses to the set named `set`, each with its text as a [`comment`].
    pub(crate) fn add<'a>(&mut self, set: &str, new: impl Iterator<Item = (Ipv4Addr, &'a str)>) {
        self.elements(NFT_MSG_NEWSETELEM, set, new, |element, &(address, text)| {
            key(element, address).attribute(NFTA_SET_ELEM_USERDATA, comment(text))
        });
    }

    pub(crate) fn remove(&mut self, set: &str, old: impl Iterator<Item = Ipv4Addr>) {
        self.elements(NFT_MSG_DELSETELEM, set, old, |element, &address| key(element, address));
    }

    pub(crate) fn commit(self) -> io::Result<()> {
        commit(self.requests)
    }

    fn empty_set(&mut self, name: &str, flags: i32) {
        self.push(NFT_MSG_NEWSET, NLM_F_CREATE, |set| {
            set.text(NFTA_SET_NAME, name)
                .attribute(NFTA_SET_FLAGS, flags.to_be_bytes())
                .attribute(NFTA_SET_KEY_TYPE, TYPE_IPADDR.to_be_bytes())
                .attribute(NFTA_SET_KEY_LEN, 4_u32.to_be_bytes())
                // The kernel requires an id, although rules refer to the set by its name.
                .attribute(NFTA_SET_ID, [0; 4])
        });
        self.push(NFT_MSG_DELSETELEM, 0, |all| all.text(NFTA_SET_ELEM_LIST_SET, name));
    }

    fn elements<T>(
        &mut self,
        kind: u8,
        set: &str,
        items: impl Iterator<Item = T>,
        fill: impl Fn(Message, &T) -> Message,
    ) {
        for items in items.collect::<Vec<_>>().chunks(ELEMENTS_PER_REQUEST) {
            let append = |list: Message, item| list.nested(NFTA_LIST_ELEM, |it| fill(it, item));
            self.push(kind, 0, |request| {
                request
                    .text(NFTA_SET_ELEM_LIST_SET, set)
                    .nested(NFTA_SET_ELEM_LIST_ELEMENTS, |list| items.iter().fold(list, append))
            });
        }
    }

    fn push(&mut self, kind: u8, flags: u16, fill: impl FnOnce(Message) -> Message) {
        self.requests.push(fill(nftables(kind, flags, AF_INET).text(TABLE, self.table)));
    }
}

/// Sends `requests` as one batch, which takes effect whole or not at all.
pub(super) fn commit(mut requests: Vec<Message>) -> io::Result<()> {
    // Only the last request asks for an acknowledgement, so any error arrives before it.
    let last = requests.pop().map(Message::acknowledged);
    let bracket = |kind| Message::new(kind, 0, &[0, 0, 0, NFNL_SUBSYS_NFTABLES]);
    let batch = [bracket(NFNL_MSG_BATCH_BEGIN)].into_iter().chain(requests).chain(last);
    let batch: Vec<_> =
        batch.chain([bracket(NFNL_MSG_BATCH_END)]).flat_map(Message::finish).collect();
    let socket = open()?;
    // A batch has to be sent as one datagram, so enlarge the send buffer if necessary.
    if batch.len() > sockopt::socket_send_buffer_size(&socket)? / 2 {
        sockopt::set_socket_send_buffer_size_force(&socket, batch.len())?;
    }
    socket.exchange(&batch).map(drop)
}

/// Encodes `text` as the user data that `nft` shows as a comment. If the text is too long, its start is
/// replaced by a `*`.
pub(super) fn comment(text: &str) -> Vec<u8> {
    let text = match text.as_bytes() {
        long if long.len() > MAX_COMMENT_LEN => {
            [b"*", &long[long.len() + 1 - MAX_COMMENT_LEN..]].concat()
        }
        short => short.to_vec(),
    };
    let len = u8::try_from(text.len() + 1).expect("comments are short");
    [&[UDATA_COMMENT, len], &text[..], &[0]].concat()
}

fn key(element: Message, address: Ipv4Addr) -> Message {
    element.nested(NFTA_SET_ELEM_KEY, |key| key.attribute(NFTA_DATA_VALUE, address.octets()))
}

/// Reads the addresses and comments that [`Transaction::add`] has put in a set. Returns `None` if there is no
/// such set.
pub(crate) fn addresses(table: &str, set: &str) -> io::Result<Option<Vec<(Ipv4Addr, String)>>> {
    let dump = nftables(NFT_MSG_GETSETELEM, NLM_F_DUMP, AF_INET)
        .text(TABLE, table)
        .text(NFTA_SET_ELEM_LIST_SET, set);
    let Some(bodies) = none_if(Errno::NOENT, open()?.exchange(&dump.finish()))? else {
        return Ok(None);
    };
    let elements = bodies
        .iter()
        .filter_map(|body| attribute(body.get(4..)?, NFTA_SET_ELEM_LIST_ELEMENTS))
        .flat_map(attributes)
        .filter_map(|(_, element)| {
            let address = fixed::<4>(attribute(element, NFTA_SET_ELEM_KEY)?, NFTA_DATA_VALUE)?;
            let comment =
                attribute(element, NFTA_SET_ELEM_USERDATA)?.get(2..)?.strip_suffix(&[0])?;
            Some((address.into(), String::from_utf8_lossy(comment).into_owned()))
        });
    Ok(Some(elements.collect()))
}
