//! The two choices that decide what a pause or a deadline does to a sandbox.

use serde::{Deserialize, Serialize};

/// What happens to a running sandbox at its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnTimeout {
    /// The sandbox is paused.
    Pause,
    /// The sandbox ends.
    Kill,
}

/// What a pause or a snapshot saves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// The disk and the memory, so that processes continue where they were.
    #[default]
    Full,
    /// The disk alone, from which the machine boots afresh.
    Filesystem,
}
