//! The parts that all of a node's sandboxes share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::FutureExt;
use sandbox_net::Network;
use snapshot_repo::{Provenance, Repository};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use vmm::Engine;

use crate::error::{Error, Result, warn_if_failed};
use crate::handle::Handle;
use crate::metrics::Metrics;
use crate::once::Keys;
use crate::store::{self, Store};
use crate::turn::{Turn, Turns};
use crate::{Config, Home};

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) engine: Arc<dyn Engine>,
    pub(crate) provenance: Provenance,
    pub(crate) storage: storaged::Client,
    pub(crate) network: Network,
    pub(crate) repository: Repository,
    pub(crate) store: Store,
    pub(crate) metrics: Metrics,
    pub(crate) keys: Keys,
    turns: Turns,
    pub(crate) base_ready: OnceCell<()>,
    /// Everything that changes state runs here, so that a shutdown can wait for it.
    pub(crate) tasks: TaskTracker,
    pub(crate) closing: CancellationToken,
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
        let repository = config.repository.clone().unwrap_or_else(|| home.default_repository());
        Ok(Arc::new(Self {
            provenance: Provenance::of_this_host(engine.info().clone()),
            storage: storaged::Client::new(&home.run_dir()),
            repository: Repository::open(&repository)?,
            store: Store::open(home.store_dir(), &home.database())?,
            network: Network::start(network).await?,
            metrics: Metrics::new(),
            keys: Keys::default(),
            turns: Turns::new(),
            base_ready: OnceCell::new(),
            tasks: TaskTracker::new(),
            closing: CancellationToken::new(),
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

    /// Frees each snapshot once nothing keeps it, until the node closes.
    pub(crate) async fn collect_garbage(self: Arc<Self>) {
        loop {
            warn_if_failed("free unused snapshots", self.collect().await);
            if self.closing.run_until_cancelled(self.store.released.notified()).await.is_none() {
                return;
            }
        }
    }

    /// Keeps guests from filling the host's disk through their consoles, until the node closes.
    pub(crate) async fn trim_consoles(self: Arc<Self>) {
        let pause = || tokio::time::sleep(Duration::from_secs(10));
        while self.closing.run_until_cancelled(pause()).await.is_some() {
            let trim = |node: &Self| {
                let slots = node.home.slots_dir();
                let trimmed =
                    store::list(&slots)?.into_iter().map(|id| vmm::trim_console(&slots.join(id)));
                Ok(trimmed.fold(Ok(()), Result::and)?)
            };
            warn_if_failed("trim the consoles", self.blocking(trim).await);
        }
    }

    async fn collect(self: &Arc<Self>) -> Result<()> {
        for id in self.blocking(|node| node.store.collect(&node.repository)).await? {
            self.storage.remove(&id.to_string()).await?;
        }
        Ok(())
    }
}

fn joined<T>(outcome: Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    outcome.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::ShuttingDown),
    })
}
