//! The crate's error type.

use std::io;

use ipnet::Ipv4Net;

/// Why a network could not be set up or taken down.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The instance id is malformed.
    #[error("the instance id {0:?} is not 8 lower-case hex digits")]
    InvalidInstance(String),
    /// The address pool overlaps addresses that have another use on this host.
    #[error("the address pool {pool} overlaps {taken}; choose another pool")]
    PoolOverlap {
        /// The configured pool.
        pool: Ipv4Net,
        /// A network of the host's, or a range that cannot be routed to a guest's namespace.
        taken: Ipv4Net,
    },
    /// There is no room for another namespace.
    #[error("every address in the pool {0} is in use")]
    PoolExhausted(Ipv4Net),
    /// `nft` or `iptables` ran and failed. Holds what it printed.
    #[error("the firewall refused a change: {0}")]
    Rules(String),
    /// The namespace to adopt is not one that this instance made, or has been destroyed.
    #[error("the namespace is not linked to this instance's network")]
    ForeignNamespace,
    /// The policy fails [`Policy::check`](crate::Policy::check).
    #[error(transparent)]
    InvalidPolicy(#[from] crate::ParseError),
    /// A system call failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done.
        action: &'static str,
        /// The operating system's error.
        source: io::Error,
    },
}

/// Names the action that an [`io::Error`] interrupted.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Io { action, source })
    }
}
