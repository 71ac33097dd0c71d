//! Letting guests' traffic through the host's other nftables firewalls.
//!
//! A packet must pass every table, and Docker and ufw drop all forwarded traffic that they do not know. So each
//! forward chain that drops by default, through its policy or a catch-all rule, gets two rules, which accept
//! packets that arrive or leave by the instance's links. The rules come last, or just before the catch-all rule,
//! so they override only that default. Packets that an operator's own rule drops are still dropped, and the
//! instance's table still filters the rest.
//!
//! The rules use only expressions that `iptables` can display, because `iptables` refuses to work with a
//! table that has any others.

use std::io;

use crate::error::{Context, Error};
use crate::instance::{Instance, PREFIX};
use crate::netlink::chains::{self, Filter, Rule};
use crate::netlink::rule::Side;

pub(super) const COMMENT: &str = "AgentENV sandboxes";

/// Adds the two accepting rules to each chain that needs them. If one chain refuses them, the other chains are
/// still tried, and the first error is returned.
pub(super) fn add(instance: &Instance) -> Result<(), Error> {
    let outcomes = foreign_filters()?.into_iter().map(|filter| add_to(&filter, instance));
    unless_gone(outcomes).context("let guests through the host's other firewalls")
}

pub(super) fn remove(instance: &Instance) -> Result<(), Error> {
    let outcomes = foreign_filters()?.into_iter().map(|Filter { chain, .. }| {
        let rules = chain.rules()?;
        let mut own = rules.iter().filter(|rule| rule.accepts(instance.name()).is_some());
        own.try_for_each(|rule| chain.delete(rule))
    });
    unless_gone(outcomes).context("remove the guests' rules from the host's other firewalls")
}

/// Returns the other firewalls' forward chains that drop by default or have any rule. Each is named in the
/// form that `nft list chain` takes.
pub(crate) fn chains_that_may_drop() -> Result<Vec<String>, Error> {
    let may_drop = |filter: &Filter| {
        filter.drops_by_default || filter.chain.rules().is_ok_and(|rules| !rules.is_empty())
    };
    Ok(foreign_filters()?.into_iter().filter(may_drop).map(|it| it.chain.to_string()).collect())
}

fn add_to(filter: &Filter, instance: &Instance) -> io::Result<()> {
    let rules = filter.chain.rules()?;
    let catch_all = rules.iter().position(Rule::drops_everything);
    if catch_all.is_none() && !filter.drops_by_default {
        return Ok(());
    }
    let (reached, unreached) = rules.split_at(catch_all.unwrap_or(rules.len()));
    for side in [Side::Incoming, Side::Outgoing] {
        if !reached.iter().any(|rule| rule.accepts(instance.name()) == Some(side)) {
            filter.chain.accept(side, instance.name(), COMMENT, unreached.first())?;
        }
    }
    Ok(())
}

fn foreign_filters() -> Result<Vec<Filter>, Error> {
    let mut filters = chains::forward_filters().context("list the nftables chains")?;
    filters.retain(|filter| !filter.chain.table.starts_with(PREFIX));
    Ok(filters)
}

/// Consumes all of `outcomes` and returns the first error. "Not found" errors are ignored, because another
/// program may delete a chain or a rule at any moment.
fn unless_gone(outcomes: impl Iterator<Item = io::Result<()>>) -> io::Result<()> {
    let errors = Vec::from_iter(outcomes.filter_map(Result::err));
    errors.into_iter().find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(()), Err)
}
