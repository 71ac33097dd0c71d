//! The same [exceptions](super::exceptions) for a firewall that is made with `iptables-legacy`,
//! whose tables nftables cannot see.

use std::fs;
use std::io::ErrorKind;

use super::exceptions::COMMENT;
use super::run;
use crate::error::{Context, Error};
use crate::instance::Instance;

pub(super) fn add(instance: &Instance) -> Result<(), Error> {
    let Some(listing) = forward_chain()? else { return Ok(()) };
    let rules = Vec::from_iter(listing.lines().filter_map(|it| it.strip_prefix("-A FORWARD ")));
    let catch_all = rules.iter().position(|it| *it == "-j DROP" || it.starts_with("-j REJECT"));
    if catch_all.is_none() && !listing.starts_with("-P FORWARD DROP") {
        return Ok(());
    }
    let reached = &rules[..catch_all.unwrap_or(rules.len())];
    let missing = rules_of(instance).into_iter().filter(|rule| !reached.contains(&rule.as_str()));
    change(missing.map(|rule| format!("-I FORWARD {} {rule}", reached.len() + 1)))
}

pub(super) fn remove(instance: &Instance) -> Result<(), Error> {
    let Some(listing) = forward_chain()? else { return Ok(()) };
    let own = rules_of(instance);
    let rules = listing.lines().filter_map(|line| line.strip_prefix("-A FORWARD "));
    let present = rules.filter(|rule| own.iter().any(|it| it == rule));
    change(present.map(|rule| format!("-D FORWARD {rule}")))
}

/// The instance's rules, exactly as `iptables` lists them.
fn rules_of(instance: &Instance) -> [String; 2] {
    let name = instance.name();
    ["-i", "-o"].map(|side| format!("{side} {name}+ -m comment --comment \"{COMMENT}\" -j ACCEPT"))
}

/// Lists the policy and rules of the `FORWARD` chain. Returns `None` if the host has no legacy filter table,
/// or no `iptables-legacy` program.
fn forward_chain() -> Result<Option<String>, Error> {
    // Listing a table that does not exist would create it.
    let tables = fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    if !tables.lines().any(|table| table == "filter") {
        return Ok(None);
    }
    match run("iptables-legacy", &["--wait=5", "--list-rules", "FORWARD"], "") {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.context("run iptables-legacy")?.map(Some).map_err(Error::Rules),
    }
}

fn change(commands: impl Iterator<Item = String>) -> Result<(), Error> {
    let commands = String::from_iter(commands.map(|command| command + "\n"));
    if commands.is_empty() {
        return Ok(());
    }
    let script = format!("*filter\n{commands}COMMIT\n");
    let outcome = run("iptables-legacy-restore", &["--wait=5", "--noflush"], &script);
    outcome.context("run iptables-legacy-restore")?.map(drop).map_err(Error::Rules)
}
