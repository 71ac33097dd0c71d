//! Turns any recipe into one kind of plan, with a key for each operation. It boots nothing.

mod docker;
mod e2b;

use std::collections::BTreeMap;
use std::sync::Arc;

use image_oci::{Client, Digest, Reference};
use serde::Serialize;
use snapshot_repo::{Basis, Guest, Name};
use vmm::Machine;

use super::context::Parcel;
use super::record::{At, BASE, Failure};
use super::source::Source;
use super::steps::Key;
use super::{Recipe, Shape, recipe};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::store::Snapshot;
use crate::{base, names, templates};

pub(super) struct Plan {
    pub(super) stage: Stage,
    pub(super) machine: Machine,
    pub(super) start: Option<String>,
    pub(super) ready: Option<String>,
    pub(super) disk_mib: Option<u32>,
    pub(super) min_free_mib: Option<u32>,
    /// The kernel and the envd that the template gets, and nothing else.
    pub(super) guest: Guest,
    /// Of the finished template.
    pub(super) key: Key,
    /// The image, if the template is only that.
    pub(super) pulled: Option<(Reference, Digest)>,
}

/// A disk, and what is done to it.
#[derive(Clone)]
pub(super) struct Stage {
    pub(super) root: Root,
    /// What is known of its root, if that is an image, pulled or not.
    pub(super) basis: Option<Basis>,
    /// The size of its root, if that has one.
    machine: Option<Machine>,
    pub(super) steps: Vec<Arc<Planned>>,
    /// After the last of them.
    pub(super) key: Key,
    /// Whether any of them is to be done even if it is cached.
    pub(super) is_forced: bool,
}

#[derive(Clone)]
pub(super) enum Root {
    Template(Name, Snapshot),
    Image(Arc<Source>),
}

pub(super) struct Planned {
    /// Its number, for the log.
    pub(super) label: String,
    pub(super) title: String,
    pub(super) operation: Operation,
    pub(super) key: Key,
    pub(super) is_forced: bool,
}

/// A text in which the guest may have variables to expand.
#[derive(Clone, Serialize)]
pub(super) struct Text {
    pub(super) text: String,
    pub(super) expands: bool,
}

/// What is serialized of it goes into its key.
#[derive(Serialize)]
pub(super) enum Operation {
    Run { command: Command, user: Option<String>, args: BTreeMap<String, String> },
    Copy { files: Files, to: Text, owner: Option<String>, mode: Option<u32> },
    Env(BTreeMap<String, Text>),
    Workdir(Text),
    AddUser(Text),
    User { name: Text, adds: bool },
    Notice(String),
}

#[derive(Serialize)]
pub(super) enum Command {
    Login(String),
    Program(Vec<String>),
}

#[derive(Serialize)]
pub(super) enum Files {
    /// With their digests.
    Parcels(#[serde(skip)] Vec<Parcel>, Vec<Digest>),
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
    /// What does not is never cached, since doing it again costs nothing.
    pub(super) fn needs_guest(&self) -> bool {
        match self {
            Self::Env(variables) => variables.values().any(|value| value.expands),
            Self::Workdir(folder) => folder.text != "/",
            Self::User { name, adds } => *adds && name.text != "root",
            Self::Notice(_) => false,
            Self::Run { .. } | Self::Copy { .. } | Self::AddUser(_) => true,
        }
    }
}

/// A step that 0.1.0 cached on a sandbox's snapshot passes that sandbox's variables off as the build's,
/// so it must not be found.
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
            Planned { label, title, operation, key: self.key, is_forced: self.is_forced }.into(),
        );
    }

    /// Of all that is cached on the way to it.
    pub(super) fn keys(&self, all: &mut Vec<Key>) {
        if let Root::Image(source) = &self.root {
            all.extend(source.chain());
        }
        for step in self.steps.iter().filter(|step| step.operation.needs_guest()) {
            if all.contains(&step.key) {
                continue;
            }
            if let Operation::Copy { files: Files::Stage(other, _), .. } = &step.operation {
                other.keys(all);
            }
            all.push(step.key);
        }
    }
}

struct Planner<'a> {
    node: &'a Arc<Node>,
    shape: Shape,
    force: bool,
    client: Client,
}

impl Planner<'_> {
    async fn template(&self, text: &str) -> Result<Stage> {
        let (name, snapshot) = names::resolve(self.node, text).await?;
        if self.shape.disk_mib.is_some_and(|mib| u64::from(mib) << 20 != snapshot.disk_size) {
            let size = snapshot.disk_size >> 20;
            return Err(Error::Invalid(format!(
                "{name} has a disk of {size} MiB, which a build on it cannot change"
            )));
        }
        let built = templates::look_up(self.node, &name).await?.and_then(|it| it.tag.built);
        let mut stage = Stage::new(Root::Template(name, snapshot), self.force);
        stage.basis = built.and_then(|built| built.basis);
        stage.key = stage.basis.as_ref().map_or(stage.key, |basis| Key::of(&basis.key));
        Ok(stage)
    }

    /// As for Docker, one that was pulled is not looked up again.
    async fn image(&self, image: Reference) -> Result<Stage> {
        let pulled = self.template(&names::of_image(&image).to_string()).await;
        if let Ok(stage) = &pulled
            && !self.force
        {
            return Ok(stage.clone());
        }
        match Source::in_registry(self.node, &self.client, image, self.shape).await {
            Ok((mut source, _)) => {
                let mut machine = None;
                if let Ok(Stage { root: Root::Template(_, pulled), .. }) = &pulled {
                    (source.disk_size, machine) = (pulled.disk_size, Some(pulled.machine));
                }
                Ok(Stage { machine, ..Stage::new(Root::Image(source.into()), self.force) })
            }
            // It may have come from a file.
            Err(error) => pulled.map_err(|_| error),
        }
    }

    async fn pull(
        &self,
        image: Reference,
        manifest: Option<Digest>,
    ) -> Result<(Stage, (Reference, Digest))> {
        let (source, digest) = match manifest {
            Some(manifest) => (Source::uploaded(self.node, manifest, self.shape).await?, manifest),
            None => Source::in_registry(self.node, &self.client, image.clone(), self.shape).await?,
        };
        Ok((Stage::new(Root::Image(source.into()), self.force), (image, digest)))
    }
}

pub(super) async fn plan(node: &Arc<Node>, shape: Shape, recipe: Recipe) -> Result<Plan, Failure> {
    let planner = Planner {
        node,
        shape,
        force: recipe.force,
        client: node.builds.registries.with_logins(recipe.logins),
    };
    let (stage, pulled) = match recipe.plan {
        recipe::Plan::Image { image, manifest } => {
            planner.pull(image, manifest).await.map(|(stage, it)| (stage, Some(it))).at(BASE)?
        }
        recipe::Plan::Steps(base, steps) => {
            (e2b::stage(&planner, base, steps).await.at(BASE)?, None)
        }
        recipe::Plan::Dockerfile(file) => (docker::stage(&planner, file).await?, None),
    };
    let base = base::ensure(node)
        .await
        .at(BASE)?
        .ok_or_else(|| Failure::new(BASE, "this node has no guest assets"))?;
    let inherited = match &stage.root {
        Root::Template(_, it) => (it.guest.start_command.clone(), it.guest.ready_command.clone()),
        Root::Image(_) => (None, None),
    };
    let (start, ready) = match recipe.start {
        None => (inherited.0, recipe.ready.or(inherited.1)),
        start => (start, recipe.ready),
    };
    let machine =
        shape.machine(stage.machine.unwrap_or(node.config.base), &node.config).at(BASE)?;
    let key = Key::of((stage.key, kind_of(node, &base.guest, machine), &start, &ready));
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

/// All that decides whether one guest's memory will do for another's.
pub(super) fn kind_of(node: &Node, guest: &Guest, machine: Machine) -> Key {
    Key::of((&guest.assets, machine, node.provenance.kind()))
}
