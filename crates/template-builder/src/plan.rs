//! Turns any recipe into one kind of plan, with a key for each operation. It boots nothing.

mod docker;
mod e2b;
mod sizes;

use std::collections::BTreeMap;
use std::sync::Arc;

use image_oci::{Client, Digest, Reference};
use node_store::Snapshot;
use node_tasks::Tasks;
use serde::Serialize;
use snapshot_repo::{Basis, Guest, Name, Provenance};
use vmm::Machine;

pub(crate) use self::sizes::Sizes;
use crate::context::Selection;
use crate::error::{Error, Result};
use crate::image_names::name_of_image;
use crate::recipe::{self, Recipe, Shape};
use crate::record::{BASE, Failure, InStep};
use crate::source::{Source, Sources};
use crate::step_cache::Key;
use crate::templates::Templates;

pub(crate) struct Plan {
    pub(crate) stage: Stage,
    pub(crate) machine: Machine,
    pub(crate) start: Option<String>,
    pub(crate) ready: Option<String>,
    pub(crate) disk_mib: Option<u32>,
    pub(crate) min_free_mib: Option<u32>,
    /// Has the kernel and the envd that the template gets. Its other fields are not used.
    pub(crate) guest: Guest,
    /// The key of the finished template.
    pub(crate) key: Key,
    /// For a pull, the image and its digest.
    pub(crate) pulled: Option<(Reference, Digest)>,
}

/// A disk to start from, and the steps that change it.
#[derive(Clone)]
pub(crate) struct Stage {
    pub(crate) root: Root,
    /// Describes the image that the stage starts from, whether pulled before or not. `None` if `root` is any
    /// other template.
    pub(crate) basis: Option<Basis>,
    /// The vCPUs and memory that the stage inherits from a template or an image that was pulled before.
    machine: Option<Machine>,
    pub(crate) steps: Vec<Arc<PlannedStep>>,
    /// The key of the disk after the last step.
    pub(crate) key: Key,
    /// Whether the steps from here on are done even if they are cached.
    pub(crate) is_forced: bool,
}

#[derive(Clone)]
pub(crate) enum Root {
    Template(Name, Snapshot),
    Image(Arc<Source>),
}

pub(crate) struct PlannedStep {
    /// The step's number for the log, or `base` for a step that the planner adds by itself.
    pub(crate) label: String,
    pub(crate) title: String,
    pub(crate) operation: Operation,
    pub(crate) key: Key,
    pub(crate) is_forced: bool,
}

/// A text in which the guest may have variables to expand.
#[derive(Clone, Serialize)]
pub(crate) struct Text {
    pub(crate) text: String,
    pub(crate) expands: bool,
}

/// What a step does. Its serialized form goes into the step's key, so renaming a variant or a field makes the
/// steps that were cached with it unreachable.
#[derive(Serialize)]
pub(crate) enum Operation {
    Run { command: Command, user: Option<String>, args: BTreeMap<String, String> },
    Copy { files: Files, to: Text, owner: Option<String>, mode: Option<u32> },
    Env(BTreeMap<String, Text>),
    Workdir(Text),
    AddUser(Text),
    User { name: Text, adds: bool },
    Notice(String),
}

#[derive(Serialize)]
pub(crate) enum Command {
    Login(String),
    Program(Vec<String>),
}

#[derive(Serialize)]
pub(crate) enum Files {
    /// Files chosen at planning, and the digest of each selection. The serialized name must not change, because
    /// it is part of the keys that earlier builds have stored.
    #[serde(rename = "Parcels")]
    Selections(#[serde(skip)] Vec<Selection>, Vec<Digest>),
    /// An upload, and the pattern that chose what is in it.
    Upload(Digest, String),
    Stage(#[serde(serialize_with = "by_key")] Stage, Vec<String>),
}

fn by_key<S: serde::Serializer>(stage: &Stage, serializer: S) -> Result<S::Ok, S::Error> {
    stage.key.serialize(serializer)
}

impl Text {
    fn literal(text: String) -> Self {
        Self { text, expands: false }
    }
}

impl Operation {
    /// The user that a `Run` names for itself, in place of the stage's current user.
    pub(crate) fn user(&self) -> Option<&String> {
        if let Self::Run { user, .. } = self { user.as_ref() } else { None }
    }

    /// Whether the operation has to be done in a VM. Any other is never cached, since doing it again costs nothing.
    pub(crate) fn needs_guest(&self) -> bool {
        match self {
            Self::Env(variables) => variables.values().any(|value| value.expands),
            Self::Workdir(folder) => folder.text != "/",
            Self::User { name, adds } => *adds && name.text != "root",
            Self::Notice(_) => false,
            Self::Run { .. } | Self::Copy { .. } | Self::AddUser(_) => true,
        }
    }
}

/// The key of a stage that starts from `root`. A sandbox's snapshot gets a key that differs from the one in
/// release 0.1.0, whose cached steps count the sandbox's variables as the build's and must not be reused.
fn key_of(root: &Snapshot) -> Key {
    if root.lineage.is_empty() { Key::of(root.id) } else { Key::of(("of a sandbox", root.id)) }
}

impl Stage {
    fn new(root: Root, is_forced: bool) -> Self {
        let (key, machine, basis) = match &root {
            Root::Template(_, snapshot) => (key_of(snapshot), Some(snapshot.machine), None),
            Root::Image(source) => (Key::of(source.basis().key), None, Some(source.basis())),
        };
        Self { root, basis, machine, steps: Vec::new(), key, is_forced }
    }

    fn push(&mut self, label: String, title: String, operation: Operation) {
        if !matches!(operation, Operation::Notice(_)) {
            self.key = Key::of((self.key, &operation));
        }
        let title = title.lines().next().unwrap_or_default().chars().take(200).collect();
        self.steps.push(
            PlannedStep { label, title, operation, key: self.key, is_forced: self.is_forced }
                .into(),
        );
    }

    /// Adds to `all` the key of every image layer and step that can be cached on the way to this stage,
    /// including those of the stages that it copies from.
    pub(crate) fn collect_keys(&self, all: &mut Vec<Key>) {
        if let Root::Image(source) = &self.root {
            all.extend(source.layer_keys());
        }
        for step in self.steps.iter().filter(|step| step.operation.needs_guest()) {
            if all.contains(&step.key) {
                continue;
            }
            if let Operation::Copy { files: Files::Stage(other, _), .. } = &step.operation {
                other.collect_keys(all);
            }
            all.push(step.key);
        }
    }
}

/// Makes plans.
pub(crate) struct Planner {
    pub(crate) templates: Arc<Templates>,
    pub(crate) sources: Sources,
    pub(crate) sizes: Sizes,
    pub(crate) provenance: Provenance,
    pub(crate) tasks: Tasks,
}

impl Planner {
    pub(crate) async fn plan(&self, shape: Shape, recipe: Recipe) -> Result<Plan, Failure> {
        let client = self.sources.registries.with_logins(recipe.logins);
        let roots = Roots { planner: self, shape, is_forced: recipe.force, client };
        let (stage, pulled) = match recipe.plan {
            recipe::Plan::Image { image, manifest } => {
                let (stage, digest) = roots.pull(&image, manifest).await.in_step(BASE)?;
                (stage, Some((image, digest)))
            }
            recipe::Plan::Steps(base, steps) => {
                (e2b::stage(&roots, base, steps).await.in_step(BASE)?, None)
            }
            recipe::Plan::Dockerfile(file) => (docker::stage(&roots, file).await?, None),
        };
        let base = self.templates.base().get().await.in_step(BASE)?;
        let base = base.ok_or_else(|| Failure::new(BASE, "this node has no guest assets"))?;
        let mut start = recipe.start;
        let mut ready = recipe.ready;
        // A new start command does not inherit the ready command of the old one.
        if let Root::Template(_, parent) = &stage.root
            && start.is_none()
        {
            start.clone_from(&parent.guest.start_command);
            ready = ready.or_else(|| parent.guest.ready_command.clone());
        }
        let machine = self.sizes.machine(shape, stage.machine).in_step(BASE)?;
        let key = Key::of((
            stage.key,
            memory_kind(&base.guest, machine, &self.provenance),
            &start,
            &ready,
        ));
        Ok(Plan {
            stage,
            machine,
            start,
            ready,
            disk_mib: shape.disk_mib,
            min_free_mib: shape.min_free_mib,
            guest: base.guest.clone(),
            key,
            pulled,
        })
    }
}

/// A key of all that decides whether one guest's memory can stand in for another's.
pub(crate) fn memory_kind(guest: &Guest, machine: Machine, host: &Provenance) -> Key {
    Key::of((&guest.assets, machine, host.kind()))
}

/// Finds what the stages of one build start from. Each method returns a stage with no steps yet.
struct Roots<'a> {
    planner: &'a Planner,
    shape: Shape,
    is_forced: bool,
    /// The registry client, with the request's logins.
    client: Client,
}

impl Roots<'_> {
    async fn template(&self, text: &str) -> Result<Stage> {
        let templates = &self.planner.templates;
        let (name, snapshot) = templates.resolve(text).await?;
        if self.shape.disk_mib.is_some_and(|mib| u64::from(mib) << 20 != snapshot.disk_size) {
            let size = snapshot.disk_size >> 20;
            return Err(Error::Invalid(format!(
                "{name} has a disk of {size} MiB, which a build on it cannot change"
            )));
        }
        let built = templates.look_up(&name).await?.and_then(|version| version.tag.built);
        let mut stage = Stage::new(Root::Template(name, snapshot), self.is_forced);
        // A pulled image has the same key as the image itself, so steps on either share the cache.
        stage.basis = built.and_then(|built| built.basis);
        stage.key = stage.basis.as_ref().map_or(stage.key, |basis| Key::of(&basis.key));
        Ok(stage)
    }

    /// Starts from an image. As with Docker, one that was pulled before is not looked up in its registry again,
    /// unless the build is forced or asks for another disk size.
    async fn image(&self, image: Reference) -> Result<Stage> {
        let pulled = self.template(&name_of_image(&image).to_string()).await;
        if let Ok(stage) = &pulled
            && !self.is_forced
        {
            return Ok(stage.clone());
        }
        match self.planner.sources.in_registry(&self.client, image, self.disk_size()).await {
            Ok((mut source, _)) => {
                let mut machine = None;
                if let Ok(Stage { root: Root::Template(_, pulled), .. }) = &pulled {
                    source.disk_size = pulled.disk_size;
                    machine = Some(pulled.machine);
                }
                Ok(Stage { machine, ..self.on(source) })
            }
            // The pulled image may have come from a file, and be in no registry.
            Err(error) => pulled.map_err(|_| error),
        }
    }

    /// Starts from the uploaded image with this `manifest`, or else from the image in its registry, even if it
    /// was pulled before. Also returns the image's digest.
    async fn pull(&self, image: &Reference, manifest: Option<Digest>) -> Result<(Stage, Digest)> {
        let sources = &self.planner.sources;
        let (source, digest) = match manifest {
            Some(manifest) => (sources.uploaded(manifest, self.disk_size()).await?, manifest),
            None => sources.in_registry(&self.client, image.clone(), self.disk_size()).await?,
        };
        Ok((self.on(source), digest))
    }

    fn scratch(&self) -> Stage {
        self.on(Source::empty(self.disk_size()))
    }

    fn on(&self, source: Source) -> Stage {
        Stage::new(Root::Image(source.into()), self.is_forced)
    }

    fn disk_size(&self) -> u64 {
        self.planner.sizes.disk_size(self.shape)
    }
}
