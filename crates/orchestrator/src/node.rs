//! The parts that all of a node's sandboxes share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::FutureExt;
use sandbox_net::Network;
use snapshot_repo::Provenance;
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use vmm::Engine;

use crate::build::Builds;
use crate::compact::Compactor;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::metrics::Metrics;
use crate::names::Recent;
use crate::once::Keys;
use crate::remote::Remote;
use crate::store::{Snapshot, Store};
use crate::turn::{Turn, Turns};
use crate::{Config, Home};

/// How many paused sandboxes are committed at a time.
const UPLOADS: usize = 4;

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) engine: Arc<dyn Engine>,
    pub(crate) provenance: Provenance,
    pub(crate) storage: storaged::Client,
    pub(crate) network: Network,
    pub(crate) remote: Remote,
    pub(crate) recent: Recent,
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
    turns: Turns,
    pub(crate) base: OnceCell<Option<Snapshot>>,
    /// Everything that changes state runs here, so that a shutdown can wait for it.
    pub(crate) tasks: TaskTracker,
    pub(crate) closing: CancellationToken,
    /// Cancelled before that, if the sandboxes are to be committed first.
    pub(crate) stopping: CancellationToken,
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
            remote: Remote::new(&home, &config),
            recent: Recent::default(),
            freeing: tokio::sync::Mutex::default(),
            compactor: Compactor::default(),
            uploads: Semaphore::new(UPLOADS),
            untidy: Notify::new(),
            store: Store::open(home.store_dir(), &home.database(), home.instance())?,
            network: Network::start(network).await?,
            metrics: Metrics::new(),
            keys: Keys::default(),
            builds: Builds::new(&config.builds),
            turns: Turns::new(),
            base: OnceCell::new(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
            stopping: CancellationToken::new(),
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
        self.sandboxes().get(id).cloned().ok_or_else(|| Error::NoSuchSandbox(id.to_owned()))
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

fn joined<T>(outcome: Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    outcome.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::ShuttingDown),
    })
}
