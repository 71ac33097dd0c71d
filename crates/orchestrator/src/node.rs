//! The parts that all of a node's sandboxes share.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use sandbox_net::Network;
use snapshot_repo::{Catalog, Manifest, Provenance};
use tokio::sync::{Notify, OnceCell, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use vmm::{Cgroups, Engine};

use crate::admission::Seats;
use crate::build::Builds;
use crate::compact::Compactor;
use crate::disk_space::DiskSurvey;
use crate::error::{Error, Result};
use crate::handle::{Handle, View};
use crate::metrics::Metrics;
use crate::names::Recent;
use crate::once::Keys;
use crate::pool::Pool;
use crate::prefault::WakeSets;
use crate::remote::Remote;
use crate::room::CpuMeter;
use crate::standby::Standbys;
use crate::store::{Snapshot, Store};
use crate::turn::{Turn, Turns};
use crate::{Cluster, Config, Home};

/// How many paused sandboxes are committed at a time.
const UPLOADS: usize = 4;
/// How long a request may have been under way when its sandbox left for another node.
const DEPARTURES_KEPT_FOR: Duration = Duration::from_secs(60);

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) engine: Arc<dyn Engine>,
    pub(crate) provenance: Provenance,
    pub(crate) storage: storaged::Client,
    /// Cancelled when the storage process dies, and replaced once there is another.
    storage_life: Mutex<CancellationToken>,
    pub(crate) network: Network,
    pub(crate) cgroups: Option<Cgroups>,
    /// Those of the slots.
    uids: Mutex<HashSet<u32>>,
    pub(crate) remote: Remote,
    pub(crate) recent: Recent,
    pub(crate) catalog: Catalog,
    pub(crate) disk_survey: DiskSurvey,
    /// Held while snapshots are freed, so that none is brought back before its export has gone.
    pub(crate) freeing: tokio::sync::Mutex<()>,
    pub(crate) compactor: Compactor,
    pub(crate) uploads: Semaphore,
    /// Told whenever this node may have left garbage in the repository.
    pub(crate) untidy: Notify,
    pub(crate) store: Store,
    pub(crate) metrics: Metrics,
    pub(crate) keys: Keys,
    pub(crate) builds: Builds,
    /// A lock for each ended sandbox that is being restored or forgotten.
    pub(crate) endings: Keys,
    /// A lock for each sandbox that is being listed, or whose claim is being settled.
    pub(crate) moves: Keys,
    /// A lock for each sandbox that is being committed.
    pub(crate) commits: Keys,
    departures: Mutex<HashMap<String, Instant>>,
    pub(crate) is_draining: AtomicBool,
    pub(crate) cpu_meter: CpuMeter,
    pub(crate) seats: Seats,
    pub(crate) turns: Turns,
    pub(crate) pool: Pool,
    pub(crate) standbys: Standbys,
    pub(crate) wake_sets: WakeSets,
    pub(crate) base: OnceCell<Option<Snapshot>>,
    /// Everything that changes state runs here, so that a shutdown can wait for it.
    pub(crate) tasks: TaskTracker,
    pub(crate) closing: CancellationToken,
    /// Cancelled before that, if the sandboxes are to be committed first.
    pub(crate) stopping: CancellationToken,
    /// Cancelled once its cluster has let it in.
    pub(crate) joining: CancellationToken,
    sandboxes: Mutex<HashMap<String, Handle>>,
    pub(crate) home: Home,
}

impl Node {
    pub(crate) async fn open(
        home: Home,
        engine: Arc<dyn Engine>,
        config: Config,
    ) -> Result<Arc<Self>> {
        let mut network = sandbox_net::Config::new(home.instance());
        network.name_servers.clone_from(&config.name_servers);
        network.open_ranges.clone_from(&config.open_ranges);
        network.address_pool = config.address_pool.unwrap_or(network.address_pool);
        Ok(Arc::new(Self {
            provenance: Provenance::of_this_host(engine.info().clone()),
            storage: storaged::Client::new(&home.run_dir()),
            storage_life: Mutex::default(),
            cgroups: open_cgroups(&config)?,
            uids: Mutex::default(),
            remote: Remote::new(&home, &config),
            recent: Recent::default(),
            catalog: Catalog::default(),
            disk_survey: DiskSurvey::default(),
            freeing: tokio::sync::Mutex::default(),
            compactor: Compactor::default(),
            uploads: Semaphore::new(UPLOADS),
            untidy: Notify::new(),
            store: Store::open(&home)?,
            network: Network::start(network).await?,
            metrics: Metrics::new(config.after_step),
            keys: Keys::default(),
            builds: Builds::new(&config.builds),
            endings: Keys::default(),
            moves: Keys::default(),
            commits: Keys::default(),
            departures: Mutex::default(),
            is_draining: AtomicBool::new(false),
            cpu_meter: CpuMeter::default(),
            seats: Seats::default(),
            turns: Turns::new(config.capacity.max_concurrent_starts),
            pool: Pool::default(),
            standbys: Standbys::default(),
            wake_sets: WakeSets::default(),
            base: OnceCell::new(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            stopping: CancellationToken::new(),
            joining: CancellationToken::new(),
            sandboxes: Mutex::default(),
            config,
            engine,
            home,
        }))
    }

    pub(crate) fn sandboxes(&self) -> MutexGuard<'_, HashMap<String, Handle>> {
        self.sandboxes.lock().expect("not poisoned")
    }

    pub(crate) fn handle(&self, id: &str) -> Result<Handle> {
        let found = self.sandboxes().get(id).cloned();
        found.ok_or_else(|| self.absence(id))
    }

    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.sandboxes().values().cloned().collect()
    }

    /// Takes the sandbox `id` off the list, if `view` is still the one listed.
    pub(crate) fn unlist(&self, id: &str, view: &watch::Receiver<View>) {
        let mut sandboxes = self.sandboxes();
        if sandboxes.get(id).is_some_and(|listed| listed.view.same_channel(view)) {
            sandboxes.remove(id);
        }
    }

    /// Why there is no sandbox `id`.
    pub(crate) fn absence(&self, id: &str) -> Error {
        match self.store.database(|db| db.ending(id)) {
            Ok(Some(ending)) => Error::Ended { sandbox: id.to_owned(), reason: ending.reason },
            _ if self.departures().contains_key(id) => Error::Moved(id.to_owned()),
            _ => Error::NoSuchSandbox(id.to_owned()),
        }
    }

    fn departures(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.departures.lock().expect("not poisoned")
    }

    pub(crate) fn note_departure(&self, id: &str) {
        let mut departures = self.departures();
        departures.retain(|_, time| time.elapsed() < DEPARTURES_KEPT_FOR);
        departures.insert(id.to_owned(), Instant::now());
    }

    /// Notes a snapshot whose files are about to be linked, at a moment when none are being freed.
    pub(crate) async fn insert(self: &Arc<Self>, manifest: Manifest) -> Result<Snapshot> {
        let _not_freeing = self.freeing.lock().await;
        self.blocking(|node| node.store.insert(manifest)).await
    }

    /// The engine to start a snapshot with. Fails if it has memory that this node cannot restore.
    pub(crate) fn engine_for(&self, snapshot: &Manifest) -> Result<&Arc<dyn Engine>> {
        if !snapshot.has_memory() {
            return Ok(&self.engine);
        }
        let mut engines = [&self.engine].into_iter().chain(&self.config.other_engines);
        let fitting = engines.find(|it| it.info().restores(&snapshot.provenance.engine));
        let engine = fitting.unwrap_or(&self.engine);
        let objection = self.provenance_with(engine).objection_to(&snapshot.provenance);
        objection.map_or(Ok(engine), |why| Err(Error::Incompatible(why)))
    }

    /// This host, with one of its engines.
    pub(crate) fn provenance_with(&self, engine: &Arc<dyn Engine>) -> Provenance {
        let mut provenance = self.provenance.clone();
        provenance.engine = engine.info().clone();
        provenance
    }

    pub(crate) fn cluster(&self) -> Option<&dyn Cluster> {
        self.config.cluster.as_deref()
    }

    pub(crate) fn in_cluster(&self) -> Result<&dyn Cluster> {
        self.cluster().ok_or_else(|| Error::Invalid("this server is not in a cluster".into()))
    }

    pub(crate) fn storage_life(&self) -> MutexGuard<'_, CancellationToken> {
        self.storage_life.lock().expect("not poisoned")
    }

    pub(crate) fn uids(&self) -> MutexGuard<'_, HashSet<u32>> {
        self.uids.lock().expect("not poisoned")
    }

    /// Waits for leave to start a VM.
    pub(crate) async fn next_turn(&self) -> Turn {
        self.metrics.step("queue", self.turns.next()).await
    }

    /// Runs `work` to its end even if the caller stops waiting, as a client that hangs up does.
    pub(crate) async fn uninterrupted<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        if self.closing.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        self.spawn(work).await
    }

    /// Starts `work` now, and gives a way to wait for it.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> impl Future<Output = Result<T>> {
        self.tasks.spawn(work.in_current_span()).map(joined)
    }

    /// Runs `work` on a thread that may block.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let node = Arc::clone(self);
        joined(self.tasks.spawn_blocking(move || work(&node)).await)
    }

    /// Runs `work` until it is done or the node closes, which may cut it off anywhere.
    pub(crate) fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(Box::pin(work)));
    }
}

/// An operator who names a cgroup relies on it. Without a name, a host that has none still serves.
fn open_cgroups(config: &Config) -> Result<Option<Cgroups>> {
    match Cgroups::open(config.cgroup.as_deref()).map_err(Error::from) {
        Err(error) if config.cgroup.is_none() => {
            tracing::warn!(error = error.with_causes(), "VMs run without cgroup limits");
            Ok(None)
        }
        opened => opened.map(Some),
    }
}

fn joined<T>(outcome: Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    outcome.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::ShuttingDown),
    })
}
