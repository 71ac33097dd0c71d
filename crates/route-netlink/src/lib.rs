//! Sets up links, addresses, neighbours and routes over netlink. It has what the host's sandbox network and the
//! guest's init process both need, for IPv4 only.
//!
//! The kernel handles a request before `send` returns. So every call blocks only briefly, and none has a timeout.

mod qdisc;
mod routing;
mod socket;

pub use routing::{HostRoute, Link, Mac, Routing};
pub use socket::{Socket, none_if};
