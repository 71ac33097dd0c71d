//! AgentENV's extensions for acting on every sandbox or snapshot that matches a filter.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::State;

/// A filter for sandboxes or snapshots. Every field that is given must match.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Selection {
    /// Labels that must all match. A snapshot has the labels of the sandbox that it was taken of.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// The template or snapshot that the sandbox came from, as `name` or `name:tag`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// The minimum age. A paused sandbox's age counts from its pause, and an ended sandbox's from its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub older_than_seconds: Option<u32>,
    /// Must be true if no other field narrows the selection, so that an empty filter cannot match everything
    /// by accident.
    pub all: bool,
    /// Whether to only report what matches, and change nothing.
    pub dry_run: bool,
}

/// What to do to each sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CleanupAction {
    /// Pause the sandbox, if it is running.
    #[default]
    Pause,
    /// End the sandbox.
    Kill,
    /// Forget the sandbox if it has ended, which frees the state that it could be restored from.
    Forget,
}

/// The body of `POST /cleanup/sandboxes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CleanSandboxes {
    /// What to do to each sandbox that matches.
    pub action: CleanupAction,
    /// Match only sandboxes in this state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// Which sandboxes to act on.
    #[serde(flatten)]
    pub selection: Selection,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /cleanup/snapshots`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct CleanSnapshots {
    /// Which snapshots to delete. Templates that were built or pulled never match.
    #[serde(flatten)]
    pub selection: Selection,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The result of a clean-up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Cleaned {
    /// The ids or names that were acted on, or that would be in a dry run. Oldest first.
    pub done: Vec<String>,
    /// Whether this was a dry run, which changed nothing.
    #[serde(rename = "dryRun")]
    pub dry_run: bool,
    /// The ids or names that matched but could not be acted on, each with the cause.
    pub failed: BTreeMap<String, String>,
}
