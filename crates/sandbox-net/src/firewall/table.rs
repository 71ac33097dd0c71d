//! The instance's own nftables table in the host's namespace. Its rules are in `table.nft`.

use ipnet::Ipv4Net;

use super::DENIED;
use super::{Firewall, run};
use crate::error::{Context, Error};
use crate::instance::{Instance, PREFIX};
use crate::netlink::chains::{self, Chain};

const RULES: &str = include_str!("table.nft");

/// The chain that drops all forwarded traffic except that of guests. It exists only on a host that is [not a
/// router](super::forwarding).
const GUARD: &str = "guard";
/// In a table that version 0.1.0 installed, this chain records that the instance itself turned on `ip_forward`.
const MAIN_SWITCH_RECORD: &str = "aenv_forwards_only_guests";

/// Installs or replaces the table in one transaction. Connections under way are not disturbed.
pub(super) fn install(firewall: &Firewall, with_guard: bool) -> Result<(), Error> {
    let name = firewall.instance.name();
    let mut script = format!(
        "define ours = \"{name}*\"
        define anyones = \"{PREFIX}*\"
        define pool = {}
        {}
        table inet {name} {{\n{RULES}\n}}\n",
        firewall.pool,
        deletion(&firewall.instance),
    );
    if with_guard {
        script += &format!(
            "table inet {name} {{
                chain {GUARD} {{
                    type filter hook forward priority filter
                    meta nfproto ipv4 iifname != $anyones oifname != $anyones drop
                }}
            }}\n"
        );
    }
    for (set, ranges) in [("denied", &DENIED[..]), ("opened", &firewall.open)] {
        for range in Ipv4Net::aggregate(&ranges.to_vec()) {
            script += &format!("add element inet {name} {set} {{ {range} }}\n");
        }
    }
    nft(&script)
}

pub(super) fn delete(instance: &Instance) -> Result<(), Error> {
    let exists = chains::has_table(instance.name()).context("look up the nftables table")?;
    if exists { nft(&deletion(instance)) } else { Ok(()) }
}

/// Whether the instance's table has its rules. It is false if somebody has deleted or flushed the table.
pub(super) fn has_rules(instance: &Instance) -> Result<bool, Error> {
    chain_has_rules(instance, "prerouting")
}

pub(super) fn has_guard(instance: &Instance) -> Result<bool, Error> {
    chain_has_rules(instance, GUARD)
}

pub(super) fn owns_main_switch(instance: &Instance) -> Result<bool, Error> {
    chain_has_rules(instance, MAIN_SWITCH_RECORD)
}

/// Returns the names of the tables, of any instance, that have a guard chain.
pub(super) fn guarded() -> Result<Vec<String>, Error> {
    let forward = chains::forward_filters().context("list the nftables chains")?;
    let guards = forward.into_iter().map(|filter| filter.chain).filter(|it| it.name == GUARD);
    Ok(guards.map(|guard| guard.table).filter(|table| table.starts_with(PREFIX)).collect())
}

fn chain_has_rules(instance: &Instance, name: &str) -> Result<bool, Error> {
    let rules = Chain::inet(instance.name(), name).rules().context("read the nftables table")?;
    Ok(!rules.is_empty())
}

/// Commands that delete the table whether or not it exists.
fn deletion(instance: &Instance) -> String {
    format!("add table inet {0}\ndelete table inet {0}\n", instance.name())
}

fn nft(script: &str) -> Result<(), Error> {
    let outcome = run("nft", &["-f", "-"], script).context("run nft, from the nftables package")?;
    outcome.map(drop).map_err(Error::Rules)
}
