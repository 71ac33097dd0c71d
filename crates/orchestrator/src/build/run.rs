//! One run of a plan, for all the builds that have it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use envd_proto::build::Task;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use snapshot_repo::{Guest, Manifest};

use super::journal::Journal;
use super::plan::{Files, Operation, Plan, Planned, Root, Stage, kind_of};
use super::record::{At, BASE, FINALIZE, Failure, plainly};
use super::steps::{self, Key};
use super::workshop::{Mode, Workshop};
use super::{lock, operations};
use crate::error::Result;
use crate::node::Node;
use crate::options::NewSandbox;
use crate::sandbox::Record;
use crate::store::Snapshot;
use crate::{boot, random};

#[derive(Clone)]
pub(super) struct Made {
    pub(super) template: Snapshot,
    /// The keys of what it was made of.
    pub(super) steps: Vec<String>,
}

type Outcome = BoxFuture<'static, Result<Made, Failure>>;

type Handles = (WeakShared<Outcome>, Weak<Journal>);

/// The runs under way, by their last key and whether they are forced.
#[derive(Default)]
pub(super) struct Runs(Mutex<HashMap<(Key, bool), Handles>>);

/// Joins the run of `plan`, or starts it. A run ends early once nobody waits for it.
pub(super) async fn share(
    node: &Arc<Node>,
    plan: Plan,
    journal: &Arc<Journal>,
) -> Result<Made, Failure> {
    let outcome = {
        let (mut runs, key) = (lock(&node.builds.runs.0), (plan.key, plan.stage.is_forced));
        runs.retain(|_, (_, journal)| journal.strong_count() > 0);
        match runs.get(&key).and_then(|(outcome, journal)| outcome.upgrade().zip(journal.upgrade()))
        {
            Some((outcome, leader)) => {
                journal.info(BASE, "Joining an identical build");
                leader.lead(journal);
                outcome
            }
            None => {
                let run = Run {
                    node: Arc::clone(node),
                    plan,
                    journal: Arc::default(),
                    made: Mutex::default(),
                };
                run.journal.lead(journal);
                let leader = Arc::downgrade(&run.journal);
                let outcome = run.complete().boxed().shared();
                runs.extend(outcome.downgrade().map(|outcome| (key, (outcome, leader))));
                outcome
            }
        }
    };
    outcome.await
}

pub(super) struct Run {
    pub(super) node: Arc<Node>,
    pub(super) plan: Plan,
    pub(super) journal: Arc<Journal>,
    made: Mutex<HashMap<Key, Snapshot>>,
}

/// A disk, and how commands run on it.
pub(super) struct State {
    pub(super) disk: Snapshot,
    pub(super) guest: Guest,
}

impl Run {
    async fn complete(self) -> Result<Made, Failure> {
        let (node, Plan { stage, key, .. }) = (&self.node, &self.plan);
        let template = match self.cached(*key, stage.is_forced).await.at(BASE)? {
            Some(template) => {
                self.journal.info(FINALIZE, "Nothing has changed: the template is cached");
                template
            }
            None => self.work().await?,
        };
        let mut keys = vec![*key, self.blank_key(template.disk_size)];
        stage.keys(&mut keys);
        for key in &keys {
            let made = lock(&self.made).get(key).cloned();
            if let Some(snapshot) = made.or_else(|| node.builds.steps.get(*key)) {
                steps::commit(node, *key, snapshot).await.at(FINALIZE)?;
            }
        }
        let mut steps = Vec::from_iter(keys.into_iter().map(Key::hex));
        steps.sort();
        steps.dedup();
        Ok(Made { template, steps })
    }

    async fn work(&self) -> Result<Snapshot, Failure> {
        let (room, limit) = (&self.node.builds.room, self.node.config.builds.timeout);
        if room.available_permits() == 0 {
            self.journal.info(BASE, "Waiting for other builds to finish");
        }
        let _turn = room.acquire().await.expect("it is never closed");
        self.journal.begin_work();
        let work = async {
            let template = self.finish(self.stage(&self.plan.stage).await?).await.at(FINALIZE)?;
            Ok(self.keep(self.plan.key, template))
        };
        tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
            let message = format!(
                "the build took longer than the limit of {} s (timeout_seconds)",
                limit.as_secs()
            );
            Err(Failure::new(&self.journal.last_step(), message))
        })
    }

    /// What this run has made counts even if it is forced.
    pub(super) async fn cached(&self, key: Key, is_forced: bool) -> Result<Option<Snapshot>> {
        let made = lock(&self.made).get(&key).cloned();
        if made.is_some() || is_forced { Ok(made) } else { steps::look_up(&self.node, key).await }
    }

    pub(super) fn keep(&self, key: Key, snapshot: Snapshot) -> Snapshot {
        self.node.builds.steps.put(key, &snapshot);
        lock(&self.made).insert(key, snapshot.clone());
        snapshot
    }

    /// A manifest with today's kernel, and no layers yet.
    pub(super) fn manifest(&self, disk_size: u64) -> Manifest {
        Manifest::new(
            self.plan.machine,
            disk_size,
            self.plan.guest.clone(),
            self.node.provenance.clone(),
        )
    }

    fn blank_key(&self, disk_size: u64) -> Key {
        Key::of(("blank", kind_of(&self.node, &self.plan.guest, self.plan.machine), disk_size))
    }

    pub(super) async fn workshop(&self, disk: &Snapshot, mode: Mode) -> Result<Workshop> {
        let key = self.blank_key(disk.disk_size);
        let only_one = self.node.builds.locks.lock(&key.hex()).await;
        let blank = match self.cached(key, false).await? {
            Some(blank) => blank,
            None => {
                let mut manifest = self.manifest(disk.disk_size);
                manifest.guest.control_key = random::secret();
                let empty =
                    self.node.blocking(|node| node.store.add(manifest, &node.store.dir)).await?;
                let booted = Workshop::open(&self.node, &empty, &empty, Mode::Blank).await?;
                self.keep(key, booted.capture(empty.guest.clone()).await?)
            }
        };
        drop(only_one);
        Workshop::open(&self.node, &blank, disk, mode).await
    }

    /// A workshop in which the folder of `state` exists.
    pub(super) async fn enter(&self, state: &State) -> Result<Workshop> {
        let workshop = self.workshop(&state.disk, Mode::Working).await?;
        if let Some(folder) = &state.guest.workdir {
            workshop.agent.task(Task::MakeFolder(folder.clone())).await?;
        }
        Ok(workshop)
    }

    fn stage<'a>(&'a self, stage: &'a Stage) -> BoxFuture<'a, Result<State, Failure>> {
        let work = async {
            let (mut state, done) = self.resume(stage).await.at(BASE)?;
            let (cached, rest) = stage.steps.split_at(done);
            cached.iter().for_each(|step| self.announce(step, " (cached)"));
            let mut workshop = None;
            for step in rest {
                self.step(step, &mut state, &mut workshop).await?;
            }
            Ok(state)
        };
        work.boxed()
    }

    /// The last state of `stage` that there is already, and how many steps lead to it.
    async fn resume(&self, stage: &Stage) -> Result<(State, usize)> {
        for (index, step) in
            stage.steps.iter().enumerate().rev().filter(|(_, it)| it.operation.needs_guest())
        {
            if let Some(disk) = self.cached(step.key, step.is_forced).await? {
                return Ok((self.state_of(disk), index + 1));
            }
        }
        let state = match &stage.root {
            Root::Template(name, parent) => {
                let record = Record::new(name.clone(), parent, NewSandbox::new(name.to_string()));
                let disk = boot::flushed(&self.node, parent.clone(), &record, boot::Loss::Refused);
                let mut state = self.state_of(disk.await?);
                state.guest.built_env_vars =
                    Some(super::push::public_variables(&self.node, name, parent).await?);
                state
            }
            Root::Image(source) => {
                let mut state = self.state_of(self.convert(source).await?);
                let size = state.disk.disk_size >> 20;
                if self.plan.disk_mib.is_some_and(|mib| u64::from(mib) != size) {
                    let message = format!(
                        "this overlaybd image has a disk of {size} MiB, which cannot be changed"
                    );
                    return Err(crate::Error::Invalid(message));
                }
                state.guest.image_layers = state.disk.disk.len();
                source.configure(&mut state.guest);
                state
            }
        };
        Ok((state, 0))
    }

    fn state_of(&self, disk: Snapshot) -> State {
        let (mut guest, today) = (disk.guest.clone(), self.plan.guest.clone());
        (guest.kernel, guest.envd_version, guest.assets) =
            (today.kernel, today.envd_version, today.assets);
        State { disk, guest }
    }

    fn announce(&self, Planned { label, title, operation, .. }: &Planned, remark: &str) {
        match operation {
            Operation::Notice(text) => {
                self.journal.warn(label, format!("Step {label}: {title}: {text}"))
            }
            _ if label == BASE => self.journal.info(label, format!("{title}{remark}")),
            _ => self.journal.info(label, format!("Step {label}: {title}{remark}")),
        }
    }

    async fn step(
        &self,
        step: &Planned,
        state: &mut State,
        workshop: &mut Option<Workshop>,
    ) -> Result<(), Failure> {
        let other = match &step.operation {
            Operation::Copy { files: Files::Stage(other, _), .. } => Some(self.stage(other).await?),
            _ => None,
        };
        self.announce(step, "");
        let work = async {
            if !step.operation.needs_guest() {
                return operations::apply(self, step, &mut state.guest, None, None).await;
            }
            let workshop = match workshop {
                Some(open) => open,
                none => none.insert(self.enter(state).await?),
            };
            let user = if let Operation::Run { user, .. } = &step.operation {
                user.as_ref()
            } else {
                None
            };
            workshop.act_as(&state.guest, user).await?;
            operations::apply(self, step, &mut state.guest, Some(workshop), other).await?;
            state.disk = self.keep(step.key, workshop.seal(state.guest.clone()).await?);
            Ok(())
        };
        let Planned { label, title, .. } = step;
        work.await.map_err(|error| {
            Failure::new(label, format!("step {label} ({title}) failed: {}", plainly(error)))
        })
    }
}
