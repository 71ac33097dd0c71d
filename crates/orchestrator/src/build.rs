//! Makes templates, of images and of steps.
//!
//! 1. [`plan`] turns a recipe into a list of operations, each with a *key*: a digest of all that
//!    leads up to it. This boots nothing.
//! 2. A [`run`] starts after the last key that is [cached](steps), and does the rest in a
//!    [`workshop`]. Builds with the same last key share one run.
//! 3. Only when all has succeeded are the steps committed, and the names given.
//!
//! This file has a build's own life, from its request to its end.

mod agent;
mod context;
mod convert;
mod finish;
mod journal;
mod operations;
mod pipe;
mod plan;
mod push;
mod recipe;
mod record;
mod run;
mod scrub;
mod source;
mod startup;
mod steps;
mod uploads;
mod workshop;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use snapshot_repo::{Built, Name};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use uuid::Uuid;

pub use self::journal::BuildEntry;
use self::journal::Journal;
pub(crate) use self::push::push;
pub use self::recipe::{Action, Base, Dockerfile, NewBuild, Plan, Pull, Recipe, Shape, Step};
use self::record::{At, FINALIZE};
pub use self::record::{Build, BuildStatus, Failure};
pub(crate) use self::source::missing_layers;
pub(crate) use self::startup::start_after_boot;
pub use self::uploads::Upload;
pub(crate) use self::uploads::{has_upload, receive, remove_old_uploads};
use crate::config::BuildConfig;
use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::once::Keys;
use crate::store::Snapshot;
use crate::{names, templates};

const ABANDONED: &str = "the server ended during the build: start it again";

/// What all of a node's builds share.
pub(crate) struct Builds {
    pub(crate) steps: steps::Recent,
    jobs: Mutex<HashMap<Uuid, Arc<Job>>>,
    runs: run::Runs,
    room: Semaphore,
    /// Whoever holds a key's lock is making that.
    pub(crate) locks: Keys,
    registries: image_oci::Client,
    starts: Mutex<HashMap<String, (u64, Timestamp)>>,
}

/// A build that has started, and not ended.
struct Job {
    build: Build,
    journal: Arc<Journal>,
    cancelled: CancellationToken,
    ended: CancellationToken,
}

impl Job {
    fn build(&self) -> Build {
        let status =
            if self.journal.is_working() { BuildStatus::Building } else { BuildStatus::Queued };
        Build { status, ..self.build.clone() }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}

impl Builds {
    pub(crate) fn new(config: &BuildConfig) -> Self {
        let (steps, jobs, runs, locks, starts) = Default::default();
        let registries = image_oci::Client::new(config.registries.clone());
        Self {
            steps,
            jobs,
            runs,
            room: Semaphore::new(config.concurrency),
            locks,
            registries,
            starts,
        }
    }

    /// Ends the builds of a template, and says whether there were any.
    pub(crate) async fn cancel(&self, template: &str) -> bool {
        let jobs = Vec::from_iter(
            lock(&self.jobs).values().filter(|it| it.build.template() == template).cloned(),
        );
        jobs.iter().for_each(|job| job.cancelled.cancel());
        for job in &jobs {
            job.ended.cancelled().await;
        }
        lock(&self.starts).remove(template);
        !jobs.is_empty()
    }

    pub(crate) fn count_start(&self, name: &Name) {
        let mut starts = lock(&self.starts);
        let (count, last) = starts.entry(name.template().to_owned()).or_default();
        (*count, *last) = (*count + 1, Timestamp::now());
    }

    pub(crate) fn starts_of(&self, template: &str) -> Option<(u64, Timestamp)> {
        lock(&self.starts).get(template).copied()
    }
}

/// Ends the builds that the last server was killed in the middle of.
pub(crate) fn fail_abandoned(node: &Node) -> Result<()> {
    node.store.database(|db| {
        let failure = Failure::new(FINALIZE, ABANDONED);
        let mut abandoned =
            db.builds(None)?.into_iter().filter(|build| build.status == BuildStatus::Queued);
        abandoned.try_for_each(|build| db.put_build(&build.ended(Err(failure.clone())), &[]))
    })
}

pub(crate) async fn request(node: &Arc<Node>, request: NewBuild) -> Result<Build> {
    let names = templates::tagged(
        &request.name,
        &[&[request.name.tag().to_owned()], &request.more_tags[..]].concat(),
    )?;
    for name in &names {
        names::check_hides_no_image(node.repository().await?, name).await?;
    }
    let build = Build::new(names, request.shape, request.shape.check(&node.config)?);
    save(node, build.clone(), Vec::new()).await.map(|()| build)
}

pub(crate) async fn pull(node: &Arc<Node>, pull: Pull) -> Result<(Name, Option<Build>)> {
    let name = names::of_image(&pull.image);
    let mut shape = pull.shape;
    if let Some(had) = node.repository().await?.resolve(&name).await? {
        let (digest, had) = (had.tag.built.and_then(|built| built.digest), had.snapshot.manifest);
        let is_same = pull.manifest.is_none_or(|it| digest == Some(it.to_string()));
        if !pull.update && is_same && shape.allows(had.machine, had.disk_size) {
            return Ok((name, None));
        }
        shape.cpus.get_or_insert(had.machine.cpus);
        shape.memory_mib.get_or_insert(had.machine.memory_mib);
        // The client has chosen what to upload by the size that it gave.
        if pull.manifest.is_none() && had.guest.remote_layers.is_empty() {
            shape.disk_mib = shape.disk_mib.or(u32::try_from(had.disk_size >> 20).ok());
        }
    } else {
        names::check_not_hidden(node, &pull.image).await?;
    }
    let build =
        request(node, NewBuild { name: name.clone(), more_tags: Vec::new(), shape }).await?;
    let mut recipe = Recipe::new(Plan::Image { image: pull.image, manifest: pull.manifest });
    recipe.logins = pull.logins;
    start(node, name.template(), build.id, recipe).await.map(|()| (name, Some(build)))
}

pub(crate) async fn start(
    node: &Arc<Node>,
    template: &str,
    id: Uuid,
    recipe: Recipe,
) -> Result<()> {
    let _only_one = node.builds.locks.lock(&id.to_string()).await;
    let (mut build, _) = status(node, template, id, 0, 0).await?;
    if build.status != BuildStatus::Requested {
        return Ok(());
    }
    build.status = BuildStatus::Queued;
    save(node, build.clone(), Vec::new()).await?;
    let (journal, cancelled, ended) = Default::default();
    let job = Arc::new(Job { build, journal, cancelled, ended });
    lock(&node.builds.jobs).insert(id, Arc::clone(&job));
    let span = tracing::error_span!(parent: None, "build", build_id = %id, template);
    node.tasks.spawn(see_through(Arc::clone(node), job, recipe).instrument(span));
    Ok(())
}

async fn see_through(node: Arc<Node>, job: Arc<Job>, recipe: Recipe) {
    let build = async {
        let (template, built) = tokio::select! {
            made = make(&node, &job, recipe) => made?,
            () = node.closing.cancelled() => return Err(Failure::new(FINALIZE, ABANDONED)),
            () = job.cancelled.cancelled() => return Err(Failure::new(FINALIZE, "the template was deleted during the build")),
        };
        // This is not cut off, or a name could arrive after the deletion that waits for this build.
        let names = &job.build.names;
        templates::publish(&node, &template, names, built).await.at(FINALIZE)?;
        warn_if_failed(
            "remove replaced builds",
            templates::remove_replaced_builds(&node, &names[0]).await,
        );
        Ok(())
    };
    let outcome = node.metrics.operation("build", build).await;
    match &outcome {
        Ok(()) => tracing::info!("built"),
        Err(Failure { step, message }) => {
            tracing::warn!(step, error = message.lines().next(), "the build failed")
        }
    }
    let saved = save(&node, job.build().ended(outcome), job.journal.entries(0, usize::MAX)).await;
    warn_if_failed("record a build's end", saved);
    lock(&node.builds.jobs).remove(&job.build.id);
    job.ended.cancel();
}

async fn make(node: &Arc<Node>, job: &Job, recipe: Recipe) -> Result<(Snapshot, Built), Failure> {
    let plan = plan::plan(node, job.build.shape, recipe).await?;
    let mut built = Built::default();
    (built.id, built.requested_at) = (job.build.id, Some(job.build.created_at));
    built.basis = plan.pulled.as_ref().and(plan.stage.basis.clone());
    (built.image, built.digest) =
        plan.pulled.clone().map(|(image, digest)| (image.into(), digest.into())).unzip();
    let made = run::share(node, plan, &job.journal).await?;
    built.steps = made.steps;
    Ok((made.template, built))
}

async fn save(node: &Arc<Node>, build: Build, log: Vec<BuildEntry>) -> Result<()> {
    node.blocking(move |node| node.store.database(|db| db.put_build(&build, &log))).await
}

pub(crate) async fn status(
    node: &Arc<Node>,
    template: &str,
    id: Uuid,
    offset: usize,
    limit: usize,
) -> Result<(Build, Vec<BuildEntry>)> {
    let job = lock(&node.builds.jobs).get(&id).cloned();
    let found = match job {
        Some(job) => Some((job.build(), job.journal.entries(offset, limit))),
        None => {
            let (build, log) = node
                .blocking(move |node| {
                    node.store.database(|db| Ok((db.build(id)?, db.build_log(id)?)))
                })
                .await?;
            build.map(|build| (build, log.into_iter().skip(offset).take(limit).collect()))
        }
    };
    // Another node made it, or this one long ago.
    let found = match (found, format!("{template}:{id}").parse()) {
        (None, Ok(name)) => {
            templates::look_up(node, &name).await?.map(|it| (Build::of(&it), Vec::new()))
        }
        (found, _) => found,
    };
    found
        .filter(|(build, _)| build.template() == template)
        .ok_or_else(|| Error::NoSuchBuild(id.to_string()))
}

pub(crate) async fn of_template(node: &Arc<Node>, template: &str) -> Result<Vec<Build>> {
    let template = template.to_owned();
    let builds =
        node.blocking(move |node| node.store.database(|db| db.builds(Some(&template)))).await?;
    let jobs = lock(&node.builds.jobs);
    Ok(builds
        .into_iter()
        .map(|build| jobs.get(&build.id).map_or(build, |job| job.build()))
        .collect())
}
