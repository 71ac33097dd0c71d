//! A node's settings.

use std::ffi::OsString;
use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use guest_assets::Assets;
use sandbox_net::{Ipv4Net, Services};
use secret_store::Keys;
use snapshot_repo::Location;
use storaged::PeerSettings;
use template_builder::BuildConfig;
use vm_runtime::{PoolConfig, host_cpus, host_size};
use vmm::{DiskRate, Engine, Machine};

use crate::cluster::Cluster;

/// A node's settings. Each one has a working default.
#[derive(Debug)]
#[non_exhaustive]
pub struct Config {
    /// What the template `base` is built from. With `None`, the node has no `base`.
    pub assets: Option<Assets>,
    /// Other versions of the node's engine. Each restores the snapshots that only it can read.
    pub other_engines: Vec<Arc<dyn Engine>>,
    /// The size of `base`.
    pub base: Machine,
    /// The largest size that a sandbox may ask for. By default it is the host's.
    pub largest: Machine,
    /// The age at which a sandbox is deleted, running or paused. It is fixed for each sandbox at its creation.
    pub max_lifetime: Option<Duration>,
    /// How much may run at once.
    pub capacity: Capacity,
    /// How many VMs are restored ahead of time.
    pub pool: PoolConfig,
    /// How long a guest whose memory has grown may be idle before it drops its caches. With `None`, it never does.
    pub reclaim_after: Option<Duration>,
    /// How long the host may keep a sandbox with an open request waiting, before that is an incident.
    pub longest_stall: Duration,
    /// The cgroup under which each VM gets its own. With `None` the node picks one, or on a host
    /// that has none to give, does without.
    pub cgroup: Option<PathBuf>,
    /// How fast each guest may use its disk.
    pub disk_rate: DiskRate,
    /// The most bytes that each guest may send in a second, and the most that it may receive.
    pub network_rate: Option<NonZeroU32>,
    /// How long a sandbox that has ended is remembered.
    pub history: Duration,
    /// How long an ended sandbox's last disk is kept. With `None`, it is not kept.
    pub keep_final_disk: Option<Duration>,
    /// Called with the step's name after each step of an operation, which lets a test crash there.
    #[doc(hidden)]
    pub after_step: Option<fn(&str)>,
    /// How often each running guest is asked for its usage and its events. With `None`, it is asked
    /// only when somebody wants those.
    pub metrics_interval: Option<Duration>,
    /// Where snapshots are committed. By default that is a folder in the home.
    pub repository: Option<Location>,
    /// How long a guest's read or a commit waits for a bucket that fails or does not answer.
    pub patience: Duration,
    /// How long a sandbox is paused before it is committed to the repository. A sandbox that resumes
    /// sooner costs no upload.
    pub commit_delay: Duration,
    /// The least time between two collections of the repository's garbage. Deletions on this node set them off. With
    /// `None`, garbage is collected only on request.
    pub gc_interval: Option<Duration>,
    /// The folder that caches what was read from the repository. By default it is in the home.
    pub cache: Option<PathBuf>,
    /// The most bytes that the cache holds.
    pub cache_limit: u64,
    /// A program that calls [`serve_diff`](crate::serve_diff), and its arguments. Without one, the node
    /// compares no filesystems.
    pub diff_command: Vec<OsString>,
    /// The resolvers that answer guests. By default they are the host's.
    pub name_servers: Vec<SocketAddr>,
    /// The range from which each sandbox's link to the host takes an address. By default it is 198.19.0.0/17.
    pub address_pool: Option<Ipv4Net>,
    /// Private ranges that guests may reach, such as a package mirror's.
    pub open_ranges: Vec<Ipv4Net>,
    /// The services that a sandbox may ask for by name.
    pub services: Services,
    /// A program that calls [`serve_relay`](crate::serve_relay), and its arguments. Without one, the guests' connections
    /// that need a relay end with this process.
    pub relay_command: Vec<OsString>,
    /// The keys with which secrets are encrypted. Without them, the node has neither secrets nor network rules.
    pub secret_keys: Option<Keys>,
    /// How images are pulled and templates built.
    pub builds: BuildConfig,
    /// The cluster that the node is in, if any.
    pub cluster: Option<Arc<dyn Cluster>>,
    /// How the node shares its cache with the cluster's other nodes, if it does.
    pub peers: Option<PeerSettings>,
}

/// How much a node runs at once. Sizes are in bytes. Paused sandboxes do not count, except those that the node
/// paused for being idle.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Capacity {
    /// The most running sandboxes.
    pub max_sandboxes: Option<u32>,
    /// The most that the memory sizes of all running sandboxes may add up to, however little they use.
    pub max_total_memory: Option<u64>,
    /// With less free memory on the host, no sandbox starts. With less than half of this, some are paused.
    pub min_free_memory: u64,
    /// With less free space in the home, no sandbox starts.
    pub min_free_disk: u64,
    /// The most VMs that start at a time.
    pub max_concurrent_starts: usize,
    /// How long a start may wait in the queue behind other starts.
    pub max_queue_time: Duration,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            max_sandboxes: None,
            max_total_memory: None,
            min_free_memory: (host_size().memory_bytes() / 10).clamp(256 << 20, 16 << 30),
            min_free_disk: 1 << 30,
            max_concurrent_starts: 4 * host_cpus(),
            // SDKs give a whole request a minute.
            max_queue_time: Duration::from_secs(45),
        }
    }
}

/// One of the limits in a node's [`Capacity`]. It displays as the name of its setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// [`Capacity::max_sandboxes`].
    Sandboxes,
    /// [`Capacity::max_total_memory`].
    TotalMemory,
    /// [`Capacity::min_free_memory`].
    FreeMemory,
    /// [`Capacity::min_free_disk`].
    FreeDisk,
    /// [`Capacity::max_concurrent_starts`].
    Starts,
}

impl Limit {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sandboxes => "max_sandboxes",
            Self::TotalMemory => "max_total_memory_mib",
            Self::FreeMemory => "min_free_memory_mib",
            Self::FreeDisk => "min_free_disk_mib",
            Self::Starts => "max_concurrent_starts",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            assets: None,
            other_engines: Vec::new(),
            base: Machine::new(1, 512),
            largest: host_size(),
            max_lifetime: None,
            capacity: Capacity::default(),
            pool: PoolConfig::default(),
            reclaim_after: Some(Duration::from_secs(60)),
            longest_stall: Duration::from_secs(10),
            cgroup: None,
            disk_rate: DiskRate::default(),
            network_rate: None,
            history: Duration::from_secs(24 * 3600),
            keep_final_disk: None,
            after_step: None,
            metrics_interval: Some(Duration::from_secs(10)),
            repository: None,
            patience: Duration::from_secs(600),
            commit_delay: Duration::from_secs(5),
            gc_interval: Some(Duration::from_secs(300)),
            cache: None,
            cache_limit: 20 << 30,
            diff_command: Vec::new(),
            name_servers: Vec::new(),
            address_pool: None,
            open_ranges: Vec::new(),
            services: Services::default(),
            relay_command: Vec::new(),
            secret_keys: None,
            builds: BuildConfig::default(),
            cluster: None,
            peers: None,
        }
    }
}
