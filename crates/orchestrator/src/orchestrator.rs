//! What can be asked of a node.

mod cluster;
mod endings;
mod snapshots;
mod templates;

use std::sync::Arc;
use std::time::{Duration, Instant};

use envd_client::{Client, Output};
use envd_proto::net::ENVD_PORT;
use futures_util::future::join_all;
use sandbox_net::Policy;
use tokio_util::sync::CancellationToken;
use vmm::{Engine, EngineInfo, Machine};

use crate::cluster::spill;
use crate::dial::{self, Connection};
use crate::error::{Error, Result};
use crate::handle::{Applied, Handle, Move, Purpose};
use crate::instance::IfServiceFails;
use crate::lifecycle::{Event, State};
use crate::log::LogEntry;
use crate::metrics::Census;
use crate::monitor::Sample;
use crate::node::Node;
use crate::options::{NewSandbox, Pause, Resume};
use crate::owner::Owner;
use crate::sandbox::{Record, Sandbox};
use crate::store::Stage;
use crate::{
    Config, Home, base, boot, build, limits, names, once, pool, pressure, random, recover, rounds,
    standby, tidy,
};

/// How long a stop waits for the next commit.
const STALL: Duration = Duration::from_secs(60);
/// How long a wake waits for a new storage process.
const STORAGE_RESTART: Duration = Duration::from_secs(30);

/// The most children that one fork makes.
const MAX_FORK: u32 = 100;

/// One node's sandboxes. Clones are handles on the same node.
///
/// An operation that has begun runs to its end, even if its future is dropped.
#[derive(Clone)]
pub struct Orchestrator {
    node: Arc<Node>,
}

impl Orchestrator {
    /// Opens a node, and takes over the sandboxes that its home has. A storage process must be
    /// serving the home's [`run_dir`](Home::run_dir).
    pub async fn open(home: Home, engine: Arc<dyn Engine>, config: Config) -> Result<Self> {
        let node = Node::open(home, engine, config).await?;
        node.connect_storage().await?;
        recover::recover(&node).await?;
        build::fail_abandoned(&node)?;
        tidy::start(&node);
        rounds::start(&node);
        node.in_background(pressure::relieve(Arc::clone(&node)));
        Ok(Self { node })
    }

    /// The home that it has open.
    pub fn home(&self) -> &Home {
        &self.node.home
    }

    /// Tells the node that its storage process has died, which ends every running sandbox.
    pub fn storage_died(&self) {
        self.node.storage_life().cancel();
    }

    /// Tells the node that another has taken its place.
    pub async fn storage_restarted(&self) -> Result<()> {
        self.node.connect_storage().await?;
        *self.node.storage_life() = CancellationToken::new();
        Ok(())
    }

    /// Builds the template `base`, if it is missing or out of date. Creating a sandbox from it does
    /// the same, so this only saves the first one the wait.
    pub async fn prepare(&self) -> Result<()> {
        let node = Arc::clone(&self.node);
        self.node.uninterrupted(async move { base::ensure(&node).await.map(drop) }).await
    }

    /// Whether `base` is [prepared](Orchestrator::prepare), and the node takes work.
    pub fn is_ready(&self) -> bool {
        self.node.base.initialized() && !self.node.closing.is_cancelled()
    }

    /// Fails if the repository is a shared folder that has been unmounted, or does not answer.
    pub async fn check_repository(&self) -> Result<()> {
        self.node.remote.check_mounted().await
    }

    /// The engine that starts this node's VMs.
    pub fn engine(&self) -> &EngineInfo {
        self.node.engine.info()
    }

    /// The id that tells this node from all others.
    pub fn id(&self) -> &str {
        &self.node.store.node_id
    }

    /// The largest size that a sandbox may ask for.
    pub fn largest(&self) -> Machine {
        self.node.config.largest
    }

    /// Starts a sandbox from a template or a snapshot.
    pub async fn create(&self, request: NewSandbox) -> Result<Sandbox> {
        request.check()?;
        self.operate("create", |node| async move {
            let (name, snapshot) = names::resolve(&node, &request.template).await?;
            node.builds.count_start(&name);
            let machine = request.size.applied_to(snapshot.machine, node.config.largest)?;
            let (timeout, entry) =
                (request.timeout, LogEntry::lifecycle("created").with("template", &name));
            let (reboot, mut record) = (request.reboot, Record::new(name, &snapshot, request));
            record.sandbox.id = random::sandbox_id(&node.store.node_id);
            limits::check_variables(&record.env_vars)?;
            let seat = node.admit(machine).await?;
            let origin = boot::origin(&node, &snapshot, machine, &record, reboot).await?;
            if origin.has_memory()
                && let Some(mut spare) = pool::take(&node, &origin, &record).await
            {
                spare.seat = Some(seat);
                return Owner::create_in(&node, spare, record, timeout, entry).await;
            }
            let (turn, if_failed) =
                (node.turn_for(seat).await?, IfServiceFails::for_copy_of(&snapshot));
            Owner::create(&node, turn, record, origin, if_failed, timeout, entry).await
        })
        .await
    }

    /// Starts `count` copies, from 1 to 100, of a sandbox as it is now, each running for `timeout`.
    ///
    /// Each has an id and tokens of its own, and the parent's files, processes and settings. Each
    /// succeeds or fails by itself, unless there is room for none. The parent stays as it was.
    /// In a cluster, those that do not fit here start on other nodes.
    pub async fn fork(
        &self,
        id: &str,
        count: u32,
        timeout: Duration,
    ) -> Result<Vec<Result<Sandbox>>> {
        if !(1..=MAX_FORK).contains(&count) {
            return Err(Error::Invalid(format!("count must be from 1 to {MAX_FORK}, not {count}")));
        }
        let parent = self.node.handle(id)?;
        self.operate("fork", |node| async move {
            let machine = parent.view().sandbox.machine;
            let first = match node.admit(machine).await {
                Err(error) if node.cluster().is_none() || !error.is_for_lack_of_room() => {
                    return Err(error);
                }
                first => first,
            };
            let mut seats = vec![first];
            for _ in 1..count {
                seats.push(node.admit(machine).await);
            }
            let (parent, snapshot, _durable) = parent.capture(&node, Purpose::Fork).await?;
            let snapshot = boot::fitted(&node, snapshot, parent.sandbox.machine, &parent).await?;
            let mut children = Vec::new();
            for seat in seats {
                let turn = async { node.turn_for(seat?).await }.await;
                let (shared, child, snapshot) =
                    (node.clone(), parent.child(&node.store.node_id), snapshot.clone());
                let entry = LogEntry::lifecycle("created").with("parent", &parent.sandbox.id);
                children.push(node.spawn(async move {
                    match turn {
                        Ok(turn) => {
                            Owner::create(
                                &shared,
                                turn,
                                child,
                                snapshot,
                                IfServiceFails::Warn,
                                timeout,
                                entry,
                            )
                            .await
                        }
                        Err(refusal) => {
                            spill::spill(&shared, child, snapshot, timeout, refusal).await
                        }
                    }
                }));
            }
            let mut children = join_all(children).await;
            match children.iter().all(|it| it.as_ref().is_err_and(Error::is_for_lack_of_room)) {
                true => children.swap_remove(0).map(|_| Vec::new()),
                false => Ok(children),
            }
        })
        .await
    }

    /// Does `work` unless it was done under `key` in the last 24 hours, and gives its outcome.
    ///
    /// `request` says what the work is, and must be the same each time. A call waits for an earlier
    /// one with its key that is still under way. Work that failed is done again.
    pub async fn once(
        &self,
        key: &str,
        request: &[u8],
        work: impl Future<Output = Result<String>> + Send + 'static,
    ) -> Result<String> {
        let once =
            once::once(self.node.clone(), key.to_owned(), once::digest(request), Box::pin(work));
        self.node.uninterrupted(once).await
    }

    /// Times an operation, which runs to its end even if the caller stops waiting.
    fn operate<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &'static str,
        work: impl FnOnce(Arc<Node>) -> F,
    ) -> impl Future<Output = Result<T>> {
        let (node, work) = (Arc::clone(&self.node), Box::pin(work(Arc::clone(&self.node))));
        self.node.uninterrupted(async move { node.metrics.operation(name, work).await })
    }

    /// Looks up a sandbox.
    pub fn get(&self, id: &str) -> Result<Sandbox> {
        Ok(self.node.handle(id)?.view().sandbox)
    }

    /// Some sandbox that is `wanted`, without copying the others.
    pub fn find(&self, wanted: impl Fn(&Sandbox) -> bool) -> Option<Sandbox> {
        let found =
            self.node.handles().into_iter().find(|handle| wanted(&handle.view.borrow().sandbox));
        found.map(|handle| handle.view().sandbox)
    }

    /// Every sandbox, in no particular order.
    pub fn list(&self) -> Vec<Sandbox> {
        self.node.sandboxes().values().map(|handle| handle.view().sandbox).collect()
    }

    /// The latest entries of a sandbox's log, oldest first and up to this moment or its end.
    pub async fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        let id = match self.polled(id).await {
            Err(Error::Ended { sandbox, .. }) => sandbox,
            polled => polled?.id(),
        };
        self.node.blocking(move |node| node.store.database(|db| db.log(&id))).await
    }

    /// What a sandbox has used since this node was opened, oldest first and up to this moment.
    pub async fn usage(&self, id: &str) -> Result<Vec<Sample>> {
        Ok(self.polled(id).await?.monitor.samples().clone())
    }

    async fn polled(&self, id: &str) -> Result<Handle> {
        let (node, sandbox) = (Arc::clone(&self.node), self.node.handle(id)?);
        let poll = async move {
            let view = sandbox.view();
            tokio::join!(
                sandbox.monitor.poll(&node, &view),
                sandbox.monitor.note_storage(&node, &view)
            );
            Ok(sandbox)
        };
        self.node.uninterrupted(poll).await
    }

    /// Appends the node's metrics in the OpenMetrics text format, without the closing `# EOF`.
    pub fn write_metrics(&self, out: &mut String) {
        let sandboxes = self.node.sandboxes();
        let running = sandboxes.values().filter(|it| it.view.borrow().link.is_some()).count();
        let paused = sandboxes.len() - running;
        drop(sandboxes);
        let (spares, standbys) = (self.node.pool.size(), self.node.standbys.size());
        let census = Census { running, paused, spares, standbys };
        self.node.metrics.write(out, census).expect("a string takes any text");
    }

    /// Saves a running sandbox durably, and ends its VM. If this fails, it runs on.
    pub async fn pause(&self, id: &str, how: Pause) -> Result<()> {
        self.apply(id, Event::Pause(how)).await.map(drop)
    }

    /// Runs a paused sandbox. If this fails, it stays paused.
    pub async fn resume(&self, id: &str, how: Resume) -> Result<Sandbox> {
        Ok(self.apply(id, Event::Resume(how)).await?.sandbox)
    }

    /// Resumes a sandbox, or if it runs, only makes sure that it has at least the timeout left. Also
    /// gives the state that it was in.
    pub async fn connect(&self, id: &str, how: Resume) -> Result<(Sandbox, State)> {
        let Applied { sandbox, was } = self.apply(id, Event::Connect(how)).await?;
        Ok((sandbox, was))
    }

    /// Makes sure that a running sandbox has at least `timeout` left.
    pub async fn extend(&self, id: &str, timeout: Duration) -> Result<()> {
        self.apply(id, Event::Extend(timeout)).await.map(drop)
    }

    /// Moves a running sandbox's deadline to `timeout` from now.
    pub async fn set_timeout(&self, id: &str, timeout: Duration) -> Result<()> {
        self.apply(id, Event::SetTimeout(timeout)).await.map(drop)
    }

    /// Says for how long after its last pause a paused sandbox is kept. `None` is for ever.
    pub async fn set_retention(&self, id: &str, retention: Option<Duration>) -> Result<()> {
        self.apply(id, Event::SetRetention(retention)).await.map(drop)
    }

    /// Replaces what a sandbox may reach, at once.
    pub async fn set_egress(&self, id: &str, policy: Policy) -> Result<()> {
        policy.check().map_err(|error| Error::Invalid(error.to_string()))?;
        self.node.handle(id)?.set_egress(&self.node, policy).await
    }

    /// Resumes a paused sandbox for the sake of a request, if it [allows](NewSandbox::auto_resume) that
    /// or only [rests](crate::Rest).
    pub async fn wake(&self, id: &str) -> Result<()> {
        let start = Instant::now();
        loop {
            match self.apply(id, Event::Traffic).await {
                // Its client does not know that it asks for a start, and would not ask again.
                Err(error) if error.is_storage_down() && start.elapsed() < STORAGE_RESTART => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Ends a sandbox, running or paused.
    pub async fn kill(&self, id: &str) -> Result<()> {
        let (node, sandbox) = (Arc::clone(&self.node), self.node.handle(id)?);
        let kill = async move {
            sandbox.doomed.cancel();
            sandbox.apply(&node, Event::End).await.map(drop)
        };
        self.node.uninterrupted(kill).await
    }

    async fn apply(&self, id: &str, event: Event) -> Result<Applied> {
        let (node, sandbox) = (&self.node, self.node.handle(id)?);
        match sandbox.apply(node, event).await {
            Err(error)
                if node.cluster().is_some()
                    && (error.is_for_lack_of_room() || matches!(error, Error::Incompatible(_))) =>
            {
                match sandbox.hand_over(node, Move::Resume).await {
                    Ok(()) | Err(Error::Moved(_)) => Err(Error::Moved(id.to_owned())),
                    // Another request has found room for it.
                    Err(Error::Running(_)) => sandbox.apply(node, event).await,
                    Err(_) => Err(error),
                }
            }
            outcome => outcome,
        }
    }

    /// Connects to a TCP port of a running sandbox. It checks no token.
    pub async fn dial(&self, id: &str, port: u16) -> Result<Connection> {
        dial::dial(&self.node, id, port).await
    }

    /// Runs `script` in a sandbox's login shell, and waits for it with no limit in time. It may print
    /// up to 16 MiB. A paused sandbox is [woken](Self::wake) first, if it allows that.
    pub async fn run(&self, id: &str, script: &str) -> Result<Output> {
        let connection = loop {
            match self.dial(id, ENVD_PORT).await {
                Err(Error::Paused(_)) => self.wake(id).await?,
                outcome => break outcome?,
            }
        };
        let token = self.get(id)?.access_token;
        let run = async { Client::over(connection.stream).await?.run(&token, None, script).await };
        match connection.valve.carry(run).await {
            Some(output) => Ok(output?),
            None => self.get(id).and(Err(Error::Paused(id.to_owned()))),
        }
    }

    /// Finishes the operations under way and takes no more. The sandboxes run on, for whoever opens
    /// the home next.
    pub async fn close(&self) {
        self.node.closing.cancel();
        pool::drain(&self.node, |_| true);
        standby::drain(&self.node);
        self.node.tasks.close();
        self.node.tasks.wait().await;
    }

    /// Pauses and commits every sandbox, then ends the storage process and removes the node's
    /// network. If one cannot be paused, it and those two are left running. If commits stall, the
    /// rest stay [durable](Stage::Durable) for the next server to commit.
    pub async fn stop(&self) -> Result<()> {
        let ids: Vec<_> = self.node.sandboxes().keys().cloned().collect();
        let paused = join_all(ids.iter().map(|id| self.pause(id, Pause::default()))).await;
        self.await_commits().await;
        self.close().await;
        paused.into_iter().try_for_each(|outcome| match outcome {
            Err(
                Error::Paused(_) | Error::Ended { .. } | Error::NoSuchSandbox(_) | Error::Moved(_),
            ) => Ok(()),
            other => other,
        })?;
        self.node.storage.shut_down().await?;
        Ok(self.node.network.shut_down().await?)
    }

    async fn await_commits(&self) {
        self.node.stopping.cancel();
        let is_waiting =
            |it: &&Sandbox| it.lifecycle.state == State::Paused && it.stage < Stage::Committed;
        let (mut fewest, mut since) = (usize::MAX, Instant::now());
        while fewest > 0 && since.elapsed() < STALL {
            let waiting = self.list().iter().filter(is_waiting).count();
            if waiting < fewest {
                (fewest, since) = (waiting, Instant::now());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
