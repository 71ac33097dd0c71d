//! AgentENV's own additions for acting on all that matches a filter.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::State;

/// Which sandboxes or snapshots. Each part that is given must match.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Selection {
    /// Labels. A snapshot has those of the sandbox that it was taken of.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// What the sandbox came from, as `name` or `name:tag`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// The least age. That of a paused sandbox counts from its pause, and of an ended one from its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub older_than_seconds: Option<u32>,
    /// Must be true if nothing else narrows the choice, so that an empty filter harms nothing.
    pub all: bool,
    /// Whether only to say what matches.
    pub dry_run: bool,
}

/// What to do to each sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CleanupAction {
    /// Pause it, if it runs.
    #[default]
    Pause,
    /// End it.
    Kill,
    /// Forget it, if it has ended, and so free what it could be restored from.
    Forget,
}

/// `POST /cleanup/sandboxes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CleanSandboxes {
    /// What to do.
    pub action: CleanupAction,
    /// Only to those in this state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// To which.
    #[serde(flatten)]
    pub selection: Selection,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// `POST /cleanup/snapshots`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CleanSnapshots {
    /// Which to delete. Templates that were built or pulled never match.
    #[serde(flatten)]
    pub selection: Selection,
    /// Any other fields.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// What came of a clean-up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Cleaned {
    /// The ids or names of those to which it was done, or in a dry run would be. Oldest first.
    pub done: Vec<String>,
    /// Whether nothing was really done.
    #[serde(rename = "dryRun")]
    pub dry_run: bool,
    /// The others that matched, each with the cause.
    pub failed: BTreeMap<String, String>,
}
