//! As much of a node as actors and forks need, in a temporary folder.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use node_store::{Home, NoPeers, Opened, Snapshot};
use node_tasks::{Tasks, Timings};
use sandbox_model::{LogEntry, NewSandbox, Record, Scope, State};
use snapshot_repo::{Guest, Location};
use tempfile::TempDir;
use tokio::sync::mpsc;
use vm_runtime::{HostResources, StartPermits};
use vmm::Machine;
use volume_store::VolumeStore;

use super::AN_HOUR;
use super::runtime::ScriptedRuntime;
use crate::actor::{Dependencies, IfServiceFails};
use crate::admission::{Admission, DiskSpace, Reservations};
use crate::claims::SoleOwner;
use crate::cluster::Standalone;
use crate::config::Capacity;
use crate::endings::Endings;
use crate::fork::Forker;
use crate::handle::SandboxHandle;
use crate::metrics::{EndingCounter, RefusalCounter};
use crate::mounts::Mounter;
use crate::origins::Origins;
use crate::publisher::Publisher;
use crate::registry::Registry;
use crate::supervisor::{Start, Supervisor};

/// A kind of write to the database that a test can make fail.
#[derive(Clone, Copy, Debug)]
pub(super) enum DatabaseWrite {
    Snapshot,
    AnyRecord,
    PausedRecord,
    ChildRecord,
    Ending,
}

pub(super) struct TestNode {
    pub(super) runtime: ScriptedRuntime,
    pub(super) store: Opened,
    pub(super) registry: Arc<Registry>,
    pub(super) forker: Arc<Forker>,
    template: Snapshot,
    /// A second connection to the node's database, through which writes are made to fail.
    database: rusqlite::Connection,
    _folder: TempDir,
}

impl TestNode {
    pub(super) const MAX_SANDBOXES: u32 = 8;

    pub(super) async fn open() -> Self {
        // In memory, so that a busy disk does not slow the many syncs.
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let home = Arc::new(Home::lock(&folder.path().join("home")).unwrap());
        let repository = Location::folder(home.default_repository());
        let tasks = Tasks::default();
        let mut metrics = prometheus_client::registry::Registry::default();
        let timings = Timings::new(&mut metrics, None);
        let settings = node_store::Settings {
            repository: repository.clone(),
            repository_timeout: AN_HOUR,
            peers: Arc::new(NoPeers),
        };
        let store = node_store::open(&home, settings, &tasks, &timings).await.unwrap();

        let runtime = ScriptedRuntime::new(store.snapshots.clone(), home.store_dir());
        let registry = Arc::new(Registry::new(store.records.clone()));
        let resources = HostResources::new(home.path().to_owned(), None);
        let admission = Arc::new(Admission {
            capacity: Capacity {
                max_sandboxes: Some(Self::MAX_SANDBOXES),
                max_total_memory: None,
                min_free_memory: 0,
                min_free_disk: 0,
                ..Capacity::default()
            },
            reservations: Reservations::default(),
            permits: StartPermits::new(2, timings.clone()),
            resources: resources.clone(),
            disk_space: DiskSpace::new(
                0,
                home.clone(),
                home.default_cache(),
                &repository,
                resources,
                registry.clone(),
                tasks.clone(),
            ),
            is_draining: AtomicBool::new(false),
            claims: Arc::new(SoleOwner),
            refusals: RefusalCounter::new(&mut metrics),
            tasks: tasks.clone(),
        });
        let origins = Origins {
            runtime: Arc::new(runtime.clone()),
            snapshots: store.snapshots.clone(),
            logs: store.logs.clone(),
        };
        // With so long a delay, no pause is committed during a test.
        let (departed, _) = mpsc::unbounded_channel();
        let publisher = Publisher::new(
            AN_HOUR,
            departed,
            &store,
            Arc::new(SoleOwner),
            tasks.clone(),
            timings.clone(),
        );
        let provenance = origins.runtime.provenance().clone();
        let mounter = Arc::new(Mounter {
            node_id: store.node_id.clone(),
            store: VolumeStore::new(&store, provenance, tasks.clone(), timings.clone()),
            snapshots: store.snapshots.clone(),
            starting: Default::default(),
        });
        let deps = Dependencies {
            mounter: mounter.clone(),
            largest_machine: Machine::new(1, 128),
            runtime: origins.runtime.clone(),
            admission: admission.clone(),
            origins: origins.clone(),
            endings: Endings {
                mounter,
                keep_final_disk: Some(AN_HOUR),
                records: store.records.clone(),
                snapshots: store.snapshots.clone(),
                runtime: origins.runtime.clone(),
                origins: origins.clone(),
                counter: EndingCounter::new(&mut metrics),
            },
            registry: registry.clone(),
            records: store.records.clone(),
            logs: store.logs.clone(),
            snapshots: store.snapshots.clone(),
            transfers: store.transfers.clone(),
            publisher: Arc::new(publisher),
            claims: Arc::new(SoleOwner),
            other_nodes: Arc::new(Standalone),
            tasks: tasks.clone(),
            timings,
        };
        let supervisor = Supervisor {
            deps: Arc::new(deps),
            markers: crate::open_requests::Markers::new("test"),
            pulse: Arc::new(crate::pulse::Pulse::new(AN_HOUR)),
            max_lifetime: None,
            metrics_interval: None,
            reclaim_after: None,
        };
        let forker = Arc::new(Forker {
            node_id: store.node_id.clone(),
            admission,
            origins,
            supervisor: Arc::new(supervisor),
            other_nodes: Arc::new(Standalone),
            transfers: store.transfers.clone(),
            tasks,
        });
        let template = runtime.add_snapshot(0, Scope::Full, Guest::default()).await.unwrap();
        let database = rusqlite::Connection::open(home.path().join("node.db")).unwrap();
        Self { runtime, store, registry, forker, template, database, _folder: folder }
    }

    /// Starts a sandbox whose guest has the count 0.
    pub(super) async fn create(&self) -> SandboxHandle {
        let Forker { admission, supervisor, node_id, .. } = &*self.forker;
        let record =
            Record::new(node_id, "base".parse().unwrap(), &self.template, NewSandbox::new("base"));
        let reservation = admission.admit(self.template.machine).await.unwrap();
        let admitted = admission.wait_for_start(reservation).await.unwrap();
        let start = Start { record, timeout: AN_HOUR, log_entry: LogEntry::lifecycle("created") };
        let sandbox = supervisor
            .start(start, &self.template, Default::default(), admitted, IfServiceFails::Refuse)
            .await
            .unwrap();
        self.registry.find(&sandbox.id).unwrap()
    }

    pub(super) fn fail_writes(&self, write: DatabaseWrite) {
        let rows = match write {
            DatabaseWrite::Snapshot => "snapshots",
            DatabaseWrite::AnyRecord => "sandboxes",
            DatabaseWrite::PausedRecord => "sandboxes WHEN new.origin IS NULL",
            DatabaseWrite::ChildRecord => "sandboxes WHEN new.record ->> 'parent' IS NOT NULL",
            DatabaseWrite::Ending => "endings",
        };
        let trigger = format!(
            "CREATE TRIGGER fault BEFORE INSERT ON {rows} BEGIN SELECT RAISE(ABORT, 'fault'); END"
        );
        self.database.execute_batch(&trigger).unwrap();
    }

    pub(super) fn heal_database(&self) {
        self.database.execute_batch("DROP TRIGGER IF EXISTS fault").unwrap();
    }

    /// Checks what must hold whenever no request is under way. The database has the sandboxes that readers see,
    /// in the same states. Exactly the running ones have a VM and a reservation, and no guest is frozen.
    pub(super) async fn check_consistent(&self) {
        let records = self.store.records.all().await.unwrap();
        assert_eq!(records.len(), self.registry.all().len());
        let mut running = Vec::new();
        for record in records {
            let sandbox = self.registry.find(record.id()).unwrap();
            let is_running = record.sandbox.lifecycle.state == State::Running;
            assert_eq!(sandbox.inspect(|it| it.lifecycle.state), record.sandbox.lifecycle.state);
            assert_eq!(
                (sandbox.vm().is_some(), record.placement.is_some()),
                (is_running, is_running)
            );
            if is_running {
                running.push(record.id().to_string());
            }
        }
        for id in self.runtime.lingering() {
            assert!(
                self.registry.find(&id).is_some() && !running.contains(&id),
                "a lingering VM was leaked"
            );
        }
        running.sort();
        assert_eq!(self.runtime.running(), running);
        assert_eq!(self.forker.admission.reservations.total().sandboxes as usize, running.len());
    }
}
