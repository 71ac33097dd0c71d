//! The bodies of requests about sandboxes. Timeouts are in seconds, and an optional timeout defaults to 300.
//!
//! Fields that a type does not know are kept in `other`, so that the server can refuse them by name.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{Network, NewMount};

/// The body of `POST /sandboxes` and `POST /v2/sandboxes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NewSandbox {
    /// A template or snapshot, as `name` or `name:tag`, or a pulled image's reference.
    #[serde(rename = "templateID")]
    #[schema(example = "base")]
    pub template_id: String,
    /// The time until the sandbox times out, in seconds. The default is 300. The sandbox then pauses or ends,
    /// according to `autoPause`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// The number of vCPUs. The default is the template's. With any other number, the sandbox boots from the
    /// template's disk instead of starting from its saved memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// The memory, in MiB. The default is the template's. With any other size, the sandbox boots from the
    /// template's disk instead of starting from its saved memory.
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
    /// Whether incoming traffic resumes the sandbox when it is paused. By default it does not. Enabling this is
    /// refused if `autoPause` or `autoPauseMemory` is false.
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
    /// Up to four volumes to mount.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_mounts: Option<Vec<NewMount>>,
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

/// The body of `POST /sandboxes/{id}/connect` and `POST /v2/sandboxes/{id}/connect`. A restore of an ended sandbox
/// takes the same body.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Connect {
    /// The minimum time from now until the sandbox times out, in seconds. The default is 300. If the sandbox is
    /// running and has more time left, its deadline does not change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
    /// If false, a paused sandbox boots from its disk, and its saved memory is discarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<bool>,
    /// A new number of vCPUs for a paused sandbox. Only a boot can change it, so if the pause saved the memory,
    /// `memory` must be false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_count: Option<u32>,
    /// A new memory size for a paused sandbox, in MiB. Only a boot can change it, so if the pause saved the memory,
    /// `memory` must be false.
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
    /// The time until the sandbox times out, in seconds. The default is 300. The sandbox then pauses or ends,
    /// according to `autoPause`.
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
    /// The time from now until the sandbox times out, in seconds. The sandbox then pauses or ends, according to its
    /// `autoPause` setting.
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
    /// The minimum time from now until the sandbox times out, in seconds. The default is 300. If the sandbox is
    /// running and has more time left, its deadline does not change.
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
    /// The time until each child times out, in seconds. The default is 300, whatever the parent's timeout. A child
    /// then pauses or ends, according to the `autoPause` setting that it inherits from the parent.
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
    /// The snapshot's name, as `name` or `name:tag`. The default is a random name. A name that is already in use
    /// moves to the new snapshot.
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

/// Deserialises a field that is present as `Some`, so that a null field can be distinguished from an absent one.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}
