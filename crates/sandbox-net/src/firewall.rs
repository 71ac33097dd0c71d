//! Everything that an instance keeps in the host's firewall, and restores when another program removes it.
//!
//! - Its own nftables [table] filters and translates its guests' traffic.
//! - The host's [forwarding] switches let that traffic be routed at all.
//! - The [exceptions] let it through other firewalls that drop forwarded traffic, such as Docker's.
//!
//! Isolation does not wait for a repair: each guest's namespace has a [backstop](crate::backstop).

mod blocked;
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

pub(crate) use self::blocked::{BLOCKED, BlockedAddresses, DENIED};
pub(crate) use self::exceptions::chains_that_may_drop;
pub(crate) use self::watcher::Watcher;
use crate::error::{Context, Error};
use crate::instance::Instance;
use crate::netlink::netfilter;
use crate::netns;

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The state that one instance needs in the host's firewall. All methods block.
#[derive(Debug)]
pub(crate) struct Firewall {
    pub(crate) instance: Instance,
    /// The addresses that the instance's namespaces have on the host.
    pub(crate) pool: Ipv4Net,
    /// The denied ranges that the operator has opened.
    pub(crate) open: Vec<Ipv4Net>,
}

impl Firewall {
    /// Installs the table and turns on forwarding. The table of an earlier run is replaced without disturbing
    /// connections. The exceptions in other firewalls are left to the `Watcher`.
    pub(crate) fn install(&self) -> Result<(), Error> {
        let _lock = lock()?;
        if table::owns_main_switch(&self.instance)? {
            table::install(self, true)?;
            forwarding::turn_off_main_switch()?;
        }
        self.install_table()?;
        self.forward()
    }

    /// Restores whatever is missing of the table, the forwarding switches and the exceptions in other nftables
    /// firewalls. If nothing is missing, this takes no lock and does not run `nft`.
    pub(crate) fn repair(&self) -> Result<(), Error> {
        self.repair_own()?;
        exceptions::add(&self.instance)
    }

    /// Like [`repair`](Self::repair), but leaves out the exceptions in other firewalls, because those
    /// firewalls may refuse them permanently.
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
            // Delete the conntrack entries of connections that were opened while the table was missing. The
            // kernel decides on NAT only at a connection's first packet, so they would never be translated.
            netfilter::forget_untranslated_connections(self.pool)
                .context("forget the connections that were opened without the firewall")?;
        }
        Ok(())
    }

    /// Turns on forwarding for each link, unless the host is a router. Call it only after installing the
    /// table, whose guard chain keeps the host from forwarding anything but guests' traffic.
    fn forward(&self) -> Result<(), Error> {
        if forwarding::host_is_router()? { Ok(()) } else { forwarding::set_on_all_links(true) }
    }
}

/// Takes the lock that serialises firewall changes among instances. The lock is on the file of the host's
/// network namespace, which is the one file that all instances share.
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

/// Runs a firewall program with `input` on its standard input. The inner result is its standard output, or
/// its error message if it failed.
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
            // An old nft crashes without any message when it meets sets that a newer one has made.
            "" => format!("{program} failed ({}); try a newer version of it", output.status),
            complaint => complaint.to_owned(),
        }));
    }
    sent.map(|()| Ok(String::from_utf8_lossy(&output.stdout).into_owned()))
}
