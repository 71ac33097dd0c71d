//! AgentENV's extensions for stored state: rollback, lineage, diffs and garbage collection.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::State;

/// How durable a snapshot is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stage {
    /// The snapshot can be used on its node, but may not survive a power cut.
    #[default]
    Captured,
    /// The snapshot is on its node's disk, and survives a power cut.
    Durable,
    /// The snapshot is in the repository, and so survives the loss of its node.
    Committed,
    /// A value from a newer server that this client does not know. No server sends the name `unknown` itself.
    #[serde(other)]
    Unknown,
}

/// The body of `POST /sandboxes/{id}/rollback`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Rollback {
    /// The snapshot or template to roll back to, as `name` or `name:tag`.
    #[serde(rename = "snapshotID")]
    #[schema(example = "base")]
    pub snapshot_id: String,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// One item of `GET /lineage`, which lists snapshots and sandboxes with what each descends from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Relative {
    /// For a sandbox, its id. For other items, an id whose only use is to be the `parent` of others.
    pub id: String,
    /// The kind of item.
    pub kind: RelativeKind,
    /// The id of the item's nearest ancestor that is also in the list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    /// A snapshot's names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// A sandbox's state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// When the item was created.
    pub created_at: Timestamp,
    /// The number of bytes that the item stores in addition to what its parent stores.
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
    /// An unnamed state from which two or more items descend.
    Fork,
    /// A sandbox.
    Sandbox,
    /// A value from a newer server that this client does not know. No server sends the name `unknown` itself.
    #[serde(other)]
    Unknown,
}

/// The response to `GET /diff`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Diff {
    /// The files that differ, ordered by path.
    pub changes: Vec<Change>,
    /// Whether the list may be incomplete, because the comparison reached a limit or could not read everything.
    pub truncated: bool,
}

/// A file that differs in its type, content, mode, owner or link target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Change {
    /// The file's absolute path, with a trailing slash if it is a folder.
    pub path: String,
    /// How the file differs.
    pub kind: ChangeKind,
    /// The file's size in bytes on the `to` side, or on the `from` side if it was removed.
    pub size: u64,
}

/// How a file differs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ChangeKind {
    /// The file exists only on the `to` side.
    Added,
    /// The file exists only on the `from` side.
    Removed,
    /// The file exists on both sides, but differs.
    #[default]
    Modified,
}

/// The body of `POST /repository/gc`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Collect {
    /// Whether to only count what would be freed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dry_run: Option<bool>,
    /// The id of a node that is gone for good. Everything that the repository keeps for that node is released.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forget_node: Option<String>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// What a garbage collection found. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Garbage {
    /// The number of files that were freed, or that would be in a dry run.
    pub files: u64,
    /// The total size of the freed files.
    pub bytes: u64,
    /// The number of files that are kept.
    pub kept_files: u64,
    /// The total size of the kept files.
    pub kept_bytes: u64,
    /// The other nodes for which some of the files are kept.
    pub other_nodes: Vec<String>,
}
