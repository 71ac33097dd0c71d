//! What the server answers.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Blame, EndReason, Network, Stage};

/// The body of every failure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Error {
    /// The HTTP status.
    pub code: u16,
    /// The cause.
    pub message: String,
    /// A name for the cause, where a client can act on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
    /// The setting whose limit was met, with the `error_code` `at_capacity`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    /// The sandbox that the proxy could not reach.
    #[serde(rename = "sandboxId", skip_serializing_if = "Option::is_none")]
    pub sandbox_id: Option<String>,
    /// The port on which nothing listened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Why the sandbox has ended, if it has.
    #[serde(rename = "endReason", skip_serializing_if = "Option::is_none")]
    pub end_reason: Option<EndReason>,
    /// Whose doing that was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blame: Option<Blame>,
}

/// What a client needs to use a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Sandbox {
    /// Its id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// The name of the template or snapshot that it came from.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The same name.
    pub alias: String,
    /// The node that has it.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The version of its envd.
    pub envd_version: String,
    /// The domain under which SDKs look for it, unless they are given a sandbox URL.
    pub domain: String,
    /// What its envd demands in `X-Access-Token`. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// What its other ports demand, if they are not public. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
    /// Its number of vCPUs.
    pub cpu_count: u32,
    /// Its memory, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

/// All that the API tells of a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SandboxDetail {
    /// Its identity and size.
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// Whether it runs.
    pub state: State,
    /// When it was created.
    pub started_at: Timestamp,
    /// When it will stop running, or when it did.
    pub end_at: Timestamp,
    /// What happens then.
    pub lifecycle: Lifecycle,
    /// How far its last pause or capture has come, or else what it started from.
    #[serde(default)]
    pub snapshot_stage: Stage,
    /// What its pause saved, while it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    /// Why the server paused it, if nobody asked for that. Its deadline stands, and any use wakes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_by: Option<PausedBy>,
    /// After how many seconds with nothing to do it is paused until its next request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<u64>,
    /// The sandbox of which it is a fork.
    #[serde(rename = "parentID", skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    /// How often it was lost, and restored to an earlier state.
    #[serde(default)]
    pub restores: u32,
    /// True while it is paused, if its agent did not answer just before that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_unresponsive_at_pause: Option<bool>,
    /// The most vCPUs that it can boot with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The most memory that it can boot with, in MiB.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
    /// Its disk's size, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    /// Whether it may reach what `network` does not speak of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// Who reaches it, and what it reaches.
    #[serde(default)]
    pub network: Network,
    /// Its labels.
    pub metadata: BTreeMap<String, String>,
    /// How long it is kept once paused; null means for ever. SDKs need the field even then.
    #[schema(required)]
    pub paused_retention_seconds: Option<u64>,
    /// When it will be deleted; null means never. SDKs need the field even then.
    #[schema(required)]
    pub expires_at: Option<Timestamp>,
}

/// Whether a sandbox runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// It does.
    #[default]
    Running,
    /// It is saved, and can be resumed.
    Paused,
}

/// Why a server paused a sandbox that was meant to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PausedBy {
    /// Its host was short of memory.
    MemoryPressure,
    /// It had nothing to do. Its `state` is `running` all the same.
    Idle,
    /// A cause that a later server has, and this client does not know. No server sends this name.
    #[serde(other)]
    Unknown,
}

/// What a pause saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PauseMode {
    /// The filesystem and the memory.
    Full,
    /// The filesystem alone.
    Filesystem,
}

/// What happens to a sandbox by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Lifecycle {
    /// What happens when its time is up.
    pub on_timeout: OnTimeout,
    /// Whether traffic wakes it from a pause.
    pub auto_resume: bool,
}

/// What happens when a sandbox's time is up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnTimeout {
    /// It is paused.
    #[default]
    Pause,
    /// It ends.
    Kill,
}

/// One child of a fork.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForkResult {
    /// It started.
    Sandbox(Sandbox),
    /// It did not.
    Error(Error),
}

/// A named snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Snapshot {
    /// `name:tag`, which a create takes as its `templateID`.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// Its names, each with its tag.
    pub names: Vec<String>,
    /// The sandbox that it was taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// How far it has come. A snapshot gets its name only once it is committed.
    #[serde(default)]
    pub stage: Stage,
    /// When it was committed.
    pub created_at: Timestamp,
}

/// `GET /node`: how this node runs sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Node {
    /// Its id.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// The server's version.
    pub version: String,
    /// `firecracker` or `qemu`.
    pub engine: Choice,
    /// The engine's version.
    pub engine_version: String,
    /// Whether guests run on KVM. An emulator is not a security boundary.
    pub kvm: bool,
    /// `ublk` or `fuse`.
    pub disk_export: Choice,
}

/// What a node chose, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Choice {
    /// What it chose.
    pub name: String,
    /// Why.
    pub reason: String,
}

impl Choice {
    /// That of `name`, for this `reason`.
    pub fn new(name: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { name: name.into(), reason: reason.into() }
    }
}
