//! Sets the guest's hostname, `/etc/hosts` and `/etc/resolv.conf`.

use envd_proto::net::GATEWAY_ADDRESS;

use super::etc::update;
use crate::error::{Context, StartError};

/// Every guest has the same hostname, so that it is still correct after a fork.
const HOSTNAME: &str = "sandbox";

pub(super) fn configure() -> Result<(), StartError> {
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the hostname")?;
    update("/etc/hosts", with_own_names).step("write /etc/hosts")?;
    update("/etc/resolv.conf", |_| format!("nameserver {GATEWAY_ADDRESS}\n"))
        .step("write /etc/resolv.conf")
}

/// Adds `localhost` and the hostname to the text of a hosts file if they are missing, and keeps all other
/// lines.
fn with_own_names(hosts: &str) -> String {
    let mut lines: Vec<_> = hosts.lines().map(str::to_owned).collect();
    for (address, name) in [("127.0.0.1", "localhost"), ("127.0.1.1", HOSTNAME)] {
        let mut entries = hosts.lines().filter_map(|line| line.split('#').next());
        if !entries.any(|entry| entry.split_whitespace().any(|word| word == name)) {
            lines.push(format!("{address}\t{name}"));
        }
    }
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_gains_only_the_names_it_lacks() {
        assert_eq!(with_own_names(""), "127.0.0.1\tlocalhost\n127.0.1.1\tsandbox\n");
        let hosts = with_own_names("127.0.0.1 localhost # sandbox");
        assert_eq!(hosts, "127.0.0.1 localhost # sandbox\n127.0.1.1\tsandbox\n");
        assert_eq!(with_own_names(&hosts), hosts);
    }
}
