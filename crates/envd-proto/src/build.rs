//! The [control calls](crate::control) that a host uses to build templates. envd implements them itself and
//! runs no program from the image, so they work with any image.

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

/// Packs the files that match a list of patterns into an archive that [`COPY_IN`] accepts. The request body is
/// the list, as JSON. The call fails with `NotFound` if nothing matches, or if a pattern without wildcards
/// names a missing file.
pub const COPY_OUT: &str = "/control/v1/copy-out";

/// Has a [blank](crate::control::Init::blank) guest replay its disk's journal. The answer lists the byte
/// ranges of the disk that the filesystem does not use after that, in ascending order.
pub const UNUSED_SPACE: &str = "/control/v1/unused-space";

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
    pub mode: Option<u32>,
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
}
