//! The way to a sandbox's owner, and what can be seen of the sandbox without waiting for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sandbox_net::Policy;
use snapshot_repo::{Name, SnapshotId};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;
use vmm::Process;

use crate::error::{Error, Result};
use crate::idle::Gate;
use crate::lifecycle::{Event, Scope, State};
use crate::link::Link;
use crate::monitor::Monitor;
use crate::node::Node;
use crate::sandbox::{Durable, Record, Sandbox};
use crate::store::{Progress, Snapshot, Stage};

/// What everybody but the owner has of a sandbox.
#[derive(Clone)]
pub(crate) struct Handle {
    /// Each comes with its requester's span, so that what it causes is logged under that.
    pub(crate) requests: mpsc::Sender<(Request, Span)>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) gate: Arc<Gate>,
    /// The last of its epochs that is in the repository.
    pub(crate) published: Arc<AtomicU64>,
    pub(crate) view: watch::Receiver<View>,
    /// Cancelled by a kill, so that it need not wait for a resume whose guest does not answer.
    pub(crate) doomed: CancellationToken,
}

#[derive(Clone)]
pub(crate) struct View {
    pub(crate) sandbox: Sandbox,
    pub(crate) link: Option<Link>,
    pub(crate) process: Option<Process>,
    pub(crate) control_key: String,
    pub(crate) epoch: u64,
    pub(crate) head: Progress,
    /// What its VM started from.
    pub(crate) origin: Option<SnapshotId>,
}

pub(crate) enum Request {
    Apply(Event, oneshot::Sender<Result<Applied>>),
    Capture(Purpose, oneshot::Sender<Result<Captured>>),
    RollBack(Name, Snapshot, oneshot::Sender<Result<()>>),
    Anchor(Option<Name>, Durable, oneshot::Sender<Result<()>>),
    SetEgress(Policy, oneshot::Sender<Result<()>>),
    HandOver(Move, oneshot::Sender<Result<()>>),
    GiveUp(oneshot::Sender<Result<()>>),
    Reclaim(oneshot::Sender<Result<()>>),
}

/// Why a sandbox goes to another node.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Move {
    /// It is to be resumed, and cannot be here.
    Resume,
    Drain,
    /// The same, though it has open requests.
    ForcedDrain,
}

/// What a capture of a sandbox that goes on is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Fork,
    Snapshot(Scope),
    Comparison,
}

/// A sandbox's record, with the two snapshots that it names: its head, and its durable one.
pub(crate) type Captured = (Record, Snapshot, Option<Snapshot>);

pub(crate) struct Applied {
    pub(crate) was: State,
    pub(crate) sandbox: Sandbox,
}

impl Handle {
    pub(crate) fn id(&self) -> String {
        self.view.borrow().sandbox.id.clone()
    }

    /// What a pause would free on the host, if it runs.
    pub(crate) fn private_memory(&self) -> Option<u64> {
        let process = self.view.borrow().process.clone();
        process.as_ref().map(Process::private_memory)
    }

    pub(crate) fn view(&self) -> View {
        let mut view = self.view.borrow().clone();
        view.sandbox.stage = match view.link {
            Some(_) => view.head.stage(),
            None if self.published.load(Ordering::Relaxed) == view.epoch => Stage::Committed,
            None => Stage::Durable,
        };
        view
    }

    pub(crate) async fn apply(&self, node: &Node, event: Event) -> Result<Applied> {
        self.ask(node, |reply| Request::Apply(event, reply)).await
    }

    /// The sandbox's present state, as a snapshot. A running sandbox goes on running.
    pub(crate) async fn capture(&self, node: &Node, purpose: Purpose) -> Result<Captured> {
        self.ask(node, |reply| Request::Capture(purpose, reply)).await
    }

    pub(crate) async fn roll_back(
        &self,
        node: &Node,
        name: Name,
        snapshot: Snapshot,
    ) -> Result<()> {
        self.ask(node, |reply| Request::RollBack(name, snapshot, reply)).await
    }

    /// The caller holds the snapshot until this returns.
    pub(crate) async fn anchor(
        &self,
        node: &Node,
        name: Option<Name>,
        durable: Durable,
    ) -> Result<()> {
        self.ask(node, |reply| Request::Anchor(name, durable, reply)).await
    }

    pub(crate) async fn hand_over(&self, node: &Node, why: Move) -> Result<()> {
        self.ask(node, |reply| Request::HandOver(why, reply)).await
    }

    pub(crate) async fn give_up(&self, node: &Node) -> Result<()> {
        self.ask(node, Request::GiveUp).await
    }

    pub(crate) async fn reclaim(&self, node: &Node) -> Result<()> {
        self.ask(node, Request::Reclaim).await
    }

    pub(crate) async fn set_egress(&self, node: &Node, policy: Policy) -> Result<()> {
        self.ask(node, |reply| Request::SetEgress(policy, reply)).await
    }

    async fn ask<T>(
        &self,
        node: &Node,
        request: impl FnOnce(oneshot::Sender<Result<T>>) -> Request,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        // If the owner has gone, the request is dropped, and `reply` with it.
        let _ = self.requests.send((request(reply), Span::current())).await;
        answer.await.unwrap_or_else(|_| match node.closing.is_cancelled() {
            true => Err(Error::ShuttingDown),
            false => Err(node.absence(&self.id())),
        })
    }
}
