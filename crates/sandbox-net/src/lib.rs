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
//! Traffic stays in the kernel, unless a policy allows a hostname or a [service](Services), or has [`Rules`]. Those
//! connections pass through the guest's [relay](egress_relay).
//!
//! All state lives in the kernel and in those relays. A namespace has no name, and lasts for as long as a descriptor or a process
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
mod credentials;
mod dns;
mod egress;
mod error;
mod firewall;
mod host;
mod hostname;
mod inspection;
mod instance;
mod namespace;
mod netlink;
mod netns;
mod network;
mod notices;
mod policy;
mod pool;
mod probe;
mod refused_packets;
mod services;
mod slot;
mod tap;
mod task;

pub use credentials::Credentials;
pub use egress_relay::serve_as_process as serve_relay;
pub use error::Error;
pub use ipnet::Ipv4Net;
pub use namespace::Namespace;
pub use network::{Config, Network, check};
pub use notices::Notice;
pub use policy::{
    Denial, Destination, ParseError, Placeholder, Policy, Rules, parse_name_server, parse_network,
};
pub use probe::Probe;
pub use services::{Service, Services};
pub use tap::TAP_NAME;
