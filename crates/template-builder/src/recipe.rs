//! What a caller can say about a build and a pull.

use std::collections::BTreeMap;

use image_oci::{Digest, Login, Reference};
use serde::{Deserialize, Serialize};
use snapshot_repo::Name;
use vmm::Machine;

/// The size that a template is to have. What is left out is that of the template that it starts from,
/// or else the node's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// The number of vCPUs.
    pub cpus: Option<u32>,
    /// Memory, in MiB.
    pub memory_mib: Option<u32>,
    /// The disk, in MiB. It can be set only for an ordinary image: a template or an overlaybd image has a size already.
    pub disk_mib: Option<u32>,
    /// How much of the disk should be free, in MiB. An image gets a larger disk for this.
    pub min_free_mib: Option<u32>,
}

impl Shape {
    /// Whether a template of this size would satisfy the request.
    pub(crate) fn allows(self, machine: Machine, disk_size: u64) -> bool {
        self.cpus.is_none_or(|cpus| cpus == machine.cpus)
            && self.memory_mib.is_none_or(|mib| mib == machine.memory_mib)
            && self.disk_mib.is_none_or(|mib| u64::from(mib) << 20 == disk_size)
    }
}

/// A request for a build.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewBuild {
    /// The template, and a tag.
    pub name: Name,
    /// Its other tags.
    pub more_tags: Vec<String>,
    /// Its size.
    pub shape: Shape,
}

impl NewBuild {
    /// A request with every default.
    pub fn new(name: Name) -> Self {
        Self { name, more_tags: Vec::new(), shape: Shape::default() }
    }
}

/// A request for an image, as a template.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pull {
    /// The image.
    pub image: Reference,
    /// Its manifest, if that and its other blobs were [uploaded](crate::Upload::Blob).
    pub manifest: Option<Digest>,
    /// Whether to ask the registry even if the image was pulled before.
    pub update: bool,
    /// Its size.
    pub shape: Shape,
    /// Logins for this request alone, by registry. They are not stored.
    pub logins: BTreeMap<String, Login>,
}

impl Pull {
    /// A request with every default.
    pub fn new(image: Reference) -> Self {
        Self {
            image,
            manifest: None,
            update: false,
            shape: Shape::default(),
            logins: BTreeMap::new(),
        }
    }
}

/// How to make a template.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// What goes on its disk.
    pub plan: Plan,
    /// Whether to do every step, even if it is cached.
    pub force: bool,
    /// A command to leave running in it. By default that is the one of the template that it starts from.
    pub start: Option<String>,
    /// A command that succeeds once it is ready to be captured.
    pub ready: Option<String>,
    /// Logins for this request alone, by registry. They are not stored.
    pub logins: BTreeMap<String, Login>,
}

impl Recipe {
    /// A recipe with every default.
    pub fn new(plan: Plan) -> Self {
        Self { plan, force: false, start: None, ready: None, logins: BTreeMap::new() }
    }
}

/// What goes on a template's disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Plan {
    /// An image, as it is.
    Image {
        /// Its reference.
        image: Reference,
        /// As in a [`Pull`].
        manifest: Option<Digest>,
    },
    /// Steps, by E2B's rules.
    Steps(Base, Vec<Step>),
    /// A Dockerfile, by Docker's.
    Dockerfile(Dockerfile),
}

/// What steps start from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Base {
    /// A template or a snapshot.
    Template(String),
    /// An image, which also gets the account `user`.
    Image(Reference),
}

/// One step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// What it does.
    pub action: Action,
    /// Whether to do it and all that follow, even if they are cached.
    pub force: bool,
}

impl Step {
    /// A step that is skipped if its result is cached.
    pub fn new(action: Action) -> Self {
        Self { action, force: false }
    }
}

/// What a step does. Variables are expanded in its values, paths and names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Action {
    /// Runs a command in a login shell.
    Run {
        /// The command.
        command: String,
        /// Who runs it, if not the current user.
        user: Option<String>,
    },
    /// Copies files.
    Copy {
        /// The [upload](crate::Upload::Files) that has them, and nothing else.
        files: Digest,
        /// The path or pattern that chose them.
        source: String,
        /// Where they go.
        destination: String,
        /// `USER[:GROUP]`, if not the current user.
        owner: Option<String>,
        /// Their permission bits, if not their own.
        mode: Option<u32>,
    },
    /// Sets variables.
    Env(BTreeMap<String, String>),
    /// Sets the folder, and makes it.
    Workdir(String),
    /// Sets the user, and adds that account.
    User(String),
}

/// A Dockerfile, and what it is built with.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Dockerfile {
    /// Its text.
    pub text: String,
    /// The [upload](crate::Upload::Files) that it copies from.
    pub context: Option<Digest>,
    /// Values for its `ARG`s.
    pub args: BTreeMap<String, String>,
    /// The stage to build, if not the last.
    pub target: Option<String>,
}
