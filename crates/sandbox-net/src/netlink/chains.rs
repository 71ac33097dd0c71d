//! Reading any program's nftables chains in the calling thread's namespace, and adding a rule to one.

use std::{fmt, io};

use rustix::io::Errno;

use super::netfilter::{nftables, open};
use super::nftables::{
    NFT_MSG_DELRULE, NFT_MSG_NEWRULE, NFTA_CHAIN_HOOK, NFTA_CHAIN_NAME, NFTA_CHAIN_TYPE,
    NFTA_HOOK_HOOKNUM, NFTA_RULE_CHAIN, NFTA_RULE_EXPRESSIONS, NLM_F_APPEND, TABLE, comment,
    commit,
};
use super::rule::{Expression, Side, accept_by_link_name};
use super::{
    AF_INET, Message, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, attribute, attributes, fixed, none_if,
    text,
};

const NFPROTO_UNSPEC: u8 = 0;
const NFPROTO_INET: u8 = 1;
const NFT_MSG_GETTABLE: u8 = 1;
const NFT_MSG_GETCHAIN: u8 = 4;
const NFT_MSG_GETRULE: u8 = 7;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_POSITION: u16 = 6;
const NFTA_RULE_USERDATA: u16 = 7;

/// Names a chain, which need not exist.
pub(crate) struct Chain {
    family: u8,
    pub(crate) table: String,
    pub(crate) name: String,
}

/// A chain that filters the IPv4 packets which the host forwards.
pub(crate) struct Filter {
    pub(crate) chain: Chain,
    pub(crate) drops_by_default: bool,
}

/// A rule, without its counters and logging.
pub(crate) struct Rule {
    handle: [u8; 8],
    expressions: Vec<Expression>,
}

/// Whether the `inet` family has a table of this name.
pub(crate) fn has_table(name: &str) -> io::Result<bool> {
    let message = nftables(NFT_MSG_GETTABLE, NLM_F_ACK, NFPROTO_INET).text(TABLE, name);
    Ok(none_if(Errno::NOENT, open()?.exchange(&message.finish()))?.is_some())
}

pub(crate) fn forward_filters() -> io::Result<Vec<Filter>> {
    let parse = |body: &Vec<u8>| {
        let family = *body.first().filter(|family| [AF_INET, NFPROTO_INET].contains(family))?;
        let list = body.get(4..)?;
        let hook = fixed(attribute(list, NFTA_CHAIN_HOOK)?, NFTA_HOOK_HOOKNUM)?;
        if hook != libc::NF_INET_FORWARD.to_be_bytes() || text(list, NFTA_CHAIN_TYPE)? != "filter" {
            return None;
        }
        Some(Filter {
            chain: Chain { family, table: text(list, TABLE)?, name: text(list, NFTA_CHAIN_NAME)? },
            drops_by_default: fixed(list, NFTA_CHAIN_POLICY)? == libc::NF_DROP.to_be_bytes(),
        })
    };
    let chains =
        open()?.exchange(&nftables(NFT_MSG_GETCHAIN, NLM_F_DUMP, NFPROTO_UNSPEC).finish())?;
    Ok(chains.iter().filter_map(parse).collect())
}

impl Chain {
    pub(crate) fn inet(table: &str, name: &str) -> Self {
        Self { family: NFPROTO_INET, table: table.to_owned(), name: name.to_owned() }
    }

    /// Returns the chain's rules in order. The list is empty if the chain does not exist.
    pub(crate) fn rules(&self) -> io::Result<Vec<Rule>> {
        let parse = |body: &Vec<u8>| {
            let list = body.get(4..)?;
            let expressions = attributes(attribute(list, NFTA_RULE_EXPRESSIONS)?);
            Some(Rule {
                handle: fixed(list, NFTA_RULE_HANDLE)?,
                expressions: expressions.filter_map(|(_, it)| Expression::decode(it)).collect(),
            })
        };
        let rules = open()?.exchange(&self.request(NFT_MSG_GETRULE, NLM_F_DUMP).finish())?;
        Ok(rules.iter().filter_map(parse).collect())
    }

    /// Adds a rule that accepts the packets whose link on this `side` has a name that starts with `prefix`. The
    /// rule goes ahead of `before`, or at the end if that is `None`. `note` becomes its comment.
    pub(crate) fn accept(
        &self,
        side: Side,
        prefix: &str,
        note: &str,
        before: Option<&Rule>,
    ) -> io::Result<()> {
        let request = match before {
            Some(rule) => self
                .request(NFT_MSG_NEWRULE, NLM_F_CREATE)
                .attribute(NFTA_RULE_POSITION, rule.handle),
            None => self.request(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND),
        };
        let request = request
            .nested(NFTA_RULE_EXPRESSIONS, |list| accept_by_link_name(list, side, prefix))
            .attribute(NFTA_RULE_USERDATA, comment(note));
        commit(vec![request])
    }

    pub(crate) fn delete(&self, rule: &Rule) -> io::Result<()> {
        commit(vec![self.request(NFT_MSG_DELRULE, 0).attribute(NFTA_RULE_HANDLE, rule.handle)])
    }

    fn request(&self, kind: u8, flags: u16) -> Message {
        nftables(kind, flags, self.family)
            .text(TABLE, &self.table)
            .text(NFTA_RULE_CHAIN, &self.name)
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.family == NFPROTO_INET { "inet" } else { "ip" };
        write!(f, "{family} {} {}", self.table, self.name)
    }
}

impl Rule {
    /// Whether it drops or rejects without any condition.
    pub(crate) fn drops_everything(&self) -> bool {
        self.expressions == [Expression::Drop]
    }

    /// If this is a rule that [`Chain::accept`] makes for `prefix`, returns the side that it matches.
    pub(crate) fn accepts(&self, prefix: &str) -> Option<Side> {
        use Expression::{Accept, Equals, LinkName};
        match &self.expressions[..] {
            [LinkName(side), Equals(name), Accept] if name == prefix.as_bytes() => Some(*side),
            _ => None,
        }
    }
}
