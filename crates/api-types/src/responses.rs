//! The bodies of the server's responses.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Blame, EndReason, Network, Stage};

/// The body of every error response.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Error {
    /// The HTTP status.
    pub code: u16,
    /// The cause.
    pub message: String,
    /// A machine-readable name for the cause, if it is one that a client can act on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_code: Option<String>,
    /// The setting whose limit was reached, if `error_code` is `at_capacity`.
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
    /// Who is responsible for the sandbox's end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blame: Option<Blame>,
}

/// What a client needs to use a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Sandbox {
    /// The sandbox's id.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// The name of the template or snapshot that the sandbox came from.
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The same as `templateID`.
    pub alias: String,
    /// The id of the node that holds the sandbox.
    #[serde(rename = "clientID")]
    pub client_id: String,
    /// The version of envd, the agent in the guest.
    pub envd_version: String,
    /// The domain under which SDKs reach the sandbox, unless they are given a sandbox URL.
    pub domain: String,
    /// The token that envd requires in `X-Access-Token`. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// The token that the sandbox's other ports require, if they are not public. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
    /// The sandbox's number of vCPUs.
    pub cpu_count: u32,
    /// The sandbox's memory, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
}

/// The full description of a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SandboxDetail {
    /// The sandbox's identity and size.
    #[serde(flatten)]
    pub sandbox: Sandbox,
    /// Whether the sandbox is running or paused.
    pub state: State,
    /// When the sandbox was created.
    pub started_at: Timestamp,
    /// When the sandbox will stop running, or when it stopped.
    pub end_at: Timestamp,
    /// What happens to the sandbox at its timeout, and whether traffic resumes it.
    pub lifecycle: Lifecycle,
    /// How durable the sandbox's latest pause or snapshot is. If it has had none, this describes the snapshot
    /// that it started from.
    #[serde(default)]
    pub snapshot_stage: Stage,
    /// What the pause saved. It is present only while the sandbox is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_mode: Option<PauseMode>,
    /// Why the server paused the sandbox before its deadline, if no client asked for the pause. The deadline still
    /// applies, and a request that needs the guest resumes the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_by: Option<PausedBy>,
    /// After this many idle seconds, the sandbox is paused until its next request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<u64>,
    /// The sandbox that this one was forked from.
    #[serde(rename = "parentID", skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    /// How many times the sandbox was restored after an unplanned end, such as a crash.
    #[serde(default)]
    pub restores: u32,
    /// Whether the platform has not disturbed the sandbox so far. Only then can its rollout be scored.
    #[serde(default)]
    pub sound: bool,
    /// How the platform has disturbed the sandbox, oldest first.
    #[serde(default)]
    pub incidents: Vec<crate::Incident>,
    /// True while the sandbox is paused, if envd did not answer just before the pause.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_unresponsive_at_pause: Option<bool>,
    /// The most vCPUs that the sandbox can boot with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_cpu_count: Option<u32>,
    /// The most memory that the sandbox can boot with, in MiB.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    pub max_memory_mb: Option<u32>,
    /// The sandbox's disk size, in MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u64,
    /// Whether the sandbox may reach destinations that `network` neither allows nor denies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// The settings for inbound and outbound traffic.
    #[serde(default)]
    pub network: Network,
    /// The sandbox's volumes.
    #[serde(default)]
    pub volume_mounts: Vec<crate::VolumeMount>,
    /// The sandbox's labels.
    pub metadata: BTreeMap<String, String>,
    /// How long the sandbox is kept once it is paused. Null means for ever. It is always sent, because SDKs
    /// require it.
    #[schema(required)]
    pub paused_retention_seconds: Option<u64>,
    /// When the sandbox will be deleted. Null means never. It is always sent, because SDKs require it.
    #[schema(required)]
    pub expires_at: Option<Timestamp>,
}

/// Whether a sandbox is running or paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// The sandbox is running.
    #[default]
    Running,
    /// The sandbox is saved, and can be resumed.
    Paused,
}

/// Why a server paused a sandbox that was meant to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PausedBy {
    /// The host was short of memory.
    MemoryPressure,
    /// The sandbox was idle. Its `state` is still reported as `running`.
    Idle,
    /// A value from a newer server that this client does not know. No server sends the name `unknown` itself.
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

/// What happens to a sandbox automatically.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Lifecycle {
    /// What happens when the sandbox's timeout expires.
    pub on_timeout: OnTimeout,
    /// Whether incoming traffic resumes the sandbox when it is paused.
    pub auto_resume: bool,
}

/// What happens when a sandbox's timeout expires.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OnTimeout {
    /// The sandbox is paused.
    #[default]
    Pause,
    /// The sandbox ends.
    Kill,
}

/// The outcome for one child of a fork.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForkResult {
    /// The child started.
    Sandbox(Sandbox),
    /// The child failed to start.
    Error(Error),
}

/// A named snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Snapshot {
    /// The snapshot's name, as `name:tag`. A create accepts it as `templateID`.
    #[serde(rename = "snapshotID")]
    pub snapshot_id: String,
    /// A list that holds the same name as `snapshotID`.
    pub names: Vec<String>,
    /// The sandbox that the snapshot was taken of.
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    /// How durable the snapshot is. A snapshot gets its name only once it is in the repository, so this is always
    /// `committed`.
    #[serde(default)]
    pub stage: Stage,
    /// When the snapshot was committed, that is, stored in the repository.
    pub created_at: Timestamp,
}

/// The response to `GET /node`, which says how this node runs sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Node {
    /// The node's id.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// The server's version.
    pub version: String,
    /// The VMM that runs the VMs: `firecracker` or `qemu`.
    pub engine: Choice,
    /// The engine's version.
    pub engine_version: String,
    /// Whether guests run on KVM. An emulator is not a security boundary.
    pub kvm: bool,
    /// How disks are exported to the VMs: `ublk` or `fuse`.
    pub disk_export: Choice,
}

/// An option that a node uses, such as its VM engine, and why it was chosen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Choice {
    /// The name of the option that was chosen.
    pub name: String,
    /// Why it was chosen.
    pub reason: String,
}

impl Choice {
    /// Records that `name` was chosen for `reason`.
    pub fn new(name: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { name: name.into(), reason: reason.into() }
    }
}
