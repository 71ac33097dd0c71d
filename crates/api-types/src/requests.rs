//! The bodies of requests about sandboxes. Timeouts are in seconds, and an optional timeout defaults to 300.
//!
//! Fields that a type does not know are kept in `other`, so that the server can refuse them by name.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::Network;

/// The body of `POST /sandboxes` and `POST /v2/sandboxes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewSandbox {
    /// A template or snapshot, as `name` or `name:tag`, or a pulled image's reference.
    #[serde(rename = "templateID")]
    #[schema(example = "base")]
    pub template_id: String,
    /// How long the sandbox runs, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// The number of vCPUs. If it differs from the template's, the sandbox has to boot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// The memory, in MiB. If it differs from the template's, the sandbox has to boot.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// If false, the sandbox boots from the template's disk, and the template's saved memory is ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// Whether the sandbox pauses (true) or ends (false) at its timeout. The default is a setting of the
    /// server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    /// If false, the pause at the timeout saves only the filesystem.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause_memory: Option<bool>,
    /// Whether incoming traffic resumes the sandbox when it is paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_resume: Option<AutoResume>,
    /// How long the sandbox is kept once it is paused. Null means for ever. The default is a setting of the
    /// server.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>)]
    pub paused_retention_seconds: Option<Option<u64>>,
    /// After this many idle seconds, the sandbox is paused until its next request. Zero means never. The
    /// default is a setting of the server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<u32>,
    /// If false, all outbound traffic is denied except what `network` allows.
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// The settings for inbound and outbound traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<Network>,
    /// Labels, which lists can filter by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// Environment variables for the sandbox's commands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env_vars: Option<BTreeMap<String, String>>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// Whether incoming traffic resumes a paused sandbox.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AutoResume {
    /// True if traffic resumes the sandbox.
    pub enabled: bool,
}

/// The body of `PUT /sandboxes/{id}/paused-retention`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct SetRetention {
    /// How long the sandbox is kept once it is paused. Null means for ever. The field is required even if it
    /// is null.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub paused_retention_seconds: Option<u64>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/connect` and `POST /v2/sandboxes/{id}/connect`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Connect {
    /// The minimum time that the sandbox runs from now, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// If false, a paused sandbox boots from its disk, and its saved memory is discarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// The number of vCPUs that the sandbox boots with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// The memory that the sandbox boots with, in MiB.
    #[serde(rename = "memoryMB", skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u32>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/resume`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Resume {
    /// How long the sandbox runs, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// Whether the sandbox pauses (true) or ends (false) at its timeout. By default it keeps its previous
    /// setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause: Option<bool>,
    /// If false, the sandbox boots from its disk, and its saved memory is discarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/timeout`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct SetTimeout {
    /// How long the sandbox runs from now, in seconds.
    pub timeout: u32,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/refreshes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Refresh {
    /// The minimum time that the sandbox runs from now, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<u32>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/pause`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Pause {
    /// If false, only the filesystem is saved, so a resume boots the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// Whether to refuse the pause if envd, the agent in the guest, does not answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_healthy_guest: Option<bool>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/fork`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Fork {
    /// The number of children, from 1 to 100. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
    /// How long each child runs, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// The body of `POST /sandboxes/{id}/snapshots`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NewSnapshot {
    /// The snapshot's name, as `name` or `name:tag`. The default is a random name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// If false, only the filesystem is saved, so each sandbox made from the snapshot boots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// The fields that this type does not know, kept so that the server can refuse them by name.
    #[serde(flatten)]
    #[schema(ignore)]
    pub other: Map<String, Value>,
}

/// Deserialises a field that is present as `Some`, so that a null field can be told from an absent one.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}
