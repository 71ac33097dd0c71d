//! One server's network on a host.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use ipnet::Ipv4Net;
use tokio::sync::watch;

use crate::egress::Egress;
use crate::error::{Context, Error};
use crate::firewall::BlockedAddresses;
use crate::firewall::Watcher;
use crate::host::Host;
use crate::instance::Instance;
use crate::netns::{self, unblock};
use crate::slot::Slots;
use crate::{Credentials, Namespace, Policy, Services, dns};

/// Half of the range reserved for benchmarks, which is never routed on the internet.
const DEFAULT_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 19, 0, 0), 17);

/// The settings of a [`Network`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    instance: String,
    /// The name servers that guests' DNS queries go to, in order of preference. If the list is empty, they
    /// are read from `/etc/resolv.conf` when the network starts.
    pub name_servers: Vec<SocketAddr>,
    /// The range from which each namespace gets its one address on the host. Guests never see these
    /// addresses, and several instances may share a range. The default is `198.19.0.0/17`.
    pub address_pool: Ipv4Net,
    /// Private or link-local ranges that guests may reach as an exception, such as that of a package mirror.
    /// Each guest's policy still applies, and the host and other guests stay blocked.
    pub open_ranges: Vec<Ipv4Net>,
    /// The services that a guest's policy may ask for.
    pub services: Services,
    /// The source of secrets and certificates. Without one, a request that a policy's rules would change fails.
    pub credentials: Option<Arc<dyn Credentials>>,
    /// A program that calls [`serve_relay`](crate::serve_relay), and its arguments. Without one, each relay is a
    /// thread of this process, and its connections end with this process.
    pub relay_command: Vec<OsString>,
}

impl Config {
    /// Returns the default settings. `instance` must be 8 lower-case hex digits that no other server on the
    /// host uses, and must stay the same when this server restarts. [`Network::start`] checks its form.
    pub fn new(instance: &str) -> Self {
        Self {
            instance: instance.to_owned(),
            name_servers: Vec::new(),
            address_pool: DEFAULT_POOL,
            open_ranges: Vec::new(),
            services: Services::default(),
            credentials: None,
            relay_command: Vec::new(),
        }
    }

    fn into_host(self, blocked: watch::Receiver<BlockedAddresses>) -> Arc<Host> {
        let Self { name_servers, services, credentials, relay_command, .. } = self;
        Arc::new(Host { name_servers, services, credentials, relay_command, blocked })
    }
}

/// Makes namespaces for guests, and keeps the host's firewall in repair for them. Dropping it changes
/// nothing on the host.
///
/// "The host" is the network namespace that the runtime's threads are in.
#[derive(Debug)]
pub struct Network {
    slots: Arc<Slots>,
    host: Arc<Host>,
    watcher: Mutex<Option<Watcher>>,
}

impl Network {
    /// Installs the instance's nftables table, and configures the host and its other firewalls to forward guests'
    /// traffic. If another firewall refuses the change, that is only logged, and is tried again later.
    ///
    /// A table from an earlier run is replaced atomically, and running guests keep their connections.
    pub async fn start(mut config: Config) -> Result<Self, Error> {
        let instance = Instance::new(&config.instance)?;
        unblock(move || {
            if config.name_servers.is_empty() {
                config.name_servers = dns::host_name_servers().context("read /etc/resolv.conf")?;
            }
            let slots = Slots::start(instance, config.address_pool, &config.open_ranges)?;
            let (sender, blocked) =
                watch::channel(BlockedAddresses::on_this_host(&slots.firewall)?);
            let watcher = Mutex::new(Some(Watcher::start(slots.firewall.clone(), sender)?));
            Ok(Self { slots: Arc::new(slots), host: config.into_host(blocked), watcher })
        })
        .await
    }

    /// Makes a namespace with a tap that the user `tap_owner` may open.
    pub async fn create(&self, tap_owner: u32) -> Result<Namespace, Error> {
        let slots = self.slots.clone();
        let host = self.host.clone();
        unblock(move || Namespace::serve(Egress::new(slots.create(tap_owner)?, host))).await
    }

    /// Restores the instance's table if somebody has just removed it, as [`create`](Self::create) does. Call
    /// it before starting a guest in a namespace that was created ahead of time.
    pub async fn check_firewall(&self) -> Result<(), Error> {
        let slots = self.slots.clone();
        unblock(move || slots.firewall.ensure_table()).await
    }

    /// Takes over a namespace that an earlier run of this instance made, and serves its DNS again.
    ///
    /// `namespace` is usually `/proc/PID/ns/net` of the VMM that lives in it. If the namespace has a policy other
    /// than the default, that policy stays in force, and DNS queries wait until [`Namespace::set_policy`] is
    /// called.
    pub async fn adopt(&self, namespace: OwnedFd) -> Result<Namespace, Error> {
        let slots = self.slots.clone();
        let host = self.host.clone();
        let find = move || {
            Namespace::serve(
                Egress::recover(slots.find(namespace)?, host).context("read the egress policy")?,
            )
        };
        let namespace = unblock(find).await?;
        namespace.adopt_relay().await.map(|()| namespace)
    }

    /// Deletes the host's links to all namespaces of this instance except those in `adopted`. No namespace
    /// may be created while this runs.
    ///
    /// This is needed because a namespace of an earlier run outlasts its last process for as long as a
    /// connection in it is still closing.
    pub async fn keep_only(&self, adopted: &[&Namespace]) -> Result<(), Error> {
        let slots = self.slots.clone();
        let links = adopted.iter().map(|it| it.link()).collect();
        unblock(move || slots.keep_only(&links)).await
    }

    /// Stops repairing the firewall, and leaves it as it is.
    pub async fn stop_watching(&self) {
        let watcher = self.watcher.lock().expect("no holder panics").take();
        unblock(move || drop(watcher)).await;
    }

    /// Stops repairing the firewall, and [removes](Self::remove) everything that this instance has on the
    /// host.
    pub async fn shut_down(&self) -> Result<(), Error> {
        self.stop_watching().await;
        let slots = self.slots.clone();
        unblock(move || Slots::remove(&slots.firewall.instance)).await
    }

    /// Removes whatever an `instance` that no longer runs has on the host: its links, its routes, its
    /// table, and its rules in other firewalls.
    pub async fn remove(instance: &str) -> Result<(), Error> {
        let instance = Instance::new(instance)?;
        unblock(move || Slots::remove(&instance)).await
    }
}

/// Checks that this host can run a [`Network`]. The error names the first thing that the host lacks.
///
/// The check runs the real steps in a temporary namespace, so the host's namespace is not changed. It blocks
/// for as long as `nft` takes to run.
pub fn check() -> Result<(), Error> {
    netns::within_new(|| {
        let slots = Slots::start(Instance::new("00000000")?, DEFAULT_POOL, &[])?;
        let blocked = watch::channel(BlockedAddresses::on_this_host(&slots.firewall)?).1;
        let egress = Egress::new(slots.create(0)?, Config::new("").into_host(blocked));
        let policy =
            Policy { internet: false, allow: vec!["example.com".parse()?], ..Policy::default() };
        egress.set(policy).context("set an egress policy, which needs nft_log and nft_redir")?;
        egress.slot.unlink()
    })
}
