//! Makes a node's parts, from the bottom up, and gives each only what it needs.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use node_store::{Home, NoPeers, Opened, PeerLocator};
use node_tasks::{KeyedMutex, Tasks, Timings};
use prometheus_client::registry::Registry as Metrics;
use sandbox_model::SandboxId;
use secret_store::{HostCredentials, SecretStore};
use snapshot_repo::Location;
use template_builder::Builder;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use vm_runtime::HostRuntime;
use vmm::Engine;
use volume_store::{VolumeStore, VolumeVms};

use crate::actor::Dependencies;
use crate::admission::{Admission, DiskSpace, Reservations, cache_leaves_free};
use crate::claims::{Claims, ClusterClaims, SoleOwner};
use crate::cluster::{ClaimStore, OtherNodes, ReceiptStore, Standalone};
use crate::config::Config;
use crate::create::Creator;
use crate::diff::Differ;
use crate::drain::Drainer;
use crate::egress::EgressChecker;
use crate::endings::Endings;
use crate::error::Result;
use crate::fork::Forker;
use crate::history::History;
use crate::idempotency::Idempotency;
use crate::lineage::Lineage;
use crate::maintenance::{Maintenance, keep_syncing, review_secret_keys};
use crate::metrics::{EndingCounter, Gauges, RefusalCounter};
use crate::mounts::Mounter;
use crate::open_requests::Markers;
use crate::origins::Origins;
use crate::ownership::{Arrivals, Ownership};
use crate::policies::pressure::MemoryPressure;
use crate::policies::watchdog::{Watchdog, keep_pulse};
use crate::publisher::Publisher;
use crate::pulse::Pulse;
use crate::recovery::Recovery;
use crate::registry::Registry;
use crate::snapshot::Snapshotter;
use crate::supervisor::Supervisor;
use crate::volumes::{Users, Volumes};

/// The parts that [`Orchestrator`](super::Orchestrator)'s methods call. No part is given this struct.
pub(super) struct Parts {
    pub(super) creator: Creator,
    pub(super) forker: Arc<Forker>,
    pub(super) snapshotter: Snapshotter,
    pub(super) differ: Arc<Differ>,
    pub(super) volumes: Arc<Volumes>,
    pub(super) egress: Arc<EgressChecker>,
    pub(super) secrets: Arc<SecretStore>,
    pub(super) lineage: Lineage,
    pub(super) drainer: Drainer,
    pub(super) idempotency: Idempotency,
    pub(super) history: Arc<History>,
    pub(super) ownership: Arc<Ownership>,
    pub(super) publisher: Arc<Publisher>,
    pub(super) admission: Arc<Admission>,
    pub(super) registry: Arc<Registry>,
    pub(super) builder: Arc<Builder>,
    pub(super) runtime: Arc<HostRuntime>,
    pub(super) store: Opened,
    pub(super) storage: storaged::Client,
    pub(super) storage_settings: storaged::Remote,
    pub(super) metrics: Metrics,
    pub(super) gauges: Gauges,
    pub(super) timings: Timings,
    pub(super) tasks: Tasks,
    pub(super) home: Arc<Home>,
    pub(super) longest_stall: Duration,
}

/// The services that a node gets from its cluster. A node that is in no cluster has a local stand-in for each.
struct ClusterJobs {
    claim_store: Arc<dyn ClaimStore>,
    claims: Arc<dyn Claims>,
    other_nodes: Arc<dyn OtherNodes>,
    receipts: Arc<dyn ReceiptStore>,
    /// Cancelled once the node has joined its cluster, or at once if it has none. Only then may the node write its
    /// holds, which keep files in the repository from being collected.
    joined: CancellationToken,
}

impl ClusterJobs {
    fn new(config: &Config, store: &Opened) -> Self {
        let joined = CancellationToken::new();
        let Some(cluster) = &config.cluster else {
            joined.cancel();
            return Self {
                claim_store: Arc::new(Standalone),
                claims: Arc::new(SoleOwner),
                other_nodes: Arc::new(Standalone),
                receipts: Arc::new(store.receipts.clone()),
                joined,
            };
        };
        Self {
            claim_store: cluster.clone(),
            claims: Arc::new(ClusterClaims {
                node_id: Arc::clone(&store.node_id),
                store: cluster.clone(),
            }),
            other_nodes: cluster.clone(),
            receipts: cluster.clone(),
            joined,
        }
    }
}

impl Parts {
    pub(super) async fn open(home: Home, engine: Arc<dyn Engine>, config: Config) -> Result<Self> {
        let home = Arc::new(home);
        let tasks = Tasks::default();
        let mut metrics = Metrics::with_prefix("aenv");
        let timings = Timings::new(&mut metrics, config.after_step);
        let storage_settings = storage_settings(&config, &home);

        // The crates beneath this one.
        let store =
            node_store::open(&home, store_settings(&config, &storage_settings), &tasks, &timings)
                .await?;
        let secrets =
            Arc::new(SecretStore::new(store.repository.clone(), config.secret_keys.clone()));
        let credentials = Arc::new(HostCredentials::new(secrets.clone()));
        let settings = runtime_settings(
            &config,
            engine,
            network_settings(&config, &home, credentials.clone()),
        );
        let runtime = Arc::new(
            HostRuntime::open(settings, &home, &store, &tasks, &timings, &mut metrics).await?,
        );
        let origins = Origins {
            runtime: runtime.clone(),
            snapshots: store.snapshots.clone(),
            logs: store.logs.clone(),
        };
        let provenance = runtime.engines().provenance().clone();
        let mounter = Arc::new(Mounter {
            node_id: store.node_id.clone(),
            store: VolumeStore::new(&store, provenance, tasks.clone(), timings.clone()),
            snapshots: store.snapshots.clone(),
            starting: Mutex::default(),
        });
        let endings = Endings {
            mounter: mounter.clone(),
            keep_final_disk: config.keep_final_disk,
            records: store.records.clone(),
            snapshots: store.snapshots.clone(),
            runtime: runtime.clone(),
            origins: origins.clone(),
            counter: EndingCounter::new(&mut metrics),
        };
        let settings = builder_settings(&config, endings.clone());
        let builder =
            Arc::new(Builder::open(settings, &home, &store, &runtime, &tasks, &timings).await?);

        // What every sandbox needs.
        let cluster = ClusterJobs::new(&config, &store);
        let registry = Arc::new(Registry::new(store.records.clone()));
        let admission = Arc::new(Admission {
            capacity: config.capacity,
            reservations: Reservations::default(),
            permits: runtime.launcher().permits().clone(),
            resources: runtime.resources().clone(),
            disk_space: DiskSpace::new(
                config.capacity.min_free_disk,
                home.clone(),
                storage_settings.cache.clone(),
                &storage_settings.repository,
                runtime.resources().clone(),
                registry.clone(),
                tasks.clone(),
            ),
            is_draining: AtomicBool::new(false),
            claims: cluster.claims.clone(),
            refusals: RefusalCounter::new(&mut metrics),
            tasks: tasks.clone(),
        });
        let (departed_sender, departed) = mpsc::unbounded_channel();
        let publisher = Arc::new(Publisher::new(
            config.commit_delay,
            departed_sender,
            &store,
            cluster.claims.clone(),
            tasks.clone(),
            timings.clone(),
        ));
        let pulse = Arc::new(Pulse::new(config.longest_stall));
        tasks.spawn_until_closing(keep_pulse(pulse.clone(), registry.clone()));
        let supervisor = Arc::new(Supervisor {
            pulse,
            deps: Arc::new(Dependencies {
                largest_machine: config.largest,
                runtime: runtime.clone(),
                admission: admission.clone(),
                origins: origins.clone(),
                mounter: mounter.clone(),
                endings: endings.clone(),
                registry: registry.clone(),
                records: store.records.clone(),
                logs: store.logs.clone(),
                snapshots: store.snapshots.clone(),
                transfers: store.transfers.clone(),
                publisher: publisher.clone(),
                claims: cluster.claims.clone(),
                other_nodes: cluster.other_nodes.clone(),
                tasks: tasks.clone(),
                timings: timings.clone(),
            }),
            markers: Markers::new(home.instance()),
            max_lifetime: config.max_lifetime,
            metrics_interval: config.metrics_interval,
            reclaim_after: config.reclaim_after,
        });

        // The operations.
        let ownership = Arc::new(Ownership {
            node_id: store.node_id.clone(),
            joined: cluster.joined,
            store: cluster.claim_store.clone(),
            claims: cluster.claims.clone(),
            arrivals: Arrivals {
                node_id: store.node_id.clone(),
                store: cluster.claim_store,
                claims: cluster.claims.clone(),
                repository: store.repository.clone(),
                transfers: store.transfers.clone(),
                records: store.records.clone(),
                logs: store.logs.clone(),
                templates: builder.templates.clone(),
                runtime: runtime.clone(),
                publisher: publisher.clone(),
                endings: endings.clone(),
                supervisor: supervisor.clone(),
            },
            registry: registry.clone(),
            admission: admission.clone(),
            records: store.records.clone(),
            facts: store.facts.clone(),
            repository: store.repository.clone(),
            transfers: store.transfers.clone(),
            tasks: tasks.clone(),
        });
        let volume_users = Arc::new(Users {
            mounter: mounter.clone(),
            registry: registry.clone(),
            ownership: ownership.clone(),
            other_nodes: cluster.other_nodes.clone(),
            repository: store.repository.clone(),
        });
        let history = Arc::new(History {
            keep_endings: config.history,
            keep_final_disks: config.keep_final_disk.unwrap_or_default(),
            largest_machine: config.largest,
            changing: KeyedMutex::default(),
            records: store.records.clone(),
            logs: store.logs.clone(),
            snapshots: store.snapshots.clone(),
            registry: registry.clone(),
            admission: admission.clone(),
            origins: origins.clone(),
            claims: cluster.claims.clone(),
            publisher: publisher.clone(),
            supervisor: supervisor.clone(),
            volume_users: volume_users.clone(),
        });
        let storage = storaged::Client::new(&home.run_dir());
        let egress = Arc::new(EgressChecker { services: config.services.clone(), credentials });
        let differ = Arc::new(Differ {
            command: config.diff_command.clone(),
            registry: registry.clone(),
            templates: builder.templates.clone(),
            origins: origins.clone(),
            ownership: ownership.clone(),
            other_nodes: cluster.other_nodes.clone(),
            transfers: store.transfers.clone(),
            snapshots: store.snapshots.clone(),
            storage: storage.clone(),
            tasks: tasks.clone(),
        });
        let volumes = Arc::new(Volumes {
            store: mounter.store.clone(),
            vms: VolumeVms::new(runtime.launcher().clone(), tasks.clone()),
            users: volume_users,
            mounter,
            templates: builder.templates.clone(),
            origins: origins.clone(),
            transfers: store.transfers.clone(),
            changing: KeyedMutex::default(),
        });
        let parts = Self {
            creator: Creator {
                node_id: store.node_id.clone(),
                largest_machine: config.largest,
                templates: builder.templates.clone(),
                egress: egress.clone(),
                volumes: volumes.clone(),
                admission: admission.clone(),
                origins: origins.clone(),
                spares: runtime.spares().clone(),
                supervisor: supervisor.clone(),
            },
            forker: Arc::new(Forker {
                node_id: store.node_id.clone(),
                admission: admission.clone(),
                origins: origins.clone(),
                supervisor: supervisor.clone(),
                other_nodes: cluster.other_nodes.clone(),
                transfers: store.transfers.clone(),
                tasks: tasks.clone(),
            }),
            snapshotter: Snapshotter {
                names: store.names.clone(),
                templates: builder.templates.clone(),
                origins,
                claims: cluster.claims,
                history: history.clone(),
                tasks: tasks.clone(),
            },
            lineage: Lineage {
                slots_dir: home.slots_dir(),
                records: store.records.clone(),
                snapshots: store.snapshots.clone(),
                repository: store.repository.clone(),
                tasks: tasks.clone(),
            },
            drainer: Drainer {
                admission: admission.clone(),
                registry: registry.clone(),
                spares: runtime.spares().clone(),
                other_nodes: cluster.other_nodes,
                tasks: tasks.clone(),
            },
            idempotency: Idempotency {
                in_progress: KeyedMutex::default(),
                receipts: cluster.receipts,
                tasks: tasks.clone(),
            },
            gauges: Gauges::new(&mut metrics),
            differ,
            volumes,
            egress,
            secrets,
            history,
            ownership,
            publisher,
            admission,
            registry,
            builder,
            runtime,
            store,
            storage,
            storage_settings,
            metrics,
            timings,
            tasks,
            home,
            longest_stall: config.longest_stall,
        };
        parts.connect_storage().await?;
        parts.recover(&endings, &supervisor).await?;
        parts.start_background_tasks(&config, departed);
        Ok(parts)
    }

    /// Points the storage process at the repository. Running guests read from there at once, so this first checks that
    /// changed settings still lead to the same repository.
    pub(super) async fn connect_storage(&self) -> Result<()> {
        self.store.repository.verify_changed_settings().await?;
        Ok(self.storage.connect(self.storage_settings.clone()).await?)
    }

    /// Releases all that the node keeps only for speed. A dry run keeps the cached steps of builds.
    pub(super) async fn release_caches(&self, dry_run: bool) -> Result<()> {
        // If the repository cannot be reached, no garbage can be collected, so the caches stay.
        self.store.repository.fail_fast().await?;
        self.store.names.release_all();
        self.runtime.spares().discard_all();
        if !dry_run {
            self.builder.release_cached_steps();
        }
        Ok(self.store.collector.release_unused().await?)
    }

    async fn recover(&self, endings: &Endings, supervisor: &Supervisor) -> Result<()> {
        let recovery = Recovery {
            exports: self.storage.status().await?,
            records: &self.store.records,
            logs: &self.store.logs,
            tasks: &self.tasks,
            snapshots: &self.store.snapshots,
            collector: &self.store.collector,
            launcher: self.runtime.launcher(),
            endings,
            ownership: &self.ownership,
            publisher: &self.publisher,
            supervisor,
        };
        recovery.run().await
    }

    fn start_background_tasks(
        &self,
        config: &Config,
        departed: mpsc::UnboundedReceiver<SandboxId>,
    ) {
        let Self { tasks, store, runtime, registry, .. } = self;
        tasks.spawn_until_closing(self.ownership.clone().keep_withdrawing(departed));
        tasks.spawn_until_closing(keep_syncing(store.records.clone()));
        tasks.spawn_until_closing(store.collector.clone().keep_collecting_locally());
        tasks.spawn_until_closing(review_secret_keys(self.secrets.clone()));
        let joined = self.ownership.joined.clone();
        let collect = store.collector.clone().keep_collecting_repository(config.gc_interval);
        tasks.spawn_until_closing(async move {
            // A node that the cluster has forgotten is not let in, and must not put its holds back in the repository.
            joined.cancelled().await;
            collect.await;
        });
        let pressure = MemoryPressure::new(
            config.capacity.min_free_memory,
            registry.clone(),
            runtime.clone(),
            tasks.clone(),
        );
        tasks.spawn_until_closing(pressure.keep_relieving());
        let watchdog = Watchdog {
            longest_stall: config.longest_stall,
            registry: registry.clone(),
            storage: self.storage.clone(),
            resources: runtime.resources().clone(),
            tasks: tasks.clone(),
        };
        tasks.spawn_until_closing(watchdog.keep_watching());
        let maintenance = Maintenance {
            runtime: runtime.clone(),
            builder: self.builder.clone(),
            history: self.history.clone(),
            admission: self.admission.clone(),
            registry: registry.clone(),
            names: store.names.clone(),
            records: store.records.clone(),
            collector: store.collector.clone(),
            tasks: tasks.clone(),
        };
        tasks.spawn_until_closing(maintenance.keep_running());
        runtime.refill_pools();
    }
}

fn storage_settings(config: &Config, home: &Home) -> storaged::Remote {
    let repository =
        config.repository.clone().unwrap_or_else(|| Location::folder(home.default_repository()));
    let cache = config.cache.clone().unwrap_or_else(|| home.default_cache());
    let mut settings =
        storaged::Remote::new(repository, config.patience, cache, config.cache_limit);
    settings.leave_free = cache_leaves_free(config.capacity.min_free_disk);
    settings.registries = config.builds.registries.clone();
    settings.peers.clone_from(&config.peers);
    settings
}

fn store_settings(config: &Config, storage: &storaged::Remote) -> node_store::Settings {
    let peers: Arc<dyn PeerLocator> = match (&config.cluster, &config.peers) {
        (Some(cluster), Some(_)) => cluster.clone(),
        _ => Arc::new(NoPeers),
    };
    node_store::Settings {
        repository: storage.repository.clone(),
        repository_timeout: config.patience,
        peers,
    }
}

fn network_settings(
    config: &Config,
    home: &Home,
    credentials: Arc<HostCredentials>,
) -> sandbox_net::Config {
    let mut network = sandbox_net::Config::new(home.instance());
    network.name_servers.clone_from(&config.name_servers);
    network.address_pool = config.address_pool.unwrap_or(network.address_pool);
    network.open_ranges.clone_from(&config.open_ranges);
    network.services.clone_from(&config.services);
    network.relay_command.clone_from(&config.relay_command);
    network.credentials = Some(credentials);
    network
}

fn runtime_settings(
    config: &Config,
    engine: Arc<dyn Engine>,
    network: sandbox_net::Config,
) -> vm_runtime::Settings {
    vm_runtime::Settings {
        engine,
        other_engines: config.other_engines.clone(),
        assets: config.assets.clone(),
        cgroup: config.cgroup.clone(),
        disk_rate: config.disk_rate,
        network_rate: config.network_rate,
        network,
        pool: config.pool,
        min_free_memory: config.capacity.min_free_memory,
        max_concurrent_starts: config.capacity.max_concurrent_starts,
        command_timeout: config.builds.timeout,
    }
}

fn builder_settings(config: &Config, endings: Endings) -> template_builder::Settings {
    template_builder::Settings {
        assets: config.assets.clone(),
        base: config.base,
        largest: config.largest,
        builds: config.builds.clone(),
        final_disks: Arc::new(endings),
    }
}
