//! AgentENV's own additions for stored state: rollback, lineage, diffs and garbage collection.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::State;

/// How far a snapshot has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stage {
    /// It can be used on its node.
    #[default]
    Captured,
    /// It survives a power cut.
    Durable,
    /// It is in the repository, and so survives its node.
    Committed,
    /// One that a later server has, and this client does not know. No server sends this name.
    #[serde(other)]
    Unknown,
}

/// `POST /sandboxes/{id}/rollback`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Rollback {
    /// A snapshot or template, as `name` or `name:tag`.
    #[serde(rename = "snapshotID")]
    #[schema(example = "base")]
    pub snapshot_id: String,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// One item of `GET /lineage`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Relative {
    /// A sandbox's id, or else one that serves only as others' `parent`.
    pub id: String,
    /// What it is.
    pub kind: RelativeKind,
    /// The nearest of its ancestors that is listed too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// A snapshot's names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// A sandbox's state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// When it was made.
    pub created_at: Timestamp,
    /// The size of what it stores and its parent does not.
    pub own_bytes: u64,
}

/// What an item of the lineage is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RelativeKind {
    /// A template or a named snapshot.
    #[default]
    Snapshot,
    /// A state without a name, from which two or more went on.
    Fork,
    /// A sandbox.
    Sandbox,
    /// One that a later server has, and this client does not know. No server sends this name.
    #[serde(other)]
    Unknown,
}

/// `GET /diff`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Diff {
    /// In the order of their paths.
    pub changes: Vec<Change>,
    /// Whether there may be more: it stopped at a limit, or could not read all that there is.
    pub truncated: bool,
}

/// A file that differs in its type, content, mode, owner or link target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Change {
    /// Its absolute path, with a slash at the end if it is a folder.
    pub path: String,
    /// How it differs.
    pub kind: ChangeKind,
    /// Its size in bytes: the later one, unless it was removed.
    pub size: u64,
}

/// How a file differs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ChangeKind {
    /// Only the second has it.
    Added,
    /// Only the first has it.
    Removed,
    /// Both have it.
    #[default]
    Modified,
}

/// `POST /repository/gc`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Collect {
    /// Whether to only count what would be freed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dry_run: Option<bool>,
    /// A node that is gone for good, for which nothing is to be kept any longer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forget_node: Option<String>,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// What a garbage collection found. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Garbage {
    /// How many files it freed, or would have.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// How many files stay.
    pub kept_files: u64,
    /// Their size.
    pub kept_bytes: u64,
    /// The other nodes for whose sake some of those stay.
    pub other_nodes: Vec<String>,
}
