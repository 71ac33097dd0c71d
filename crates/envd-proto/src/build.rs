//! The [control calls](crate::control) that a host uses to build templates. envd implements them itself and
//! runs no program from the image, so they work with any image.

use std::collections::BTreeMap;
use std::time::Duration;

pub use copy_rules::{Mode, Sources};
use serde::{Deserialize, Serialize};

/// Applies an OCI layer to the disk of a guest that has not mounted it (see [`crate::control::Init::blank`]).
/// The request body is the layer, as an uncompressed tar archive. envd mounts the disk for this call, and
/// unmounts it before answering with [`Empty`](crate::connect::Empty).
pub const APPLY_LAYER: &str = "/control/v1/apply-layer";

/// Unpacks the tar archive in the request body. The query string is a [`Destination`], as percent-encoded
/// JSON. The answer is [`Empty`](crate::connect::Empty).
///
/// An archive whose first entry is `./` holds the contents of a folder. Any other archive holds one file.
pub const COPY_IN: &str = "/control/v1/copy-in";

/// Packs files into an archive that [`COPY_IN`] accepts. The request body is their [`Sources`], as JSON. The call
/// fails with `NotFound` if a source is missing.
pub const COPY_OUT: &str = "/control/v1/copy-out";

/// Has a [blank](crate::control::Init::blank) guest replay its disk's journal. The answer lists the byte
/// ranges of the disk that the filesystem does not use after that, in ascending order.
pub const UNUSED_SPACE: &str = "/control/v1/unused-space";

/// Measures the [`Work`] of services that are starting. The request body lists a pid of each container that counts. If
/// the list is empty, the whole guest counts.
pub const WORK: &str = "/control/v1/work";

/// Runs a [`Task`]. The answer is a boolean: the result if the task is a yes-or-no question, such as `Exists`,
/// and `true` otherwise.
pub const TASK: &str = "/control/v1/task";

/// Where and how [`COPY_IN`] places files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Destination {
    /// The target path. A relative path starts at the default working directory. If the archive holds a single
    /// file, that file is written to this path, or inside it if the path is a folder or ends in a slash.
    pub path: String,
    /// The owner to give every file, as `USER[:GROUP]`, instead of the owner in the archive. An empty string
    /// means the default user.
    pub owner: Option<String>,
    /// The mode to give every file, instead of the mode in the archive.
    pub mode: Option<Mode>,
    /// The mode of the folders that have to be made on the way to the target, instead of 0755.
    pub folder_mode: Option<u32>,
    /// Whether the archive is one of the user's, which is unpacked. Its files may then replace folders.
    pub is_unpacked: bool,
}

/// What a guest's services have done so far. A host compares two readings to learn whether they are still starting.
/// A container that has exited counts for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Work {
    /// The CPU time that they have used.
    pub cpu_time: Duration,
    /// How many bytes they have received and sent, apart from those on loopback.
    pub network_bytes: u64,
    /// How many of their TCP connections to the outside are established or being opened.
    pub outside_connections: usize,
}

/// A small operation that a template build needs in the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Task {
    /// Adds an account with a home directory, unless the account exists. The account named `user` is also
    /// allowed to use sudo.
    AddUser(String),
    /// Creates a folder and its missing parents, owned by the default user.
    MakeFolder(String),
    /// Asks whether a path exists, following symbolic links. A relative one starts in the working directory.
    Exists(String),
    /// Asks whether every command, and every process that a command started, has ended.
    IsIdle,
    /// Kills every command and every process that a command started, and waits until they are gone.
    KillAll,
    /// Writes the filesystem to the disk so that it is complete without its journal.
    Checkpoint,
    /// Reads the files at and under a path into the guest's cache, and keeps them there when it is later asked to drop
    /// its caches. Answers whether they all fitted, with those of earlier calls, into half of the guest's memory.
    Warm(String),
    /// Mounts something for the commands of one step, on a file or a folder that is made if it is missing.
    Mount(StepMount),
    /// Undoes every [`Mount`](Self::Mount), and removes what was made for them.
    UnmountAll,
    /// Removes what is at an absolute path, if anything, with all that it holds.
    Remove(String),
    /// Stores what the `~/.bashrc` of each account, by uid, does to each variable. Every later login shell of that
    /// account gets these changes, without reading the file.
    SetActivation(BTreeMap<u32, Activation>),
    /// Runs a program, with its arguments, as PID 1 of a container that has the machine's files and network. From then
    /// on, commands and file calls work in that container for as long as it lives.
    StartInit(Vec<String>),
    /// Has commands and file calls work in the container whose PID 1 is this process of the machine, under the
    /// container's limits. If the container is restarted, they follow it.
    EnterContainer(u32),
    /// Has commands and file calls refused until a container [is entered](Self::EnterContainer), so that none works on
    /// the machine's files by mistake.
    RequireContainer,
    /// Asks whether commands work in a container.
    HasContainer,
}

/// What an account's login shells get in place of its `~/.bashrc`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Activation {
    /// By the names of the variables.
    pub changes: BTreeMap<String, Change>,
    /// Whether a shell that runs one command leaves out the account's profile, because that prints, changes the
    /// directory or never gets to the command.
    pub skips_profile: bool,
}

/// What a `~/.bashrc` does to one variable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    /// The value that the template gives the variable. A sandbox that gives it another keeps that.
    pub given: Option<String>,
    /// The value after the file has been read. `None` means that it is unset. If the file adds to a search path, this has
    /// two parts, between which the shell's present value goes.
    pub activated: Option<Vec<String>>,
}

/// A `--mount` of a `RUN`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepMount {
    /// Where it is mounted. A relative path starts in the working directory.
    pub target: String,
    /// Whether commands are kept from changing it.
    pub is_read_only: bool,
    /// What is mounted.
    pub source: MountSource,
}

/// What a [`StepMount`] shows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MountSource {
    /// What is at `path` for a process whose root is the folder `root`.
    Bind {
        /// The folder that no link can lead out of.
        root: String,
        /// The path within it.
        path: String,
    },
    /// A folder, which is made if it is missing.
    Folder {
        /// Its absolute path.
        path: String,
        /// The ids of its user and group, if it has to be made.
        owner: (u32, u32),
        /// Its permission bits, if it has to be made.
        mode: u32,
    },
    /// A file that exists only in memory.
    File {
        /// Its bytes.
        content: Vec<u8>,
        /// The ids of its user and group.
        owner: (u32, u32),
        /// Its permission bits.
        mode: u32,
    },
    /// An empty tmpfs, perhaps with a size.
    Tmpfs(Option<String>),
}

/// A folder in memory, under which a build may mount drives without leaving a trace on the root disk.
pub const STEP_FOLDER: &str = "/dev/.build";
