//! What all the namespaces of one [`Network`](crate::Network) share.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::sync::watch;

use crate::firewall::BlockedAddresses;
use crate::{Credentials, Services};

/// The fields other than `blocked` are the [`Config`](crate::Config)'s of the same names.
#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) name_servers: Vec<SocketAddr>,
    pub(crate) services: Services,
    pub(crate) credentials: Option<Arc<dyn Credentials>>,
    pub(crate) relay_command: Vec<OsString>,
    pub(crate) blocked: watch::Receiver<BlockedAddresses>,
}

impl Host {
    /// Whether no guest may reach `address`, whatever its policy says.
    pub(crate) fn blocks(&self, address: Ipv4Addr) -> bool {
        self.blocked.borrow().contains(address)
    }
}
