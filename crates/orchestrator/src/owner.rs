//! The task that owns one sandbox.
//!
//! It takes events one at a time, asks [`Lifecycle`] what follows, and makes that so. Nothing else
//! changes a sandbox, so requests that arrive at once need no locks to end in one consistent state.
//! Each change is saved first, then shown to readers, and only then is a VM ended.

mod end;
mod moving;
mod pause;
mod resume;
mod rollback;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use crate::admission::Seat;
use crate::cluster::claims;
use crate::error::{Error, Result, warn_if_failed};
use crate::handle::{Applied, Handle, Request, View};
use crate::instance::{IfServiceFails, Instance};
use crate::lifecycle::{Event, Lifecycle, Refused, State};
use crate::log::{self, LogEntry};
use crate::monitor::{self, Monitor};
use crate::node::Node;
use crate::sandbox::{Record, Sandbox};
use crate::store::Snapshot;
use crate::turn::Turn;
use crate::{fork_point, idle, publish};

/// How soon what nobody asked for, such as a pause at the deadline, is tried again after a failure.
const RETRY: Duration = Duration::from_secs(10);
/// Deadlines are by the wall clock, which may be stepped while a timer runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) struct Owner {
    node: Arc<Node>,
    record: Record,
    /// The snapshot that `record.head` names.
    head: Snapshot,
    /// There is one exactly while the sandbox runs.
    instance: Option<Instance>,
    /// Kept while it is idle, so that it can always be woken.
    seat: Option<Seat>,
    view: watch::Sender<View>,
    monitor: Arc<Monitor>,
    doomed: CancellationToken,
    retry_after: Instant,
    /// When and why its last start failed.
    failed_start: Option<(Instant, String)>,
    /// When to make sure that an adopted VM is not frozen, until that has worked.
    thaw_at: Option<Instant>,
    /// Whether it is being paused for a move to another node.
    is_moving: bool,
    ended: bool,
}

impl Owner {
    /// Starts a new sandbox from `snapshot`, or one that was lost. Its time counts from when it runs.
    ///
    /// The caller holds the record's durable snapshot until this returns.
    pub(crate) async fn create(
        node: &Arc<Node>,
        turn: Turn,
        record: Record,
        snapshot: Snapshot,
        if_failed: IfServiceFails,
        timeout: Duration,
        first_entry: LogEntry,
    ) -> Result<Sandbox> {
        let (instance, warning) =
            Instance::launch(node, turn, &snapshot, &record, if_failed).await?;
        let sandbox = Self::create_in(node, instance, record, timeout, first_entry).await?;
        if let Some(warning) = warning {
            log::note(node, &sandbox.id, warning).instrument(span_of(&sandbox.id)).await;
        }
        Ok(sandbox)
    }

    /// The same, in a VM whose guest has just been told who it is.
    pub(crate) async fn create_in(
        node: &Arc<Node>,
        instance: Instance,
        mut record: Record,
        timeout: Duration,
        first_entry: LogEntry,
    ) -> Result<Sandbox> {
        let snapshot = instance.origin.clone();
        let (lifecycle, now) = (&mut record.sandbox.lifecycle, Timestamp::now());
        let longest = node.config.max_lifetime.and_then(|age| now.checked_add(age).ok());
        lifecycle.end_of_life = lifecycle.end_of_life.or(longest);
        *lifecycle = lifecycle.run_for(timeout, now);
        record.place(&instance);
        let is_restored = record.sandbox.restores > 0;
        let _only_one = node.moves.lock(&record.sandbox.id).await;
        let saved = async {
            claims::enter(node, &mut record).await?;
            save(node, &record, is_restored).await
        };
        if let Err(error) = saved.await {
            instance.end(node).await;
            return Err(error);
        }
        let sandbox = record.sandbox.clone();
        if is_restored {
            let (monitor, key) = (Monitor::default(), &snapshot.guest.control_key);
            let skipped = monitor.skip_past(node, &sandbox.id, &instance.slot.link, key).await;
            warn_if_failed("find the log's place", skipped);
        }
        log::note(node, &sandbox.id, first_entry).instrument(span_of(&sandbox.id)).await;
        Self::spawn(node, record, snapshot, Some(instance), None);
        Ok(sandbox)
    }

    /// Takes over a sandbox from the last server, which may have died in the middle of a capture.
    pub(crate) fn adopt(
        node: &Arc<Node>,
        record: Record,
        head: Snapshot,
        instance: Option<Instance>,
    ) {
        Self::spawn(node, record, head, instance, Some(Instant::now()));
    }

    /// Gives a sandbox that is already saved an owner, and lists it.
    fn spawn(
        node: &Arc<Node>,
        record: Record,
        head: Snapshot,
        instance: Option<Instance>,
        thaw_at: Option<Instant>,
    ) {
        let (requests, inbox) = mpsc::channel(16);
        let (view, viewer) = watch::channel(view_of(&record, &head, instance.as_ref()));
        let (monitor, doomed) = (Arc::<Monitor>::default(), CancellationToken::new());
        // If this cannot be read, the sandbox is committed again.
        let epochs = node.store.database(|db| db.epochs(&record.sandbox.id)).ok().flatten();
        let published = Arc::new(epochs.unwrap_or_default().finished.into());
        let handle = Handle {
            requests,
            view: viewer,
            monitor: monitor.clone(),
            gate: Arc::default(),
            published,
            doomed: doomed.clone(),
        };
        if let Some(interval) = node.config.metrics_interval {
            node.in_background(monitor::watch(node.clone(), handle.clone(), interval));
        }
        node.in_background(idle::watch(node.clone(), handle.clone()));
        if instance.as_ref().is_some_and(|it| fork_point::is_pending(&record, &it.origin)) {
            node.in_background(fork_point::secure_soon(node.clone(), handle.clone()));
        }
        let follow = publish::follow(node.clone(), handle.clone());
        node.in_background(follow.instrument(
            tracing::error_span!(parent: None, "sandbox", sandbox_id = record.sandbox.id),
        ));
        node.sandboxes().insert(record.sandbox.id.clone(), handle);
        let owner = Self {
            node: node.clone(),
            seat: record.sandbox.lifecycle.is_idle().then(|| node.seats.occupy(head.machine)),
            record,
            head,
            instance,
            view,
            monitor,
            doomed,
            retry_after: Instant::now(),
            failed_start: None,
            thaw_at,
            is_moving: false,
            ended: false,
        };
        node.tasks.spawn(owner.run(inbox));
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<(Request, Span)>) {
        let id = self.record.sandbox.id.clone();
        while !self.ended {
            let lost = OptionFuture::from(self.instance.as_ref().map(Instance::lost));
            tokio::select! {
                biased;
                // The VM stays as it is, for the next server to adopt.
                () = self.node.closing.cancelled() => return,
                Some(()) = lost => Box::pin(self.bury()).instrument(span_of(&id)).await,
                Some(()) = OptionFuture::from(self.thaw_at.map(reached)) => {
                    self.thaw_adopted().instrument(span_of(&id)).await;
                }
                Some(()) = OptionFuture::from(self.next_tick().map(sleep_until)) => {
                    self.tick().instrument(span_of(&id)).await;
                }
                Some((request, cause)) = inbox.recv() => {
                    self.serve(request).instrument(cause.in_scope(|| span_of(&id))).await;
                }
            }
        }
    }

    /// A requester that has left does not need its answer.
    async fn serve(&mut self, request: Request) {
        match request {
            Request::Apply(event, reply) => _ = reply.send(self.apply(event).await),
            Request::Capture(purpose, reply) => _ = reply.send(self.capture(purpose).await),
            Request::RollBack(name, target, reply) => {
                _ = reply.send(self.roll_back(name, target).await)
            }
            Request::Anchor(name, durable, reply) => {
                _ = reply.send(self.anchor(name, durable).await)
            }
            Request::SetEgress(policy, reply) => _ = reply.send(self.set_egress(policy).await),
            Request::HandOver(why, reply) => _ = reply.send(Box::pin(self.hand_over(why)).await),
            Request::GiveUp(reply) => _ = reply.send(self.give_up().await),
            Request::Reclaim(reply) => _ = reply.send(self.reclaim().await),
        }
    }

    async fn tick(&mut self) {
        if let Err(error) = self.apply(Event::Tick).await {
            self.retry_after = Instant::now() + RETRY;
            let entry = LogEntry::lifecycle("cannot act on the deadline; trying again shortly");
            self.note(entry.with("error", error.with_causes()).warning()).await;
        }
    }

    async fn note(&self, entry: LogEntry) {
        log::note(&self.node, &self.record.sandbox.id, entry).await;
    }

    fn next_tick(&self) -> Option<Instant> {
        let left = self.record.sandbox.lifecycle.next_change()?.duration_since(Timestamp::now());
        let left = Duration::try_from(left).unwrap_or_default();
        Some((Instant::now() + left.min(LONGEST_SLEEP)).max(self.retry_after))
    }

    fn show(&self) {
        self.view.send_replace(view_of(&self.record, &self.head, self.instance.as_ref()));
    }

    async fn apply(&mut self, event: Event) -> Result<Applied> {
        let (node, before) = (Arc::clone(&self.node), self.record.sandbox.lifecycle);
        match self.after(event)? {
            None => node.metrics.operation("kill", self.end(before.reason(event))).await?,
            Some(next) if next == before => {}
            Some(next) => match (before.state, next.state) {
                (State::Running, State::Paused) => {
                    node.metrics.operation("pause", self.pause(event, next)).await?
                }
                (State::Paused, State::Running) => {
                    node.metrics.operation("resume", self.resume(event)).await?
                }
                // Only its guest can make its disk of use without its memory.
                (State::Paused, State::Paused) if before.saved != next.saved => {
                    node.metrics.operation("resume", self.resume(Event::Traffic)).await?;
                    self.show();
                    node.metrics.operation("pause", self.pause(event, next)).await?
                }
                _ => self.update(|record| record.sandbox.lifecycle = next).await?,
            },
        }
        self.seat.take_if(|_| self.ended || !self.record.sandbox.lifecycle.is_idle());
        self.show();
        Ok(Applied { was: before.apparent_state(), sandbox: self.record.sandbox.clone() })
    }

    fn after(&self, event: Event) -> Result<Option<Lifecycle>> {
        let sandbox = &self.record.sandbox;
        sandbox.lifecycle.after(event, Timestamp::now()).map_err(|Refused(state)| match state {
            State::Paused => Error::Paused(sandbox.id.clone()),
            State::Running => Error::Running(sandbox.id.clone()),
        })
    }

    /// Changes the record, if the change can be saved.
    async fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record);
        record.epoch += u64::from(record.placement.is_none());
        if record.is_publishable() && (self.record.is_publishable() || record.is_offered) {
            self.fence(&mut record).await?;
        } else if record.sandbox.egress != self.record.sandbox.egress
            || record.anchor != self.record.anchor
        {
            // Only a restore on another node reads these, and they must take effect here regardless.
            warn_if_failed(
                "update a sandbox's claim",
                claims::renew(&self.node, &mut record).await,
            );
        }
        // Or a power cut would undo a change to a paused sandbox, or pass off a lost one as paused.
        let lasts = self.record.placement.is_none() || record.durable != self.record.durable;
        save(&self.node, &record, lasts).await?;
        self.record = record;
        Ok(())
    }
}

async fn save(node: &Arc<Node>, record: &Record, durably: bool) -> Result<()> {
    let record = record.clone();
    let saved = node.blocking(move |node| {
        node.store.save(&record)?;
        if durably { node.store.sync_records() } else { Ok(()) }
    });
    node.metrics.step("record", saved).await
}

/// Unlike a timer, this is ready at once if the time has passed.
async fn reached(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

fn span_of(id: &str) -> Span {
    tracing::error_span!("sandbox", sandbox_id = id)
}

fn view_of(record: &Record, head: &Snapshot, instance: Option<&Instance>) -> View {
    View {
        sandbox: record.sandbox.clone(),
        link: instance.map(|instance| instance.slot.link.clone()),
        process: instance.map(|instance| instance.vm.process().clone()),
        control_key: head.guest.control_key.clone(),
        epoch: record.epoch,
        head: head.progress.clone(),
        origin: instance.map(|instance| instance.origin.id),
    }
}
