//! AgentENV's own additions for the nodes of a cluster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Whether a node takes sandboxes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NodeState {
    /// It does, while it has room.
    #[default]
    Ready,
    /// Its server is starting or restarting.
    Starting,
    /// It has been told to move its sandboxes away.
    Draining,
    /// It is in the cluster, and does not answer.
    Unreachable,
    /// It has left the cluster, and has not been forgotten.
    Lost,
    /// A state from a later release.
    #[serde(other)]
    Unknown,
}

/// One node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its id, which is the `clientID` of its sandboxes.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// Whether it takes sandboxes.
    pub state: NodeState,
    /// Where the rest of its cluster reaches it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// How full it is, if it answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<NodeLoad>,
}

/// How full a node is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeLoad {
    /// Its sandboxes that run, are idle or are starting.
    pub running: u32,
    /// Its others.
    pub paused: u32,
    /// The memory that the former have been given.
    #[serde(rename = "promisedMemoryMB")]
    pub promised_memory_mb: u64,
    /// How much more of the host's memory may be used before it refuses sandboxes.
    #[serde(rename = "freeMemoryMB")]
    pub free_memory_mb: u64,
    /// The host's memory.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    /// The host's CPUs.
    pub cpu_count: u32,
    /// The share of them that was busy lately, from 0 to 100.
    pub cpu_used_pct: f32,
}

/// What came of a drain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Drained {
    /// The sandboxes that are on other nodes now.
    pub moved: Vec<String>,
    /// Those that are still there, as they were, each with the cause.
    pub failed: BTreeMap<String, String>,
}

/// What came of an adoption.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Adopted {
    /// The sandboxes that the server has now, each as it was at its last committed pause.
    pub adopted: Vec<String>,
    /// Those that stay in the repository as they were, each with the cause.
    pub failed: BTreeMap<String, String>,
}
