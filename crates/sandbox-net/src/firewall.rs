//! All that an instance keeps in the host's firewall, and puts back when another program removes it.
//!
//! - Its own nftables [table] filters and translates its guests' traffic.
//! - The host's [forwarding] switches let that traffic be routed at all.
//! - The [exceptions] let it through other firewalls that drop forwarded traffic, such as Docker's.
//!
//! Isolation does not wait for a repair: each guest's namespace has a [backstop](crate::backstop).

mod exceptions;
mod forwarding;
mod legacy;
mod table;
mod watcher;

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use ipnet::Ipv4Net;

pub(crate) use self::exceptions::chains_that_may_drop;
pub(crate) use self::watcher::Watcher;
use crate::error::{Context, Error};
use crate::instance::Instance;
use crate::netlink::netfilter;
use crate::netns;

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// What one instance wants of the host's firewall. All of its methods block.
#[derive(Debug)]
pub(crate) struct Firewall {
    pub(crate) instance: Instance,
    /// The addresses that the instance's namespaces have on the host.
    pub(crate) pool: Ipv4Net,
    /// The denied ranges that the operator has opened.
    pub(crate) open: Vec<Ipv4Net>,
}

impl Firewall {
    /// Installs everything, and replaces the table of an earlier run without disturbing connections.
    pub(crate) fn install(&self) -> Result<(), Error> {
        let _lock = lock()?;
        if table::owns_main_switch(&self.instance)? {
            table::install(self, true)?;
            forwarding::turn_off_main_switch()?;
        }
        self.install_table()?;
        self.forward()
    }

    /// Puts back whatever is missing. While nothing is, this takes no lock and starts no `nft`.
    pub(crate) fn repair(&self) -> Result<(), Error> {
        self.repair_own()?;
        exceptions::add(&self.instance)
    }

    /// The same, but for the rules in other firewalls, which may refuse them for good.
    fn repair_own(&self) -> Result<(), Error> {
        if !self.is_intact()? {
            let _lock = lock()?;
            if !self.has_current_table()? {
                self.install_table()?;
            }
            self.forward()?;
        }
        Ok(())
    }

    /// Repairs the firewall if its table is gone. This is quick enough for each start of a guest.
    pub(crate) fn ensure_table(&self) -> Result<(), Error> {
        if table::has_rules(&self.instance)? { Ok(()) } else { self.repair_own() }
    }

    /// Removes all that `instance` has added to the host's firewall.
    pub(crate) fn remove(instance: &Instance) -> Result<(), Error> {
        let _lock = lock()?;
        exceptions::remove(instance)?;
        legacy::remove(instance)?;
        if table::guarded()? == [instance.name()] && !forwarding::host_is_router()? {
            forwarding::set_on_all_links(false)?;
        }
        table::delete(instance)
    }

    fn is_intact(&self) -> Result<bool, Error> {
        let forwards = forwarding::host_is_router()? || forwarding::is_on_for_uplinks()?;
        Ok(forwards && self.has_current_table()?)
    }

    fn has_current_table(&self) -> Result<bool, Error> {
        let needs_guard = !forwarding::host_is_router()?;
        Ok(table::has_rules(&self.instance)? && table::has_guard(&self.instance)? == needs_guard)
    }

    fn install_table(&self) -> Result<(), Error> {
        let was_missing = !table::has_rules(&self.instance)?;
        table::install(self, !forwarding::host_is_router()?)?;
        if was_missing {
            // The kernel decides on translation once for each connection, at its first packet.
            netfilter::forget_untranslated_connections(self.pool)
                .context("forget the connections that were opened without the firewall")?;
        }
        Ok(())
    }

    /// Must follow the table, whose guard keeps the host from routing for anybody else.
    fn forward(&self) -> Result<(), Error> {
        if forwarding::host_is_router()? { Ok(()) } else { forwarding::set_on_all_links(true) }
    }
}

/// Keeps other instances out, by locking the one file that they all share: the host's namespace.
fn lock() -> Result<File, Error> {
    let wait = || {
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
    };
    wait().context("wait for another server to finish with the firewall")
}

/// Runs a firewall's program on `input`, and gives its output, or its complaint if it failed.
fn run(program: &str, arguments: &[&str], input: &str) -> io::Result<Result<String, String>> {
    let mut path =
        env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let mut child = Command::new(program)
        .args(arguments)
        .env("PATH", path)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let sent = child.stdin.take().expect("stdin is piped").write_all(input.as_bytes());
    let output = child.wait_with_output()?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Ok(Err(match complaint.trim() {
            // An old nft crashes without a word on sets that a newer one has made.
            "" => format!("{program} failed ({}); try a newer version of it", output.status),
            complaint => complaint.to_owned(),
        }));
    }
    sent.map(|()| Ok(String::from_utf8_lossy(&output.stdout).into_owned()))
}
