//! The instance's nftables table in the host's namespace, and the host's forwarding switch.
//!
//! Guests need `ip_forward`, which by itself would make the host route for anyone. So where it was
//! off, the table gets a guard chain that drops all forwarding but guests'. The guard is also the
//! record that the switch is ours: each instance that starts copies it, and the last one to be
//! removed turns the switch off again. Where the operator had it on, neither is touched.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use ipnet::Ipv4Net;

use crate::error::{Context, Error};
use crate::instance::{Instance, PREFIX};
use crate::netlink::netfilter;
use crate::netns;

const RULES: &str = include_str!("firewall.nft");
const GUARD: &str = "aenv_forwards_only_guests";
const FORWARDING: &str = "ipv4/ip_forward";
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Installs or replaces the table in one transaction. Connections under way are not disturbed.
pub(crate) fn install(instance: &Instance, pool: Ipv4Net, open: &[Ipv4Net]) -> Result<(), Error> {
    let _lock = lock().context("wait for another server to finish with the firewall")?;
    let forwarding = netns::sysctl(FORWARDING).context("read net.ipv4.ip_forward")?;
    let guard = if forwarding && guarded_tables()?.is_empty() {
        String::new()
    } else {
        format!(
            "chain {GUARD} {{
                type filter hook forward priority filter
                meta nfproto ipv4 iifname != $anyones oifname != $anyones drop
            }}"
        )
    };
    let name = instance.name();
    let openings: String = Ipv4Net::aggregate(&open.to_vec())
        .iter()
        .map(|range| format!("add element inet {name} opened {{ {range} }}\n"))
        .collect();
    nft(&format!(
        "define ours = \"{name}*\"
        define anyones = \"{PREFIX}*\"
        define pool = {pool}
        {}
        table inet {name} {{\n{RULES}\n{guard}\n}}\n{openings}",
        deletion(instance),
    ))?;
    if !forwarding {
        netns::set_sysctl(FORWARDING, true).context("turn on net.ipv4.ip_forward")?;
    }
    Ok(())
}

/// Deletes the table, if there is one.
pub(crate) fn remove(instance: &Instance) -> Result<(), Error> {
    let _lock = lock().context("wait for another server to finish with the firewall")?;
    if guarded_tables()? == [instance.name()] {
        netns::set_sysctl(FORWARDING, false).context("turn off net.ipv4.ip_forward")?;
    }
    if is_installed(instance)? { nft(&deletion(instance)) } else { Ok(()) }
}

pub(crate) fn is_installed(instance: &Instance) -> Result<bool, Error> {
    netfilter::has_table(instance.name()).context("look up the nftables table")
}

fn guarded_tables() -> Result<Vec<String>, Error> {
    netfilter::tables_with_chain(GUARD).context("list the nftables chains")
}

/// Commands that delete the table whether or not it exists.
fn deletion(instance: &Instance) -> String {
    format!("add table inet {0}\ndelete table inet {0}\n", instance.name())
}

/// Keeps other instances out, by locking the one file that they all share: the host's namespace.
fn lock() -> io::Result<File> {
    let namespace = netns::current()?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match namespace.try_lock() {
            Ok(()) => return Ok(namespace),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                return Err(io::ErrorKind::TimedOut.into());
            }
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn nft(script: &str) -> Result<(), Error> {
    let mut path =
        env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut child = Command::new("nft")
        .args(["-f", "-"])
        .env("PATH", path)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .context("run nft, from the nftables package")?;
    let sent = child.stdin.take().expect("stdin is piped").write_all(script.as_bytes());
    let output = child.wait_with_output().context("wait for nft")?;
    if !output.status.success() {
        return Err(Error::Rules(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }
    sent.context("send the rules to nft")
}
