//! A node's public API. Most methods only pass the call on to the part of the node that does the work.
//!
//! This file has the node's own start and stop. The other methods are grouped by what they are about.

mod cluster;
mod history;
mod sandboxes;
mod snapshots;
mod templates;
mod volumes;
mod wiring;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use node_store::Home;
use prometheus_client::encoding::text::encode_registry;
use sandbox_model::{IncidentKind, Pause, Stage, State};
use vmm::{Engine, EngineInfo, Machine};

use self::wiring::Parts;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::idempotency::digest_of;

/// A stop gives up on the remaining commits if none has finished for this long.
const COMMITS_STALLED_AFTER: Duration = Duration::from_secs(60);

/// One node's sandboxes. Clones are handles on the same node.
///
/// Once an operation on a sandbox has begun, it runs to its end, even if the caller drops the future.
#[derive(Clone)]
pub struct Orchestrator(Arc<Parts>);

impl Orchestrator {
    /// The secrets in the repository, which sandboxes' network rules can use.
    pub fn secrets(&self) -> &secret_store::SecretStore {
        &self.0.secrets
    }

    /// Opens a node, and takes over the sandboxes that its home has. A storage process must be
    /// serving the home's [`run_dir`](Home::run_dir).
    pub async fn open(home: Home, engine: Arc<dyn Engine>, config: Config) -> Result<Self> {
        Ok(Self(Arc::new(Box::pin(Parts::open(home, engine, config)).await?)))
    }

    /// The home that this node has open.
    pub fn home(&self) -> &Home {
        &self.0.home
    }

    /// The id that distinguishes this node from all others.
    pub fn id(&self) -> &str {
        &self.0.store.node_id
    }

    /// The engine that starts this node's VMs.
    pub fn engine(&self) -> &EngineInfo {
        self.0.runtime.engines().main().info()
    }

    /// The largest size that a sandbox may ask for.
    pub fn largest(&self) -> Machine {
        self.0.creator.largest_machine
    }

    /// Builds the built-in template `base`, if it is missing or out of date. Creating a sandbox from `base` does the
    /// same, so this only saves the first sandbox the wait.
    pub async fn prepare(&self) -> Result<()> {
        self.run_to_end(
            |parts| async move { Ok(parts.builder.templates.base().get().await.map(drop)?) },
        )
        .await
    }

    /// Whether `base` is [prepared](Self::prepare), and the node is not shutting down.
    pub fn is_ready(&self) -> bool {
        self.0.builder.templates.base().is_ready() && !self.0.tasks.is_closing()
    }

    /// Fails if the repository is a shared folder that has been unmounted, or does not answer.
    pub async fn check_repository(&self) -> Result<()> {
        Ok(self.0.store.repository.check_mounted().await?)
    }

    /// Tells the node that its storage process has died and cannot be taken over, which ends every running sandbox.
    pub fn storage_died(&self) {
        self.0.runtime.storage().note_death();
    }

    /// Tells the node that a new storage process has taken over the exports of the last one.
    pub async fn storage_taken_over(&self) -> Result<()> {
        self.0.connect_storage().await
    }

    /// Tells the node that a new storage process has taken the dead one's place, and has none of its exports.
    pub async fn storage_restarted(&self) -> Result<()> {
        self.0.connect_storage().await?;
        self.0.runtime.storage().note_restart();
        Ok(())
    }

    /// Does `work` unless it succeeded under the idempotency `key` in the last 24 hours, and returns its outcome.
    ///
    /// `request` describes the work. If the key was used with a different `request`, the error is [`Error::KeyReused`].
    /// A call waits for an earlier one with its key that is still under way. Work that failed is done again. Work that
    /// a crash cut short is not repeated, and the error is then [`Error::OutcomeUnknown`].
    pub async fn once(
        &self,
        key: &str,
        request: &[u8],
        work: impl Future<Output = Result<String>> + Send + 'static,
    ) -> Result<String> {
        let key = key.to_owned();
        let digest = digest_of(request);
        let work = Box::pin(work);
        self.run_to_end(|parts| async move { parts.idempotency.run(key, digest, work).await }).await
    }

    /// Appends the node's metrics in the OpenMetrics text format, without the closing `# EOF`.
    pub fn write_metrics(&self, out: &mut String) {
        let Parts { gauges, registry, runtime, metrics, .. } = &*self.0;
        for (label, state) in [("running", State::Running), ("paused", State::Paused)] {
            gauges.set_sandboxes(label, registry.count(|sandbox| sandbox.lifecycle.state == state));
        }
        gauges.set_pools(
            runtime.spares().size(),
            runtime.standby_count(),
            runtime.lingering().size(),
        );
        encode_registry(out, metrics).expect("a string takes any text");
    }

    /// Finishes the operations under way and takes no more. The sandboxes run on, for whoever opens
    /// the home next.
    pub async fn close(&self) {
        self.0.tasks.closing().cancel();
        self.0.runtime.empty_pools();
        self.0.tasks.wait().await;
    }

    /// Returns once the node has begun to [close](Self::close).
    #[doc(hidden)]
    pub async fn until_closing(&self) {
        self.0.tasks.closing().cancelled().await;
    }

    /// See [`Config::longest_stall`](crate::Config::longest_stall).
    #[doc(hidden)]
    pub fn longest_stall(&self) -> Duration {
        self.0.longest_stall
    }

    /// Lets another process open the home of a node that is [closed](Self::close), while this process lives
    /// on. The [connections](Self::dial) to guests that are open go on working.
    #[doc(hidden)]
    pub async fn release_home(&self) -> Result<()> {
        self.0.runtime.stop_watching_firewall().await;
        self.0.store.close().await;
        Ok(self.0.home.unlock()?)
    }

    /// Pauses every sandbox and commits it to the repository, then ends the storage process and
    /// removes the node's network.
    ///
    /// If a sandbox cannot be paused, this fails, and leaves that sandbox, the storage process and the network running.
    /// If commits stall, the remaining sandboxes stay [durable](Stage::Durable), for the next server to commit.
    pub async fn stop(&self) -> Result<()> {
        let sandboxes = self.0.registry.all();
        for sandbox in sandboxes.iter().filter(|sandbox| sandbox.gate.has_open_requests()) {
            let message = "its node was stopped while a request was open";
            sandbox.incidents.add(IncidentKind::ServerDown, message).await;
        }
        let outcomes =
            join_all(sandboxes.iter().map(|sandbox| self.pause(&sandbox.id, Pause::default())))
                .await;
        self.wait_for_commits().await;
        self.close().await;
        for outcome in outcomes {
            match outcome {
                Err(error) if error.is_gone() || matches!(error, Error::Paused(_)) => {}
                other => other?,
            }
        }
        Ok(self.0.runtime.shut_down().await?)
    }

    async fn wait_for_commits(&self) {
        self.0.publisher.stop_delaying();
        let mut fewest_waiting = usize::MAX;
        let mut last_progress = Instant::now();
        while fewest_waiting > 0 && last_progress.elapsed() < COMMITS_STALLED_AFTER {
            let all = self.list().into_iter();
            let waiting = all
                .filter(|it| it.lifecycle.state == State::Paused && it.stage < Stage::Committed)
                .count();
            if waiting < fewest_waiting {
                fewest_waiting = waiting;
                last_progress = Instant::now();
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Runs `work` to its end, even if the caller stops waiting.
    async fn run_to_end<T, F>(&self, work: impl FnOnce(Arc<Parts>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.0.tasks.run_to_end(Box::pin(work(Arc::clone(&self.0)))).await
    }

    /// Like [`run_to_end`](Self::run_to_end), and records the time as the operation `name`.
    async fn operate<T, F>(
        &self,
        name: &'static str,
        work: impl FnOnce(Arc<Parts>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let timings = self.0.timings.clone();
        let work = Box::pin(work(Arc::clone(&self.0)));
        self.0.tasks.run_to_end(async move { timings.operation(name, work).await }).await
    }
}
