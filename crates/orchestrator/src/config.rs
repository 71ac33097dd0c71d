//! A node's settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use guest_assets::Assets;
use sandbox_net::Ipv4Net;
use vmm::Machine;

use crate::limits;

/// A node's settings. Each has a working default.
#[derive(Debug)]
#[non_exhaustive]
pub struct Config {
    /// What the template `base` is built from. Without them, it is whatever the repository holds.
    pub assets: Option<Assets>,
    /// The size of `base`.
    pub base: Machine,
    /// The largest size that a sandbox may ask for. By default it is the host's.
    pub largest: Machine,
    /// The age at which a sandbox is deleted, running or paused. It is fixed for each at its creation.
    pub max_lifetime: Option<Duration>,
    /// How often each running guest is asked for its usage and its events. With `None`, it is asked
    /// only when somebody wants those.
    pub sample_interval: Option<Duration>,
    /// The repository's folder. By default it is inside the home.
    pub repository: Option<PathBuf>,
    /// The resolvers that answer guests. By default they are the host's.
    pub name_servers: Vec<SocketAddr>,
    /// The range from which each sandbox's link to the host takes an address.
    pub address_pool: Option<Ipv4Net>,
    /// Private ranges that guests may reach after all, such as a package mirror's.
    pub open_ranges: Vec<Ipv4Net>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            assets: None,
            base: Machine { cpus: 1, memory_mib: 512 },
            largest: limits::host_size(),
            max_lifetime: None,
            sample_interval: Some(Duration::from_secs(10)),
            repository: None,
            name_servers: Vec::new(),
            address_pool: None,
            open_ranges: Vec::new(),
        }
    }
}
