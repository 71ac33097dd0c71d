//! What can be asked of a node about its living sandboxes.

use std::time::{Duration, Instant};

use envd_client::{Client, Output};
use envd_proto::net::ENVD_PORT;
use envd_proto::resume::Position;
use jiff::Timestamp;
use sandbox_model::{
    Event, IncidentKind, LogEntry, NewSandbox, Pause, Resume, Sandbox, SandboxId, State,
};
use sandbox_net::Policy;

use super::Orchestrator;
use crate::dial::{Connection, dial};
use crate::error::{Error, Result};
use crate::handle::{Applied, MoveReason, SandboxHandle};
use crate::monitor::Sample;
use crate::registry::Order;

/// The most children that one fork makes.
const MAX_CHILDREN: u32 = 100;
/// How long a wake waits for a new storage process.
const STORAGE_RESTART_TIMEOUT: Duration = Duration::from_secs(30);

impl Orchestrator {
    /// Starts a sandbox from a template or a snapshot.
    pub async fn create(&self, request: NewSandbox) -> Result<Sandbox> {
        request.check()?;
        self.operate("create", |parts| async move { parts.creator.create(request).await }).await
    }

    /// Starts `count` copies, from 1 to 100, of a sandbox as it is now, each running for `timeout`.
    ///
    /// Each child has an id and tokens of its own, and the parent's files, processes and settings. Each succeeds or
    /// fails by itself, but if there is room for none, the whole call fails. The parent stays as it was. In a cluster,
    /// the children that do not fit here start on other nodes.
    pub async fn fork(
        &self,
        id: &str,
        count: u32,
        timeout: Duration,
    ) -> Result<Vec<Result<Sandbox>>> {
        if !(1..=MAX_CHILDREN).contains(&count) {
            return Err(Error::Invalid(format!(
                "count must be from 1 to {MAX_CHILDREN}, not {count}"
            )));
        }
        let parent = self.0.registry.get(id).await?;
        self.operate(
            "fork",
            |parts| async move { parts.forker.fork(&parent, count, timeout).await },
        )
        .await
    }

    /// Looks up a running or paused sandbox, which never waits. For any other id, the error says whether the sandbox
    /// has ended, has moved or is unknown.
    pub async fn get(&self, id: &str) -> Result<Sandbox> {
        Ok(self.0.registry.get(id).await?.sandbox())
    }

    /// Returns the sandbox that has this access token.
    pub fn find_by_access_token(&self, token: &str) -> Option<Sandbox> {
        Some(self.0.registry.find_by_access_token(token)?.sandbox())
    }

    /// Returns some sandbox that is `wanted`, without copying the others.
    pub fn find(&self, wanted: impl Fn(&Sandbox) -> bool) -> Option<Sandbox> {
        // `wanted` may be slow, so it does not run under the registry's lock.
        self.0
            .registry
            .all()
            .iter()
            .find(|handle| handle.inspect(&wanted))
            .map(SandboxHandle::sandbox)
    }

    /// Returns every sandbox, in no particular order.
    pub fn list(&self) -> Vec<Sandbox> {
        self.0.registry.all().iter().map(SandboxHandle::sandbox).collect()
    }

    /// Returns up to `count` sandboxes that are `wanted`, and copies no others. To continue an earlier call, give the
    /// creation time and the id of its last sandbox as `last`.
    pub fn list_page(
        &self,
        order: Order,
        last: Option<(Timestamp, SandboxId)>,
        count: usize,
        wanted: impl Fn(&Sandbox) -> bool,
    ) -> Vec<Sandbox> {
        self.0
            .registry
            .page(order, last, count, wanted)
            .iter()
            .map(SandboxHandle::sandbox)
            .collect()
    }

    /// Returns the latest entries of a sandbox's log, oldest first, up to this moment or to the sandbox's end.
    pub async fn log(&self, id: &str) -> Result<Vec<LogEntry>> {
        match self.poll(id).await {
            Ok(_) | Err(Error::Ended { .. }) => Ok(self.0.store.logs.read(&id.into()).await?),
            Err(error) => Err(error),
        }
    }

    /// Returns what a sandbox has used since this node was opened, oldest first and up to this moment.
    pub async fn usage(&self, id: &str) -> Result<Vec<Sample>> {
        Ok(self.poll(id).await?.monitor.samples())
    }

    /// Saves a running sandbox durably, and ends its VM. If this fails, the sandbox runs on.
    pub async fn pause(&self, id: &str, how: Pause) -> Result<()> {
        self.apply(id, Event::Pause(how)).await.map(drop)
    }

    /// Runs a paused sandbox. If this fails, the sandbox stays paused. In a cluster, a sandbox that this node cannot
    /// run may move to another node: the error is then `Error::Moved`, and the call must be repeated there.
    pub async fn resume(&self, id: &str, how: Resume) -> Result<Sandbox> {
        Ok(self.apply(id, Event::Resume(how)).await?.sandbox)
    }

    /// Resumes a paused sandbox. If the sandbox runs already, this only makes sure that it has at least `how.timeout`
    /// left. Also returns the state that the sandbox was in.
    pub async fn connect(&self, id: &str, how: Resume) -> Result<(Sandbox, State)> {
        let Applied { sandbox, previous_state } = self.apply(id, Event::Connect(how)).await?;
        Ok((sandbox, previous_state))
    }

    /// Makes sure that a running sandbox has at least `timeout` left.
    pub async fn extend(&self, id: &str, timeout: Duration) -> Result<()> {
        self.apply(id, Event::Extend(timeout)).await.map(drop)
    }

    /// Moves a running sandbox's deadline to `timeout` from now.
    pub async fn set_timeout(&self, id: &str, timeout: Duration) -> Result<()> {
        self.apply(id, Event::SetTimeout(timeout)).await.map(drop)
    }

    /// Says for how long after its last pause a paused sandbox is kept. `None` means for ever.
    pub async fn set_retention(&self, id: &str, retention: Option<Duration>) -> Result<()> {
        self.apply(id, Event::SetRetention(retention)).await.map(drop)
    }

    /// Replaces the policy for a sandbox's outgoing traffic. The new policy applies at once.
    pub async fn set_egress(&self, id: &str, policy: Policy) -> Result<()> {
        policy.check().map_err(|error| Error::Invalid(error.to_string()))?;
        let sandbox = self.0.registry.get(id).await?;
        self.0.egress.check(&policy).await?;
        sandbox.set_egress(policy).await
    }

    /// Resumes a paused sandbox because a request for its guest is waiting. That is allowed if the sandbox has
    /// [`auto_resume`](NewSandbox::auto_resume), or if the node [paused it by itself](crate::AutoPause). Otherwise the
    /// error is `Error::Paused`. A running sandbox is left as it is.
    pub async fn wake(&self, id: &str) -> Result<()> {
        let sandbox = self.0.registry.get(id).await?;
        let outcome = self.wake_for_request(&sandbox).await;
        // A client that had its sandbox paused knows that it may find no room later.
        if let Err(error) = &outcome
            && let Some(pause) = sandbox.inspect(|it| it.lifecycle.auto_paused)
        {
            sandbox.incidents.note_refused_wake(pause, error).await;
        }
        outcome
    }

    /// Like [`wake`](Self::wake), for a caller that tries again by itself. So a refusal is no incident.
    #[doc(hidden)]
    pub async fn wake_to_resume_stream(&self, id: &str) -> Result<()> {
        let sandbox = self.0.registry.get(id).await?;
        self.wake_for_request(&sandbox).await.inspect_err(|_| sandbox.gate.note_deferral())
    }

    /// Notes the `position` at which a sandbox's pause broke a stream of `timeline`, so that a client which
    /// reconnects gets no output twice. Fails with [`Error::Running`] if the stream can go on after all.
    #[doc(hidden)]
    pub async fn note_broken_stream(
        &self,
        id: &str,
        timeline: u32,
        position: Position,
    ) -> Result<()> {
        self.0.registry.get(id).await?.note_broken_stream(timeline, position).await
    }

    async fn wake_for_request(&self, sandbox: &SandboxHandle) -> Result<()> {
        let _waiting = sandbox.gate.note_waiting();
        let start = Instant::now();
        loop {
            match self.apply(&sandbox.id, Event::Traffic).await {
                // The client does not know that its request starts a VM, and so would not retry.
                Err(error)
                    if error.is_storage_down() && start.elapsed() < STORAGE_RESTART_TIMEOUT =>
                {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Ends a sandbox, running or paused.
    pub async fn kill(&self, id: &str) -> Result<()> {
        let sandbox = self.0.registry.get(id).await?;
        self.run_to_end(|_| async move { sandbox.kill().await }).await
    }

    /// Ends a sandbox, and leaves the volumes that it is the writer of as they were before it.
    pub async fn kill_and_discard_writes(&self, id: &str) -> Result<()> {
        let sandbox = self.0.registry.get(id).await?;
        self.run_to_end(|_| async move { sandbox.kill_and_discard_writes().await }).await
    }

    /// Connects to a TCP port of a running sandbox. The caller must check the client's token: this checks none.
    pub async fn dial(&self, id: &str, port: u16) -> Result<Connection> {
        dial(&self.0.registry, id, port).await
    }

    /// Records that something outside this node has disturbed a sandbox. It does nothing if the sandbox is not here.
    #[doc(hidden)]
    pub async fn add_incident(&self, id: &str, kind: IncidentKind, message: &str) {
        if let Ok(sandbox) = self.0.registry.get(id).await {
            sandbox.incidents.add(kind, message).await;
        }
    }

    /// Runs `script` in a sandbox's login shell, and waits for it with no limit in time. The script may print up to
    /// 16 MiB. A paused sandbox is [woken](Self::wake) first, if it allows that. If the sandbox is paused before the
    /// script ends, the error is `Error::Paused`.
    pub async fn run(&self, id: &str, script: &str) -> Result<Output> {
        let connection = loop {
            match self.dial(id, ENVD_PORT).await {
                Err(Error::Paused(_)) => self.wake(id).await?,
                outcome => break outcome?,
            }
        };
        let token = self.get(id).await?.access_token;
        let run = async { Client::over(connection.stream).await?.run(&token, None, script).await };
        match connection.valve.carry(run).await {
            Some(output) => Ok(output.map_err(vm_runtime::Error::from)?),
            // The VM has ended. If the sandbox still exists, it was paused.
            None => Err(Error::Paused(self.get(id).await?.id)),
        }
    }

    /// Brings a sandbox's log and usage up to date.
    async fn poll(&self, id: &str) -> Result<SandboxHandle> {
        let sandbox = self.0.registry.get(id).await?;
        let poll = |_| async move {
            if let Some(vm) = sandbox.vm() {
                let cpus = sandbox.inspect(|it| it.machine.cpus);
                tokio::join!(
                    sandbox.monitor.poll(vm.as_ref(), cpus),
                    sandbox.incidents.check_storage(vm.as_ref())
                );
            }
            Ok(sandbox)
        };
        self.run_to_end(poll).await
    }

    /// Has a sandbox's actor apply `event`. If that needs a resume which this node cannot do, the sandbox moves to
    /// another node, and the error is [`Error::Moved`]. If no node takes the sandbox, the error is this node's refusal.
    async fn apply(&self, id: &str, event: Event) -> Result<Applied> {
        let sandbox = self.0.registry.get(id).await?;
        let refusal = match sandbox.apply(event).await {
            Err(error) if error.is_for_lack_of_room() || error.is_incompatible() => error,
            outcome => return outcome,
        };
        match sandbox.hand_over(MoveReason::Resume).await {
            Ok(()) | Err(Error::Moved(_)) => Err(Error::Moved(sandbox.id.clone())),
            // Another request has found room for the sandbox meanwhile.
            Err(Error::Running(_)) => sandbox.apply(event).await,
            Err(_) => Err(refusal),
        }
    }
}
