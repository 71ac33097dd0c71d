//! A network namespace per sandbox, with outbound NAT, DNS and isolation.
//!
//! ```text
//!            the slot's namespace               the host's namespace
//! guest ─── tap0 ── masquerade ── uplink ═══ aenv<instance>… ── filter, masquerade ──► internet
//!            │ ▲
//!            │ └── Namespace::connect
//!            └───► DNS forwarder ───────────────────────────────► the host's resolvers
//! ```
//!
//! Every guest has the addresses in [`envd_proto::net`]. Its *slot*, which is its namespace with the links in
//! it, translates them to one address from a pool. The host's nftables table lets traffic from that address
//! reach only the public internet, unless the operator opens more ranges. A [`Policy`] narrows that for one
//! guest. The namespace blocks the same addresses as the host's table, so a guest stays isolated if that
//! table is deleted.
//!
//! All state lives in the kernel. A namespace has no name, and lasts for as long as a descriptor or a process
//! holds it. So a guest's traffic keeps flowing after the server that set it up has exited, and the next
//! server can [adopt](Network::adopt) the namespace.
//!
//! ```no_run
//! use std::os::fd::AsFd;
//! use sandbox_net::{Config, Network, TAP_NAME};
//!
//! # fn start_vmm(_: std::os::fd::BorrowedFd<'_>, _: &str) {}
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let network = Network::start(Config::new("5eed0001")).await?;
//! let namespace = network.create(0).await?;
//! start_vmm(namespace.as_fd(), TAP_NAME);
//!
//! let stream = namespace.connect(8080).await?;
//!
//! namespace.destroy().await?;
//! network.shut_down().await?;
//! # Ok(())
//! # }
//! ```

mod backstop;
mod dns;
mod egress;
mod error;
mod firewall;
mod instance;
mod namespace;
mod netlink;
mod netns;
mod network;
mod policy;
mod pool;
mod probe;
mod slot;
mod tap;

pub use error::Error;
pub use ipnet::Ipv4Net;
pub use namespace::Namespace;
pub use network::{Config, Network, check};
pub use policy::{Denial, Destination, ParseError, Policy, parse_name_server, parse_network};
pub use probe::Probe;
pub use tap::TAP_NAME;
