//! The [control calls](crate::control) with which a host makes templates. They need no program of
//! the image's, so they work in any.

use serde::{Deserialize, Serialize};

/// Applies the OCI layer in the body, a plain tar archive, to the disk of a
/// [blank](crate::control::Init::blank) guest. The disk is unmounted again by the answer, which is
/// [`Empty`](crate::connect::Empty).
pub const APPLY_LAYER: &str = "/control/v1/apply-layer";

/// Unpacks the tar archive in the body as the [`Destination`] in the query says, which is
/// percent-encoded JSON. The answer is [`Empty`](crate::connect::Empty).
///
/// An archive that starts with `./` is the content of a folder. Any other is one file.
pub const COPY_IN: &str = "/control/v1/copy-in";

/// Packs what a list of patterns matches, as an archive for [`COPY_IN`].
pub const COPY_OUT: &str = "/control/v1/copy-out";

/// Lets a [blank](crate::control::Init::blank) guest finish its disk's journal, and answers with the ranges
/// of bytes that its filesystem then has no use for, in order.
pub const UNUSED_SPACE: &str = "/control/v1/unused-space";

/// Does a [`Task`]. The answer is `true`, unless the task is a question.
pub const TASK: &str = "/control/v1/task";

/// Where and how [`COPY_IN`] places files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Destination {
    /// From the default directory. One file goes inside it if it is a folder or ends in a slash.
    pub path: String,
    /// `USER[:GROUP]`, in place of each file's own. Empty is the default user.
    pub owner: Option<String>,
    /// In place of each file's own.
    pub mode: Option<u32>,
}

/// A small piece of a build.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Task {
    /// Adds an account with a home, unless there is one. `user` may also use sudo.
    AddUser(String),
    /// Makes a folder and its parents, for the default user.
    MakeFolder(String),
    /// Asks whether a path leads to anything.
    Exists(String),
    /// Asks whether every command, and all that it started, has ended.
    IsIdle,
    /// Kills all of those, and waits until they are gone.
    KillAll,
    /// Writes out the filesystem so that it is whole without its journal.
    Checkpoint,
}
