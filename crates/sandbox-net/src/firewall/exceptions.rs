//! Letting guests' traffic through the host's other nftables firewalls.
//!
//! A packet must pass every table, and Docker and ufw drop all forwarded traffic that they do not
//! know. So each forward chain that drops by default gets two rules, which accept what arrives or
//! leaves by the instance's links. They come last, in place of that default. Whatever the operator
//! drops by a rule of their own stays dropped, and the instance's table still judges the rest.
//!
//! The rules are of a kind that `iptables` can show, since it refuses a table that has any other.

use std::io;

use crate::error::{Context, Error};
use crate::instance::{Instance, PREFIX};
use crate::netlink::chains::{self, Filter, Rule};
use crate::netlink::rule::Side;

pub(super) const COMMENT: &str = "AgentENV sandboxes";

/// Adds the rules wherever they are missing. A chain that refuses them does not hold up the others.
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

/// The other firewalls' forward chains that are not empty, each as `nft list chain` names it.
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

/// Runs all of `outcomes`, and gives the first failure. A chain or a rule may go at any moment.
fn unless_gone(outcomes: impl Iterator<Item = io::Result<()>>) -> io::Result<()> {
    let errors = Vec::from_iter(outcomes.filter_map(Result::err));
    errors.into_iter().find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(()), Err)
}
