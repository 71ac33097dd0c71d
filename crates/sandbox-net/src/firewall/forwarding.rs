//! The host's sysctls for IPv4 forwarding, called switches here.
//!
//! The main switch, `net.ipv4.ip_forward`, belongs to the operator and to programs such as Docker. While it
//! is on, the host is a router, and nothing here is needed. While it is off, each link's own switch is turned
//! on instead, and the table's guard chain drops all forwarded traffic except that of guests. So if Docker
//! starts later, it finds the main switch off as it expects and turns it on, after which the guard chain is
//! removed. The last instance to be removed turns the links' switches off again.

use std::{fs, io};

use crate::error::{Context, Error};
use crate::instance::PREFIX;
use crate::netns;

const MAIN_SWITCH: &str = "ipv4/ip_forward";

pub(super) fn host_is_router() -> Result<bool, Error> {
    netns::sysctl(MAIN_SWITCH).context("read net.ipv4.ip_forward")
}

pub(super) fn turn_off_main_switch() -> Result<(), Error> {
    netns::set_sysctl(MAIN_SWITCH, false).context("turn off net.ipv4.ip_forward")
}

/// Whether forwarding is on for every link on which replies to guests may arrive.
///
/// The guests' own links are not read, since there may be thousands. They inherit the default.
pub(super) fn is_on_for_uplinks() -> Result<bool, Error> {
    let mut uplinks = links()?.into_iter().filter(|link| !link.starts_with(PREFIX));
    // A link that cannot be read has just been deleted.
    Ok(uplinks.all(|link| netns::sysctl(&switch_of(&link)).unwrap_or(true)))
}

/// Sets the switch of each link, and the default for links that are created later.
pub(super) fn set_on_all_links(on: bool) -> Result<(), Error> {
    // The default goes first, so that a link which is added meanwhile is not missed.
    let set = |link: &str| match netns::set_sysctl(&switch_of(link), on) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.context("set the links' net.ipv4.conf.*.forwarding"),
    };
    set("default")?;
    links()?.iter().try_for_each(|link| set(link))
}

/// Lists the links that have a forwarding switch, and also `default`.
fn links() -> Result<Vec<String>, Error> {
    let entries = fs::read_dir("/proc/sys/net/ipv4/conf").context("list the links' settings")?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    Ok(names.filter(|name| name != "all").collect())
}

fn switch_of(link: &str) -> String {
    format!("ipv4/conf/{link}/forwarding")
}
