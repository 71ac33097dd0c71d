//! The ways in which a node refuses or fails.

use std::io;
use std::path::{Path, PathBuf};

use vmm::EngineInfo;

use crate::{Limit, Reason};

/// The outcome of an operation on a node.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation was refused, or what failed beneath it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such sandbox, or it ended long ago.
    #[error("sandbox {0:?} was not found")]
    NoSuchSandbox(String),
    /// The sandbox has ended.
    #[error("sandbox {sandbox:?} was not found: it has ended, because {reason}")]
    #[non_exhaustive]
    Ended {
        /// Its id.
        sandbox: String,
        /// Why.
        reason: Reason,
    },
    /// The operation is for sandboxes that have ended.
    #[error("sandbox {0} has not ended")]
    NotEnded(String),
    /// Nothing is kept from which an ended sandbox could run again.
    #[error("sandbox {sandbox} has no restore point, because {why}")]
    #[non_exhaustive]
    NotRestorable {
        /// Its id.
        sandbox: String,
        /// Why not.
        why: String,
    },
    /// The last disk of an ended sandbox is not there.
    #[error(
        "the final disk of sandbox {0} does not exist: see sandboxes.keep_final_disk_seconds in the server's settings"
    )]
    NoFinalDisk(String),
    /// The node has no room now. Nothing was done.
    // Harbor waits for room when it reads `maximum number of concurrent`.
    #[error("this node has reached its maximum number of concurrent sandboxes (capacity.{0})")]
    AtCapacity(Limit),
    /// The home's disk has less than [`min_free_disk`](crate::Capacity::min_free_disk) left. Nothing was done.
    #[error(
        "{}: {report}",
        if *may_pass { "this node has reached its maximum number of concurrent sandboxes" } else { "this node cannot start a sandbox until space is freed" }
    )]
    #[non_exhaustive]
    DiskShort {
        /// Which disk, and what holds its space.
        report: String,
        /// Whether sandboxes are running, which free space when they end.
        may_pass: bool,
    },
    /// The node takes no sandboxes, since it is being drained. Nothing was done.
    #[error("this node is being drained, so its maximum number of concurrent sandboxes is 0")]
    Draining,
    /// The sandbox is another node's now. Nothing was done.
    #[error("sandbox {0} has moved to another node")]
    Moved(String),
    /// A node cannot be forgotten yet.
    #[error("node {0} is in the cluster, or has sandboxes that are yet to be taken over")]
    NodeInUse(String),
    /// The operation is for a node that is gone for good, and this one answers. Nothing was done.
    #[error("node {0} is alive: if it is to give up its sandboxes, run `aenv-server stop` there")]
    NodeAlive(String),
    /// The repository has no sandbox that could be taken over from this node.
    #[error(
        "the repository has no sandbox of node {node:?}; {}",
        if others.is_empty() { "nor has it any of another".into() } else { format!("it has some of {}", others.join(", ")) }
    )]
    #[non_exhaustive]
    NothingToAdopt {
        /// The node that was named.
        node: String,
        /// The other nodes that have sandboxes there.
        others: Vec<String>,
    },
    /// The operation needs the cluster, or another node of it. Nothing was done.
    #[error("{0}")]
    ClusterUnavailable(String),
    /// Another node was asked to start a sandbox, and broke off. It may have done so.
    #[error("{0}")]
    Unanswered(String),
    /// There is no template or snapshot of this name.
    #[error("template or snapshot {0:?} does not exist")]
    NoSuchTemplate(String),
    /// There is neither a sandbox with this id, nor a snapshot of this name.
    #[error("there is no sandbox or snapshot {0:?}")]
    NoSuchState(String),
    /// The template has no such build, or its record has expired.
    #[error("build {0:?} was not found")]
    NoSuchBuild(String),
    /// The operation is for running sandboxes.
    #[error("sandbox {0} is paused")]
    Paused(String),
    /// The operation is for paused sandboxes.
    #[error("sandbox {0} is already running")]
    Running(String),
    /// The operation needs the guest's agent. Nothing was done.
    #[error("the agent in sandbox {0} does not answer in time; the sandbox runs on")]
    Unresponsive(String),
    /// A sandbox's memory holds an agent that does not answer. It is still paused.
    #[error(
        "the agent in sandbox {0} did not answer when that was paused, nor does it now: resume it without its memory, which boots it from its disk"
    )]
    SavedUnresponsive(String),
    /// A snapshot's disk was needed without its memory, and its guest could not write that out.
    #[error(
        "the guest's last writes are only in its memory; to do without them, ask for a start without memory"
    )]
    Unflushed(#[source] Box<Error>),
    /// The key of a [repeatable request](crate::Orchestrator::once) belongs to another.
    #[error("the idempotency key {0:?} was used for a different request")]
    KeyReused(String),
    /// The node died during the first request with this key.
    #[error(
        "the server ended during the first request with the idempotency key {0:?}: see whether that took effect, and use a new key"
    )]
    OutcomeUnknown(String),
    /// An argument is out of bounds or malformed.
    #[error("{0}")]
    Invalid(String),
    /// A snapshot's memory cannot be restored here.
    #[error(
        "this node cannot restore the snapshot's memory: {0}; start it without its memory, which boots it from its disk"
    )]
    Incompatible(String),
    /// The node's sandboxes stand on another repository than the one that it was given.
    #[error(
        "{given} does not hold the repository that this home's sandboxes stand on, which was last at {used}: mount that, or correct the settings"
    )]
    WrongRepository {
        /// Where the settings point.
        given: String,
        /// Where they did before.
        used: String,
    },
    /// A VM failed after the storage process could not give it its data.
    #[error("{fault}")]
    Unreadable {
        /// What the storage process said, with its causes.
        fault: String,
        /// What came of it.
        source: Box<Error>,
    },
    /// A guest waits for the repository, and cannot be stopped until it has its data. Nothing was done.
    #[error("the guest is waiting for the repository, and cannot be captured until that answers")]
    Stalled,
    /// A guest's write waits for room, and the guest cannot be stopped before that. Nothing was done.
    #[error("the guest is waiting to write, and cannot be captured until there is room")]
    AwaitsRoom,
    /// A guest's filesystem cannot be read.
    #[error("cannot compare the filesystems: {0}")]
    Filesystem(String),
    /// A running VM belongs to another engine than this node's.
    #[error("{what} needs {needed}, and this node runs {available}")]
    #[non_exhaustive]
    WrongEngine {
        /// The sandbox.
        what: String,
        /// The engine that made it.
        needed: Box<EngineInfo>,
        /// This node's engine.
        available: Box<EngineInfo>,
    },
    /// The node takes no more work.
    #[error("the node is shutting down")]
    ShuttingDown,
    /// Another process holds the home.
    #[error("{} is in use by another server{}", home.display(), pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default())]
    #[non_exhaustive]
    HomeInUse {
        /// The home.
        home: PathBuf,
        /// That process, if it has said who it is.
        pid: Option<i32>,
    },
    /// A folder that the node would clear holds files that it has no record of.
    #[error("{} is not empty, and there is no node.db beside it: use another home, or put that back", .0.display())]
    NotAHome(PathBuf),
    /// A VM is alive, but cannot be taken over.
    #[error("cannot adopt sandbox {sandbox}; to give it up, kill its VMM (pid {pid})")]
    Adoption {
        /// Its sandbox.
        sandbox: String,
        /// Its process.
        pid: i32,
        /// What went wrong.
        source: Box<Error>,
    },
    /// The home was written by a later release.
    #[error("{} has schema version {version}, from a later release: upgrade", path.display())]
    TooNew {
        /// The database.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The home was written by a development build that came before the first release.
    #[error(
        "{} has schema version {version}, which no release has used: stop that build with its own `aenv-server stop`, and use a new home",
        path.display()
    )]
    #[non_exhaustive]
    TooOld {
        /// The database.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The node's database is missing, empty or damaged. [`crate::Home::repair_database`] rebuilds it.
    #[error(
        "{} is damaged ({cause}), and nothing was deleted: with no server running, rebuild it with `aenv-server repair --home {:?}`",
        path.display(),
        path.parent().unwrap_or(path)
    )]
    #[non_exhaustive]
    DamagedDatabase {
        /// The database.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A command that the node ran in a guest failed.
    #[error("{command:?} failed in the guest: {output}")]
    Command {
        /// The command.
        command: String,
        /// Its error output.
        output: String,
    },
    /// The agent in the guest failed.
    #[error("the guest's agent failed")]
    Guest(#[from] envd_client::Error),
    /// Nothing listens on a guest's port.
    #[error("port {0} is not open")]
    PortClosed(u16),
    /// An image cannot be read or written.
    #[error(transparent)]
    Image(#[from] image_oci::Error),
    /// A filesystem cannot be made.
    #[error(transparent)]
    Assets(#[from] guest_assets::Error),
    /// The engine failed.
    #[error(transparent)]
    Engine(#[from] vmm::Error),
    /// The storage process died, and the next one is not ready.
    #[error("the storage process is being restarted")]
    StorageRestarting,
    /// A sandbox could not be woken a moment ago, and it is too soon to try again.
    #[error("its last start failed a moment ago: {0}")]
    WakeFailed(String),
    /// The storage process failed.
    #[error(transparent)]
    Storage(#[from] storaged::Error),
    /// A layer could not be read or written.
    #[error(transparent)]
    Layer(#[from] overlaybd_lite::Error),
    /// The repository failed.
    #[error(transparent)]
    Repository(#[from] snapshot_repo::Error),
    /// A sandbox's network could not be made or removed.
    #[error(transparent)]
    Network(#[from] sandbox_net::Error),
    /// The node's database failed.
    #[error("the node's database failed")]
    Database(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// A call to the host failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done.
        action: String,
        /// The host's error.
        source: io::Error,
    },
}

impl Error {
    /// This error and each of its causes, on one line.
    pub fn with_causes(&self) -> String {
        let chain = std::iter::successors(Some(self as &dyn std::error::Error), |e| e.source());
        chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }

    /// Whether it came of a full disk on the host.
    pub fn is_disk_full(&self) -> bool {
        // The VMMs, the storage process and SQLite pass on the words, and not the number.
        let text = self.with_causes();
        let is_guests = matches!(self, Self::Command { .. } | Self::Guest(_) | Self::Invalid(_));
        let says_so =
            ["No space left on device", "disk is full"].iter().any(|it| text.contains(it));
        matches!(self, Self::AwaitsRoom) || says_so && !is_guests
    }

    pub(crate) fn is_for_lack_of_room(&self) -> bool {
        matches!(self, Self::AtCapacity(_) | Self::DiskShort { .. } | Self::Draining)
    }

    /// Whether the storage process is down. The server starts another.
    pub fn is_storage_down(&self) -> bool {
        matches!(self, Self::StorageRestarting | Self::Storage(storaged::Error::Unreachable { .. }))
    }
}

pub(crate) fn cannot(verb: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Io { action: format!("{verb} {}", path.display()), source }
}

/// Logs a failure that nobody waits to hear of, and that the caller can go on without.
pub(crate) fn warn_if_failed<T>(what: &str, outcome: Result<T>) {
    if let Err(error) = outcome {
        tracing::warn!(error = error.with_causes(), "cannot {what}");
    }
}
