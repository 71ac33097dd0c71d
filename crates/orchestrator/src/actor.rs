//! The task that owns one sandbox.
//!
//! The actor takes requests one at a time, asks [`Lifecycle::after`] which state follows, and brings the VM and
//! the stored record to that state. Nothing else changes a sandbox. So requests that arrive together need no
//! locks, and always end in one consistent state.
//!
//! Each change is first saved, then shown to readers, and only then is a VM ended. A step that fails leaves the
//! sandbox as it was.
//!
//! | File | Step |
//! |---|---|
//! | [`pause`] | From running to paused |
//! | [`resume`] | From paused to running |
//! | [`end`] | A kill, a deadline, or the loss of the VM |
//! | [`write_back`] | At the end, a writer's copies go into their volumes |
//! | [`capture`] | A snapshot for a fork, a name or a comparison |
//! | [`rollback`] | To the state of another snapshot |
//! | [`attach`] | One more volume |
//! | [`moving`] | To another node |

mod attach;
mod capture;
mod end;
mod moving;
mod pause;
mod resume;
mod rollback;
#[cfg(test)]
mod tests;
mod write_back;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use node_store::{Logs, Records, Snapshot, Snapshots, Transfers};
use node_tasks::{Tasks, Timings, warn_if_failed};
use sandbox_model::{Event, Lifecycle, LogEntry, Record, Refused, RestorePoint, SandboxId, State};
use sandbox_net::Policy;
use snapshot_repo::Name;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{Instrument, Span};
use vm_runtime::{LingeringVm, Remains, Runtime, Vm};
use vmm::Machine;

pub(crate) use self::resume::{IfServiceFails, check_service};
use crate::admission::{Admission, Reservation};
use crate::claims::Claims;
use crate::cluster::OtherNodes;
use crate::endings::Endings;
use crate::error::{Error, Result};
use crate::gate::RequestGate;
use crate::handle::{Applied, Request, SandboxHandle, View, span_of};
use crate::incidents::Incidents;
use crate::monitor::Monitor;
use crate::mounts::Mounter;
use crate::origins::Origins;
use crate::publisher::Publisher;
use crate::registry::Registry;

/// How soon a step that no client waits for, such as a pause at the deadline, is tried again after it failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Deadlines are in wall-clock time, and that clock may be stepped while a timer runs. So no timer is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const THAW_TIMEOUT: Duration = Duration::from_secs(5);

/// The parts of the node that actors call.
pub(crate) struct Dependencies {
    pub(crate) largest_machine: Machine,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) origins: Origins,
    pub(crate) mounter: Arc<Mounter>,
    pub(crate) endings: Endings,
    pub(crate) registry: Arc<Registry>,
    pub(crate) records: Records,
    pub(crate) logs: Logs,
    pub(crate) snapshots: Snapshots,
    pub(crate) transfers: Transfers,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) claims: Arc<dyn Claims>,
    pub(crate) other_nodes: Arc<dyn OtherNodes>,
    pub(crate) tasks: Tasks,
    pub(crate) timings: Timings,
}

/// A sandbox whose record is saved, and which is yet to get its actor.
pub(crate) struct Initial {
    pub(crate) record: Record,
    pub(crate) head: Snapshot,
    pub(crate) vm: Option<Box<dyn Vm>>,
    pub(crate) reservation: Option<Reservation>,
    pub(crate) monitor: Monitor,
    pub(crate) gate: RequestGate,
    /// The latest epoch (version) of the sandbox's record that is in the repository, or 0 if none is known.
    pub(crate) published_epoch: u64,
    /// Whether an earlier server may have died while the guest was frozen for a capture.
    pub(crate) may_be_frozen: bool,
    /// What is left of its VM, if that died while no server ran. The actor then only ends the sandbox.
    pub(crate) remains: Option<Remains>,
}

pub(crate) struct SandboxActor {
    deps: Arc<Dependencies>,
    handle: SandboxHandle,
    view: watch::Sender<View>,
    record: Record,
    /// The snapshot that `record.head` names: the sandbox's latest capture, or else what it started from. If it
    /// was given volumes at that start, this has those and the disk, without the memory.
    head: Snapshot,
    /// `Some` while the sandbox runs, and `None` while it is paused.
    vm: Option<Box<dyn Vm>>,
    /// While it is paused, the VM that it last ran in may be kept.
    lingering: Option<Box<dyn LingeringVm>>,
    /// Held while the sandbox runs, and also while it is paused for being idle, so that it can always be resumed.
    reservation: Option<Reservation>,
    /// No deadline is acted on before this time.
    retry_after: Instant,
    /// When and why the last attempt to resume failed.
    failed_start: Option<(Instant, String)>,
    /// When to try next to thaw an adopted VM, until that has worked.
    thaw_at: Option<Instant>,
    /// Whether the pause that is under way is for a move to another node.
    is_moving: bool,
    is_finished: bool,
}

impl SandboxActor {
    /// Starts a sandbox's actor, and adds the sandbox to the registry.
    pub(crate) fn spawn(deps: &Arc<Dependencies>, initial: Initial) -> SandboxHandle {
        let Initial {
            record,
            head,
            vm,
            reservation,
            monitor,
            gate,
            published_epoch,
            may_be_frozen,
            remains,
        } = initial;
        let incidents = Incidents::new(&record.sandbox, deps.logs.clone(), deps.tasks.clone());
        let (handle, channels) = SandboxHandle::new(
            view_of(&record, &head, vm.as_deref()),
            monitor,
            gate,
            incidents,
            published_epoch,
        );
        let actor = Self {
            deps: Arc::clone(deps),
            handle: handle.clone(),
            view: channels.view,
            record,
            head,
            vm,
            lingering: None,
            reservation,
            retry_after: Instant::now(),
            failed_start: None,
            thaw_at: may_be_frozen.then(Instant::now),
            is_moving: false,
            is_finished: false,
        };
        deps.registry.insert(&handle);
        deps.tasks.spawn(actor.run(channels.inbox, remains));
        handle
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<(Request, Span)>, remains: Option<Remains>) {
        let id = self.id();
        if let Some(remains) = remains {
            Box::pin(self.record_loss(remains)).instrument(span_of(&id)).await;
        }
        while !self.is_finished {
            let lost = OptionFuture::from(self.vm.as_ref().map(|vm| vm.lost()));
            tokio::select! {
                biased;
                () = self.handle.incidents.added.notified() => self.save_incidents().instrument(span_of(&id)).await,
                () = self.deps.tasks.closing().cancelled() => break,
                Some(()) = lost => Box::pin(self.record_exit()).instrument(span_of(&id)).await,
                Some(()) = OptionFuture::from(self.thaw_at.map(reached)) => {
                    self.thaw_adopted_vm().instrument(span_of(&id)).await;
                }
                Some(()) = OptionFuture::from(self.next_tick().map(sleep_until)) => {
                    self.tick().instrument(span_of(&id)).await;
                }
                Some((request, senders_span)) = inbox.recv() => {
                    self.serve(request).instrument(senders_span.in_scope(|| span_of(&id))).await;
                }
            }
        }
        // The VM stays as it is, for the next server to adopt.
        if let Some(vm) = self.vm {
            vm.leave().await;
        }
    }

    async fn save_incidents(&mut self) {
        // If this fails, they are saved with the next change.
        warn_if_failed("save an incident", self.update(|_| {}).await);
        self.show();
    }

    /// Carries out a request and answers it. If the requester no longer waits, the answer is dropped.
    async fn serve(&mut self, request: Request) {
        match request {
            Request::Apply(event, reply) => _ = reply.send(self.apply(event).await),
            Request::Capture(purpose, reply) => _ = reply.send(self.capture(purpose).await),
            Request::RollBack(name, target, reply) => {
                _ = reply.send(self.roll_back(name, target).await)
            }
            Request::NoteRestorePoint(name, point, reply) => {
                _ = reply.send(self.note_restore_point(name, point).await)
            }
            Request::NoteBrokenStream(timeline, position, reply) => {
                _ = reply.send(self.note_broken_stream(timeline, position).await)
            }
            Request::SetEgress(policy, reply) => _ = reply.send(self.set_egress(policy).await),
            Request::Attach(mount, volume, reply) => {
                _ = reply.send(Box::pin(self.attach(mount, volume)).await)
            }
            Request::HandOver(reason, reply) => {
                _ = reply.send(Box::pin(self.hand_over(reason)).await)
            }
            Request::GiveUp(reply) => _ = reply.send(self.give_up().await),
            Request::RenewClaim(reply) => _ = reply.send(self.renew_lost_claim().await),
        }
    }

    async fn apply(&mut self, event: Event) -> Result<Applied> {
        let timings = self.deps.timings.clone();
        let before = self.record.sandbox.lifecycle;
        match self.lifecycle_after(event)? {
            None => timings.operation("kill", self.end(before.end_reason(event))).await?,
            Some(next) if next == before => {}
            Some(next) => match (before.state, next.state) {
                (State::Running, State::Paused) => {
                    timings.operation("pause", self.pause(event, next)).await?
                }
                (State::Paused, State::Running) => {
                    timings.operation("resume", self.resume(event)).await?
                }
                // A sandbox that was paused for idleness now gets a disk-only pause. That needs a flush by the guest,
                // so the sandbox is resumed first.
                (State::Paused, State::Paused) if before.saved != next.saved => {
                    timings.operation("resume", self.resume(Event::Traffic)).await?;
                    self.show();
                    timings.operation("pause", self.pause(event, next)).await?;
                }
                _ => self.update(|record| record.sandbox.lifecycle = next).await?,
            },
        }
        if self.vm.is_none() && !self.record.sandbox.lifecycle.is_idle() {
            self.reservation = None;
        }
        self.show();
        Ok(Applied {
            previous_state: before.apparent_state(),
            sandbox: self.current_record().sandbox,
        })
    }

    fn lifecycle_after(&self, event: Event) -> Result<Option<Lifecycle>> {
        self.record.sandbox.lifecycle.after(event, Timestamp::now()).map_err(|Refused(state)| {
            if state == State::Paused {
                Error::Paused(self.id())
            } else {
                Error::Running(self.id())
            }
        })
    }

    fn next_tick(&self) -> Option<Instant> {
        let time_left =
            self.record.sandbox.lifecycle.next_change()?.duration_since(Timestamp::now());
        let time_left = Duration::try_from(time_left).unwrap_or_default();
        Some((Instant::now() + time_left.min(LONGEST_SLEEP)).max(self.retry_after))
    }

    async fn tick(&mut self) {
        if let Err(error) = self.apply(Event::Tick).await {
            self.retry_after = Instant::now() + RETRY_INTERVAL;
            let entry = LogEntry::lifecycle("cannot act on the deadline; trying again shortly");
            self.log(entry.with("error", error.with_causes()).warning()).await;
        }
    }

    /// Thaws a VM that an earlier server may have left frozen. The actor does this, and not the server's start, so that
    /// a hung VMM holds up only its own sandbox.
    async fn thaw_adopted_vm(&mut self) {
        self.thaw_at = None;
        let Some(vm) = &mut self.vm else { return };
        let thawed = self
            .handle
            .kill_requested()
            .run_until_cancelled(timeout(THAW_TIMEOUT, vm.thaw()))
            .await;
        if let Some(Ok(Ok(()))) = thawed {
            // The guest may have been frozen for as long as there was no server.
            let vm = vm.handle();
            self.deps.tasks.spawn_until_closing(async move {
                vm.ended().run_until_cancelled(vm.correct_clock()).await;
            });
        } else {
            self.thaw_at = Some(Instant::now() + RETRY_INTERVAL);
            tracing::warn!("its VMM does not answer");
        }
    }

    async fn note_restore_point(&mut self, name: Option<Name>, point: RestorePoint) -> Result<()> {
        // A paused sandbox's restore point is its pause, which is later than any state that it had while it ran.
        let has_later_one = self.vm.is_none()
            || self.record.restore_point.is_some_and(|it| it.as_of >= point.as_of);
        if has_later_one {
            return Ok(());
        }
        let change = |record: &mut Record| {
            record.restore_point = Some(point);
            if let Some(name) = name {
                record.named_restore_point = Some((name, point));
            }
        };
        self.update(change).await
    }

    /// Enforces the policy, and then saves it. If the server dies between the two, the next server enforces the
    /// old policy again.
    async fn set_egress(&mut self, policy: Policy) -> Result<()> {
        crate::egress::check_guest(&policy, &self.head.guest)?;
        self.enforce_egress(&policy).await?;
        if let Err(error) = self.update(|record| record.sandbox.egress = policy).await {
            warn_if_failed(
                "restore the network policy",
                self.enforce_egress(&self.record.sandbox.egress).await,
            );
            return Err(error);
        }
        self.show();
        let policy = &self.record.sandbox.egress;
        let entry = LogEntry::lifecycle("network policy changed")
            .with("internet", if policy.denies_by_default() { "closed" } else { "open" })
            .with("rules", if policy.rules.is_empty() { "no" } else { "yes" });
        self.log(entry).await;
        Ok(())
    }

    async fn enforce_egress(&self, policy: &Policy) -> Result<()> {
        let Some(vm) = &self.vm else { return Ok(()) };
        Ok(vm.set_egress(policy).await?)
    }
}

/// Helpers that the operations in the submodules share.
impl SandboxActor {
    fn id(&self) -> SandboxId {
        self.handle.id.clone()
    }

    /// A copy of the record, with the incidents that are not saved yet.
    fn current_record(&self) -> Record {
        let mut record = self.record.clone();
        record.sandbox.incidents = self.handle.incidents_so_far();
        record
    }

    /// Changes the record and saves it. In a cluster, this may first renew the sandbox's claim. On an error the record
    /// is unchanged, but if another node has taken the sandbox, this node has given it up.
    async fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.current_record();
        change(&mut record);
        if record.placement.is_none() {
            record.epoch += 1;
        }
        let changes_what_claim_has = record.sandbox.egress != self.record.sandbox.egress
            || record.sandbox.volumes != self.record.sandbox.volumes
            || record.named_restore_point != self.record.named_restore_point;
        if record.is_publishable() && (self.record.is_publishable() || record.is_offered) {
            // Another node may have taken the paused sandbox from the repository.
            self.renew_claim(&mut record).await?;
        } else if changes_what_claim_has {
            // The claim's copy of the record is needed only if this node is lost, so a failure
            // does not stop the change.
            warn_if_failed("update a sandbox's claim", self.deps.claims.renew(&mut record).await);
        }
        // Without a sync, a power cut could undo a change to a paused sandbox, or make a sandbox that has been resumed
        // look as if it were still paused.
        let needs_sync =
            self.record.placement.is_none() || record.restore_point != self.record.restore_point;
        save(&self.deps, &record, needs_sync).await?;
        self.record = record;
        Ok(())
    }

    /// Lets readers see the present state.
    fn show(&self) {
        self.view.send_replace(view_of(&self.record, &self.head, self.vm.as_deref()));
    }

    async fn log(&self, entry: LogEntry) {
        self.deps.logs.add(&self.handle.id, entry).await;
    }

    /// Takes the guest's latest events into the log. Returns whether the guest answered.
    async fn poll_guest(&self) -> bool {
        let poll = async {
            let Some(vm) = &self.vm else { return false };
            self.handle.monitor.poll(vm.handle().as_ref(), self.record.sandbox.machine.cpus).await
        };
        self.deps.timings.step("check", poll).await
    }

    /// Awaits `wait`, but fails with `NoSuchSandbox` as soon as a client asks to kill the sandbox.
    async fn unless_killed<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let outcome = self.handle.kill_requested().run_until_cancelled(wait).await;
        outcome.ok_or_else(|| Error::NoSuchSandbox(self.id()))
    }
}

/// Saves a record. With `needs_sync`, it also survives a power cut.
pub(crate) async fn save(deps: &Dependencies, record: &Record, needs_sync: bool) -> Result<()> {
    let save = async {
        deps.records.save(record.clone()).await?;
        if needs_sync { deps.records.sync().await } else { Ok(()) }
    };
    Ok(deps.timings.step("record", save).await?)
}

/// Waits until `time`. Unlike a timer, this is ready at its first poll if `time` has passed.
async fn reached(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

fn view_of(record: &Record, head: &Snapshot, vm: Option<&dyn Vm>) -> View {
    View {
        sandbox: record.sandbox.clone(),
        vm: vm.map(Vm::handle),
        epoch: record.epoch,
        head_stage: head.stage.clone(),
    }
}
