//! The way to a sandbox's [actor](crate::actor), and what can be seen of the sandbox without waiting for the actor.

use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use envd_proto::resume::Position;
use node_store::{Snapshot, StageWatch};
use node_tasks::lock;
use sandbox_model::{
    Event, Incident, IncidentKind, Reason, Record, RestorePoint, Sandbox, SandboxId, Scope, Stage,
    State, VolumeMount,
};
use sandbox_net::Policy;
use snapshot_repo::Name;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;
use vm_runtime::{StartingVm, VmHandle, VolumeToLoad};

use crate::error::{Error, Result};
use crate::gate::RequestGate;
use crate::incidents::Incidents;
use crate::monitor::Monitor;

/// How many requests can wait in an actor's inbox. Further senders wait for a place.
const INBOX_SIZE: usize = 16;

/// What every task but the actor has of a sandbox. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct SandboxHandle(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) id: SandboxId,
    pub(crate) monitor: Monitor,
    pub(crate) gate: Arc<RequestGate>,
    pub(crate) incidents: Incidents,
    pub(crate) starting_vm: StartingVm,
    /// The latest epoch (version) of the sandbox's record that is in the repository, or 0 if none is known.
    pub(crate) published_epoch: AtomicU64,
    /// Set by the actor when the sandbox stops living on this node.
    pub(crate) departure: OnceLock<Departure>,
    /// How many kills are under way that are to end the sandbox without its writes to volumes.
    discarding_kills: watch::Sender<usize>,
    /// Each request comes with its sender's span, so that what it causes is logged under that span.
    requests: mpsc::Sender<(Request, Span)>,
    view: watch::Receiver<View>,
    kill_requested: Mutex<CancellationToken>,
}

/// The actor's ends of a handle's two channels.
pub(crate) struct ActorChannels {
    pub(crate) inbox: mpsc::Receiver<(Request, Span)>,
    pub(crate) view: watch::Sender<View>,
}

/// The sandbox as of the actor's last finished step.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) sandbox: Sandbox,
    /// `Some` while the sandbox runs, and `None` while it is paused.
    pub(crate) vm: Option<Arc<dyn VmHandle>>,
    pub(crate) epoch: u64,
    pub(crate) head_stage: StageWatch,
}

/// Why a sandbox is no longer living on this node.
#[derive(Clone, Copy)]
pub(crate) enum Departure {
    Ended(Reason),
    Moved,
}

type Reply<T> = oneshot::Sender<Result<T>>;

/// What an actor can be asked. The method of [`SandboxHandle`] that sends each one describes it.
pub(crate) enum Request {
    Apply(Event, Reply<Applied>),
    Capture(Purpose, Reply<Captured>),
    RollBack(Name, Snapshot, Reply<()>),
    NoteRestorePoint(Option<Name>, RestorePoint, Reply<()>),
    NoteBrokenStream(u32, Position, Reply<()>),
    SetEgress(Policy, Reply<()>),
    Attach(VolumeMount, VolumeToLoad, Reply<()>),
    HandOver(MoveReason, Reply<()>),
    GiveUp(Reply<()>),
    RenewClaim(Reply<()>),
}

/// Why a sandbox is to go to another node.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MoveReason {
    /// It is to be resumed, and this node cannot do that.
    Resume,
    /// This node is being drained.
    Drain,
}

/// Why a sandbox is captured, other than to pause it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Fork,
    Snapshot(Scope),
    Comparison,
    /// A client reads or copies one of its volumes.
    VolumeRead,
}

/// A sandbox's state at one moment.
pub(crate) struct Captured {
    pub(crate) record: Record,
    /// The snapshot that holds this state. `record.head` is its id.
    pub(crate) head: Snapshot,
    /// Keeps the snapshot of the record's restore point from being freed, because a fork's children inherit that point.
    pub(crate) _restore_point: Option<Snapshot>,
}

/// The outcome of an [`Event`].
pub(crate) struct Applied {
    /// The state that clients saw before the event.
    pub(crate) previous_state: State,
    pub(crate) sandbox: Sandbox,
}

impl Deref for SandboxHandle {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// Methods that send the actor no request.
impl SandboxHandle {
    pub(crate) fn new(
        view: View,
        monitor: Monitor,
        gate: RequestGate,
        incidents: Incidents,
        published_epoch: u64,
    ) -> (Self, ActorChannels) {
        let id = view.sandbox.id.clone();
        let (requests, inbox) = mpsc::channel(INBOX_SIZE);
        let (view_sender, view) = watch::channel(view);
        let shared = Shared {
            id,
            monitor,
            gate: Arc::new(gate),
            incidents,
            starting_vm: StartingVm::default(),
            published_epoch: AtomicU64::new(published_epoch),
            departure: OnceLock::new(),
            discarding_kills: watch::Sender::new(0),
            requests,
            view,
            kill_requested: Mutex::default(),
        };
        (Self(Arc::new(shared)), ActorChannels { inbox, view: view_sender })
    }

    /// Returns a copy of the sandbox as clients see it.
    pub(crate) fn sandbox(&self) -> Sandbox {
        let view = self.view.borrow();
        let mut sandbox = view.sandbox.clone();
        sandbox.incidents = self.incidents_so_far();
        sandbox.stage = if view.vm.is_some() {
            view.head_stage.get()
        } else if self.published_epoch.load(Ordering::Relaxed) == view.epoch {
            Stage::Committed
        } else {
            Stage::Durable
        };
        sandbox
    }

    /// Returns its incidents, even those that have only just happened. A client may ask as soon as its request has
    /// failed, and so before any watcher has noticed.
    pub(crate) fn incidents_so_far(&self) -> Vec<Incident> {
        self.note_disturbed_requests();
        self.incidents.all()
    }

    /// Records an incident if a server has died or stood still with one of the sandbox's requests.
    pub(crate) fn note_disturbed_requests(&self) {
        if self.gate.take_crash() {
            let message = "a server died while it carried a request";
            self.incidents.add_without_waiting(IncidentKind::ServerCrash, message);
        }
        if self.gate.take_standstill() {
            let message = "the server stood still while it carried a request";
            self.incidents.add_without_waiting(IncidentKind::ServerStall, message);
        }
    }

    /// Looks at the sandbox without copying it. Its `stage` and its `incidents` are not up to date.
    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&Sandbox) -> T) -> T {
        look(&self.view.borrow().sandbox)
    }

    /// The sandbox's VM, if it runs.
    pub(crate) fn vm(&self) -> Option<Arc<dyn VmHandle>> {
        self.view.borrow().vm.clone()
    }

    /// Returns a receiver that sees each change. Its channel closes when the actor ends.
    pub(crate) fn watch(&self) -> watch::Receiver<View> {
        self.view.clone()
    }

    /// Waits until the sandbox has a VM that has not ended. Returns `None` once the actor has ended.
    pub(crate) async fn next_vm(&self) -> Option<Arc<dyn VmHandle>> {
        let is_running =
            |view: &View| view.vm.as_ref().is_some_and(|vm| !vm.ended().is_cancelled());
        let mut view = self.watch();
        view.has_changed().ok()?;
        view.wait_for(is_running).await.ok()?.vm.clone()
    }

    /// Whether both handles lead to the same actor. A restored sandbox has its old id and a new actor.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The token that a kill cancels, so that the kill need not wait behind a step whose guest does not answer.
    pub(crate) fn kill_requested(&self) -> CancellationToken {
        lock(&self.kill_requested).clone()
    }

    /// Whether a client is waiting for the sandbox to end without its writes to volumes.
    pub(crate) fn is_discard_requested(&self) -> bool {
        *self.discarding_kills.borrow() > 0
    }

    /// Waits until [`is_discard_requested`](Self::is_discard_requested).
    pub(crate) async fn discard_requested(&self) {
        let mut kills = self.discarding_kills.subscribe();
        kills.wait_for(|count| *count > 0).await.expect("the handle has the sender");
    }

    /// Call this after a kill has failed, so that later steps are not cancelled.
    pub(crate) fn reset_kill_request(&self) {
        *lock(&self.kill_requested) = CancellationToken::new();
    }
}

/// Methods that send the actor a request.
impl SandboxHandle {
    /// Applies an event to the sandbox's lifecycle, and pauses, resumes or ends its VM to match.
    pub(crate) async fn apply(&self, event: Event) -> Result<Applied> {
        self.ask(|reply| Request::Apply(event, reply)).await
    }

    /// Ends the sandbox, and cuts short any wait for its guest that is ahead of this request.
    pub(crate) async fn kill(&self) -> Result<()> {
        self.kill_requested().cancel();
        self.apply(Event::Kill).await.map(drop)
    }

    /// Like [`kill`](Self::kill), without a write-back. It must be awaited to its end. If it fails, a later end keeps the
    /// writes.
    pub(crate) async fn kill_and_discard_writes(&self) -> Result<()> {
        self.discarding_kills.send_modify(|count| *count += 1);
        let killed = self.kill().await;
        self.discarding_kills.send_modify(|count| *count -= 1);
        killed
    }

    /// Returns the sandbox's present state as a snapshot. A running sandbox goes on running.
    pub(crate) async fn capture(&self, purpose: Purpose) -> Result<Captured> {
        self.ask(|reply| Request::Capture(purpose, reply)).await
    }

    /// Gives the sandbox the state of the snapshot `name`.
    pub(crate) async fn roll_back(&self, name: Name, snapshot: Snapshot) -> Result<()> {
        self.ask(|reply| Request::RollBack(name, snapshot, reply)).await
    }

    /// Notes that a state which the sandbox once had is now durable. With a `name`, other nodes can find it too.
    /// The caller keeps the snapshot until this returns.
    pub(crate) async fn note_restore_point(
        &self,
        name: Option<Name>,
        point: RestorePoint,
    ) -> Result<()> {
        self.ask(|reply| Request::NoteRestorePoint(name, point, reply)).await
    }

    /// Notes the `position` at which the sandbox's pause broke a stream of `timeline`. Fails with
    /// [`Error::Running`] if the sandbox runs again, so that the stream can go on.
    pub(crate) async fn note_broken_stream(&self, timeline: u32, position: Position) -> Result<()> {
        self.ask(|reply| Request::NoteBrokenStream(timeline, position, reply)).await
    }

    /// Replaces the policy for the sandbox's outgoing traffic.
    pub(crate) async fn set_egress(&self, policy: Policy) -> Result<()> {
        self.ask(|reply| Request::SetEgress(policy, reply)).await
    }

    /// Mounts a volume in the running sandbox.
    pub(crate) async fn attach(&self, mount: VolumeMount, volume: VolumeToLoad) -> Result<()> {
        self.ask(|reply| Request::Attach(mount, volume, reply)).await
    }

    /// Moves the sandbox to another node.
    pub(crate) async fn hand_over(&self, reason: MoveReason) -> Result<()> {
        self.ask(|reply| Request::HandOver(reason, reply)).await
    }

    /// Drops the sandbox from this node, because another node has taken it.
    pub(crate) async fn give_up(&self) -> Result<()> {
        self.ask(Request::GiveUp).await
    }

    /// Writes this node's claim to own the sandbox again, after the cluster has lost that claim.
    pub(crate) async fn renew_claim(&self) -> Result<()> {
        self.ask(Request::RenewClaim).await
    }

    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If the actor has ended, the request is dropped, and `reply` with it.
        let _ = self.requests.send((request(reply), Span::current())).await;
        answer.await.unwrap_or_else(|_| {
            Err(match self.departure.get() {
                Some(&Departure::Ended(reason)) => {
                    Error::Ended { sandbox: self.id.clone(), reason }
                }
                Some(Departure::Moved) => Error::Moved(self.id.clone()),
                None => Error::ShuttingDown,
            })
        })
    }
}

/// The span under which everything about one sandbox is logged.
pub(crate) fn span_of(id: &SandboxId) -> Span {
    tracing::error_span!("sandbox", sandbox_id = id.as_str())
}
