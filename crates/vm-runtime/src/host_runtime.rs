//! The runtime that starts real VMs on this host, and the wiring of this crate's parts.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use envd_proto::control::Init;
use guest_assets::Assets;
use node_store::{Home, Opened, Snapshot};
use node_tasks::{Tasks, Timings, warn_if_failed};
use prometheus_client::registry::Registry;
use sandbox_model::{Placement, with_causes};
use sandbox_net::Network;
use snapshot_repo::{Manifest, Provenance};
use vmm::{Cgroups, DiskRate, Engine};

use crate::capture::Capturer;
use crate::disks::Disk;
use crate::engines::Engines;
use crate::error::Result;
use crate::host_resources::HostResources;
use crate::interface::{Contents, Runtime, Vm, VmSpec};
use crate::linger::LingerPool;
use crate::permits::{StartPermit, StartPermits};
use crate::prefault::Prefaulter;
use crate::restore::Launcher;
use crate::slot::Slots;
use crate::spares::{PoolConfig, SparePool};
use crate::standby::StandbyPool;
use crate::storage::StorageProcess;
use crate::working_set::WorkingSetRecorder;

/// How this host runs VMs.
pub struct Settings {
    /// The engine that boots VMs.
    pub engine: Arc<dyn Engine>,
    /// Other versions of that engine, for the snapshots that only they can restore.
    pub other_engines: Vec<Arc<dyn Engine>>,
    /// The node's own kernel and initramfs. A snapshot that has the same ones boots without copying them.
    pub assets: Option<Assets>,
    /// The parent of the VMs' cgroups. With `None`, one is chosen if the host has cgroups.
    pub cgroup: Option<PathBuf>,
    /// How fast each guest may use its disk.
    pub disk_rate: DiskRate,
    /// The most bytes that each guest may send in a second, and the most that it may receive.
    pub network_rate: Option<NonZeroU32>,
    /// The host's side of the VMs' networks.
    pub network: sandbox_net::Config,
    /// The sizes of the pools.
    pub pool: PoolConfig,
    /// The pools are filled only while the host has twice this many bytes of memory free.
    pub min_free_memory: u64,
    /// How many VMs start at a time.
    pub max_concurrent_starts: usize,
    /// How long one call to a guest may take while its start command runs.
    pub command_timeout: Duration,
}

/// The [`Runtime`] that starts real VMs.
pub struct HostRuntime {
    launcher: Arc<Launcher>,
    spares: Arc<SparePool>,
    resources: HostResources,
}

impl HostRuntime {
    /// Prepares the host's network and cgroups. It starts no VM, and touches none that is running.
    pub async fn open(
        settings: Settings,
        home: &Home,
        store: &Opened,
        tasks: &Tasks,
        timings: &Timings,
        metrics: &mut Registry,
    ) -> Result<Self> {
        let cgroups = open_cgroups(settings.cgroup.as_deref())?;
        let network = Network::start(settings.network).await?;

        let storage = storaged::Client::new(&home.run_dir());
        let resources = HostResources::new(home.path().to_owned(), cgroups.clone());
        let permits = StartPermits::new(settings.max_concurrent_starts, timings.clone());
        let engines = Engines::new(settings.engine, settings.other_engines);
        let slots = Arc::new(Slots::new(
            home.slots_dir(),
            network,
            cgroups,
            storage.clone(),
            tasks.clone(),
        ));
        let standbys = StandbyPool {
            ready: Default::default(),
            refilling: Arc::default(),
            wanted: settings.pool.standby_vmms,
            engine: Arc::clone(engines.main()),
            network_rate: settings.network_rate,
            slots: Arc::clone(&slots),
            permits: permits.clone(),
            resources: resources.clone(),
            min_free_memory: settings.min_free_memory,
            tasks: tasks.clone(),
            timings: timings.clone(),
        };
        let capturer = Capturer {
            provenance: engines.provenance().clone(),
            slots: Arc::clone(&slots),
            storage: storage.clone(),
            snapshots: store.snapshots.clone(),
            compactor: store.compactor.clone(),
            tasks: tasks.clone(),
            timings: timings.clone(),
        };
        let recorder = WorkingSetRecorder {
            storage: storage.clone(),
            transfers: store.transfers.clone(),
            tasks: tasks.clone(),
        };
        let linger_pool = LingerPool::new(
            settings.pool.max_lingering,
            settings.min_free_memory.saturating_mul(2),
            resources.clone(),
            tasks.clone(),
            timings.clone(),
        );
        let launcher = Arc::new(Launcher {
            can_splice: can_splice(),
            linger_pool: Arc::new(linger_pool),
            engines,
            assets: settings.assets,
            disk_rate: settings.disk_rate,
            command_timeout: settings.command_timeout,
            permits,
            slots,
            standbys: Arc::new(standbys),
            capturer: Arc::new(capturer),
            prefaulter: Prefaulter::new(storage.clone(), tasks.clone()),
            recorder,
            storage: StorageProcess::new(storage),
            tasks: tasks.clone(),
            timings: timings.clone(),
        });
        let spares = Arc::new(SparePool::new(settings.pool, Arc::clone(&launcher), metrics));
        Ok(Self { launcher, spares, resources })
    }

    /// The part that starts and adopts VMs.
    pub fn launcher(&self) -> &Arc<Launcher> {
        &self.launcher
    }

    /// The VMs that are restored ahead of time.
    pub fn spares(&self) -> &Arc<SparePool> {
        &self.spares
    }

    /// The frozen VMs of paused sandboxes.
    pub fn lingering(&self) -> &LingerPool {
        &self.launcher.linger_pool
    }

    /// How much of the host is free.
    pub fn resources(&self) -> &HostResources {
        &self.resources
    }

    /// The engines that this node has.
    pub fn engines(&self) -> &Engines {
        &self.launcher.engines
    }

    /// The process that serves the VMs' disks and memory.
    pub fn storage(&self) -> &StorageProcess {
        &self.launcher.storage
    }

    /// How many VMMs wait for a snapshot.
    pub fn standby_count(&self) -> usize {
        self.launcher.standbys.size()
    }

    /// Brings the pools of spare VMs and standby VMMs to their wanted sizes, in the background.
    pub fn refill_pools(&self) {
        self.spares.rebalance();
        self.launcher.standbys.refill();
    }

    /// Ends every spare VM, every standby VMM and every lingering VM.
    pub fn empty_pools(&self) {
        self.launcher.linger_pool.discard_all();
        self.spares.discard_all();
        self.launcher.standbys.discard_all();
    }

    /// Keeps guests from filling the host's disk through their consoles. Call it every few seconds.
    pub async fn trim_consoles(&self) {
        warn_if_failed("trim the consoles", self.launcher.slots.trim_consoles().await);
    }

    /// Stops keeping the host's firewall in repair, so that the next server can.
    pub async fn stop_watching_firewall(&self) {
        self.launcher.slots.network.stop_watching().await;
    }

    /// Ends the storage process, and removes the node's network from the host. Call it only after every VM has ended.
    pub async fn shut_down(&self) -> Result<()> {
        self.launcher.storage.client.shut_down().await?;
        Ok(self.launcher.slots.network.shut_down().await?)
    }
}

#[async_trait]
impl Runtime for HostRuntime {
    fn provenance(&self) -> &Provenance {
        self.launcher.provenance()
    }

    fn check_restorable(&self, snapshot: &Manifest) -> Result<()> {
        self.launcher.engines.choose(snapshot).map(drop)
    }

    async fn restore(
        &self,
        permit: StartPermit,
        snapshot: &Snapshot,
        spec: VmSpec,
    ) -> Result<Box<dyn Vm>> {
        Ok(Box::new(self.launcher.restore(permit, snapshot, spec).await?))
    }

    async fn flush_snapshot(&self, source: &Snapshot, identity: Init) -> Result<Snapshot> {
        self.launcher.flush_snapshot(source, identity).await
    }

    async fn salvage_disk(
        &self,
        vm: &Placement,
        head: &Snapshot,
        contents: Contents,
    ) -> Result<Snapshot> {
        let capturer = &self.launcher.capturer;
        capturer.compactor.wait_until_shallow(head).await;
        let disks = Disk::all_of(&capturer.slots.dir_of(&vm.slot), head);
        let frozen = capturer.freeze_disks_alone(&disks).await?;
        Ok(capturer.store(vm, frozen, head, contents).await?.0)
    }

    async fn remove_remains(&self, vm: &Placement) {
        self.launcher.slots.release(&vm.slot).await;
    }
}

fn can_splice() -> bool {
    let explain = |error: &_| tracing::warn!(%error, "ptrace is forbidden, so a resumed sandbox shares no memory");
    vmm::probe_splice().inspect_err(explain).is_ok()
}

/// Prepares the parent of the VMs' cgroups. A failure is an error only if the operator named a `parent`.
/// Otherwise this logs a warning and returns `None`, and VMs run without cgroup limits.
fn open_cgroups(parent: Option<&Path>) -> Result<Option<Cgroups>> {
    match Cgroups::open(parent) {
        Err(error) if parent.is_none() => {
            tracing::warn!(error = with_causes(&error), "VMs run without cgroup limits");
            Ok(None)
        }
        opened => Ok(Some(opened?)),
    }
}
