//! AgentENV's extensions for sandboxes that have ended.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Why a sandbox ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndReason {
    /// A client killed the sandbox.
    #[default]
    Killed,
    /// The sandbox's deadline, its retention while paused, or its maximum lifetime ran out.
    TimedOut,
    /// The guest's kernel panicked.
    GuestPanic,
    /// The guest halted, powered off or rebooted.
    GuestShutdown,
    /// The sandbox took most of its host's memory, and was killed for that.
    UsedUpHostMemory,
    /// The VMM crashed, or something on the host killed it.
    VmmCrash,
    /// The host ran out of memory for the sandbox.
    HostOutOfMemory,
    /// The host could not serve the sandbox's disk or memory.
    StorageFailure,
    /// The host went down while the sandbox was running.
    NodeLost,
    /// A value from a newer server that this client does not know. No server sends the name `unknown` itself.
    #[serde(other)]
    Unknown,
}

/// Who is responsible for the end of a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Blame {
    /// The code that ran in the sandbox, or the sandbox's owner.
    #[default]
    Workload,
    /// The platform, such as the host or its storage. The code that ran in the sandbox is not at fault.
    Infrastructure,
    /// A value from a newer server that this client does not know. No server sends the name `unknown` itself.
    #[serde(other)]
    Unknown,
}

/// One item of `GET /ended-sandboxes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EndedSandbox {
    /// The sandbox's id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// The template or snapshot that the sandbox came from, as `name:tag`.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The sandbox that this one was forked from.
    #[serde(rename = "parentID", skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    /// The sandbox's labels.
    pub metadata: BTreeMap<String, String>,
    /// When the sandbox was created.
    pub started_at: Timestamp,
    /// When the sandbox ended, or when the server noticed that it had.
    pub ended_at: Timestamp,
    /// Why the sandbox ended.
    pub end_reason: EndReason,
    /// Who is responsible for the end.
    pub blame: Blame,
    /// Whether the sandbox's rollout can be scored: the blame is the workload's, and there was no incident.
    #[serde(default)]
    pub sound: bool,
    /// The sandbox's volumes, with what became of its writes to them.
    #[serde(default)]
    pub volume_mounts: Vec<crate::VolumeMount>,
    /// Further details of the cause, if any are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// How many times the sandbox had been restored after earlier ends, such as crashes.
    pub restores: u32,
    /// The moment that a restore takes the sandbox back to. If it is absent, the sandbox cannot be restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_point: Option<Timestamp>,
    /// Whether the sandbox's last disk was kept. If so, the sandbox's id refers to that disk when it is given as
    /// the `templateID` of a new sandbox, or as a side of a diff.
    pub has_final_disk: bool,
}

/// The response to `GET /ended-sandboxes/{id}`. `console`, `oomKills` and `commands` are reported by the
/// guest, and are not verified.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct EndedSandboxDetail {
    /// The sandbox, and why it ended.
    #[serde(flatten)]
    pub ended: EndedSandbox,
    /// The platform's faults that affected the sandbox during its life, whether or not they ended it. Oldest
    /// first.
    pub incidents: Vec<Incident>,
    /// The last output of the guest's console and of the VMM.
    pub console: String,
    /// The processes that the guest's kernel killed for lack of memory, oldest first.
    pub oom_kills: Vec<OomKill>,
    /// The last commands that the sandbox ran, oldest first.
    pub commands: Vec<CommandRun>,
}

/// An event in which the platform disturbed a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Incident {
    /// When the server noticed.
    pub timestamp: Timestamp,
    /// The kind of incident, such as `lost`, `disk_full` or `memory_pressure`.
    pub kind: String,
    /// What happened.
    pub message: String,
}

/// A process that a guest's kernel killed for lack of memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct OomKill {
    /// When the process was killed.
    pub timestamp: Timestamp,
    /// The kernel's log message.
    pub message: String,
}

/// A command that a sandbox ran. If it has no `exitCode`, `signal` or `error`, its end was not observed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct CommandRun {
    /// The command's shell script, or its program and arguments.
    pub command: String,
    /// When the command started.
    pub started_at: Timestamp,
    /// The process id in the guest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// The exit code, if the command exited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that ended the command.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// Why the command could not be run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Whether the command was killed for taking too long.
    pub timed_out: bool,
    /// How long the command ran, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// The end of the command's output.
    pub output: String,
}
