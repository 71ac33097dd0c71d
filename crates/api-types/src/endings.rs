//! AgentENV's own additions for sandboxes that have ended.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Why a sandbox ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndReason {
    /// A client asked for it.
    #[default]
    Killed,
    /// Its deadline, its retention or its lifetime ran out.
    TimedOut,
    /// Its kernel panicked.
    GuestPanic,
    /// Its guest halted, powered off or rebooted.
    GuestShutdown,
    /// Its VMM crashed, or something on the host killed that.
    VmmCrash,
    /// The host had no memory for it.
    HostOutOfMemory,
    /// Its disk or its memory could not be served.
    StorageFailure,
    /// Its host went down while it ran.
    NodeLost,
    /// One that a later server has, and this client does not know. No server sends this name.
    #[serde(other)]
    Unknown,
}

/// Whose doing an end was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Blame {
    /// That of what ran in the sandbox, or of its owner.
    #[default]
    Workload,
    /// The platform's. The rollout says nothing about the agent.
    Infrastructure,
    /// One that a later server has, and this client does not know. No server sends this name.
    #[serde(other)]
    Unknown,
}

/// One item of `GET /ended-sandboxes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EndedSandbox {
    /// Its id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// What it came from, as `name:tag`.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The sandbox of which it was a fork.
    #[serde(rename = "parentID", skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
    /// When it was created.
    pub started_at: Timestamp,
    /// When it ended, or when the server found that out.
    pub ended_at: Timestamp,
    /// Why.
    pub end_reason: EndReason,
    /// Whose doing that was.
    pub blame: Blame,
    /// What else is known of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// How often it had been lost and restored before.
    pub restores: u32,
    /// The moment to which a restore takes it back. Without one, it cannot be restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_point: Option<Timestamp>,
    /// Whether its id names its last disk, for a create or a diff.
    pub has_final_disk: bool,
}

/// `GET /ended-sandboxes/{id}`. Its console, kills and commands are the guest's own word.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EndedSandboxDetail {
    /// What it was, and why it ended.
    #[serde(flatten)]
    pub ended: EndedSandbox,
    /// How the platform disturbed it during its life, whatever ended that. Oldest first.
    pub incidents: Vec<Incident>,
    /// The last of what its console and its VMM printed.
    pub console: String,
    /// The processes that its kernel killed for lack of memory, oldest first.
    pub oom_kills: Vec<OomKill>,
    /// The latest commands that it ran, oldest first.
    pub commands: Vec<CommandRun>,
}

/// A way in which the platform disturbed a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Incident {
    /// When the server noticed.
    pub timestamp: Timestamp,
    /// Such as `lost`, `disk_full` or `memory_pressure`.
    pub kind: String,
    /// What happened.
    pub message: String,
}

/// A process that a guest's kernel killed for lack of memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct OomKill {
    /// When.
    pub timestamp: Timestamp,
    /// The kernel's words.
    pub message: String,
}

/// A command that a sandbox ran. One with no `exitCode`, `signal` or `error` was not seen to end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CommandRun {
    /// Its script, or its words.
    pub command: String,
    /// When it started.
    pub started_at: Timestamp,
    /// Its process's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// Its exit code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// Why it could not be run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Whether it was ended for taking too long.
    pub timed_out: bool,
    /// How long it ran, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// The end of its output.
    pub output: String,
}
