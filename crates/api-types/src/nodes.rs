//! AgentENV's extensions for the nodes of a cluster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Whether a node accepts new sandboxes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NodeState {
    /// The node accepts sandboxes while it has room.
    #[default]
    Ready,
    /// The node's server is starting or restarting.
    Starting,
    /// The node has been told to move its sandboxes to other nodes.
    Draining,
    /// The node is in the cluster, but does not answer.
    Unreachable,
    /// The node has left the cluster, but the cluster still has a record of it.
    Lost,
    /// A state from a newer server that this client does not know.
    #[serde(other)]
    Unknown,
}

/// The status of one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeStatus {
    /// The node's id, which is the `clientID` of its sandboxes.
    #[serde(rename = "nodeID")]
    pub node_id: String,
    /// Whether the node accepts new sandboxes.
    pub state: NodeState,
    /// The URL at which the rest of the cluster reaches the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The node's load. It is absent if the node does not answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<NodeLoad>,
}

/// The load on a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeLoad {
    /// The number of sandboxes that are running, idle or starting.
    pub running: u32,
    /// The number of the node's other sandboxes, which are paused.
    pub paused: u32,
    /// The total memory size of the sandboxes that `running` counts, in MiB.
    #[serde(rename = "promisedMemoryMB")]
    pub promised_memory_mb: u64,
    /// How much more of the host's memory may be used before the node refuses sandboxes, in MiB.
    #[serde(rename = "freeMemoryMB")]
    pub free_memory_mb: u64,
    /// The host's total memory, in MiB.
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    /// The host's number of CPUs.
    pub cpu_count: u32,
    /// The recent CPU usage, as a percentage of all CPUs, from 0 to 100.
    pub cpu_used_pct: f32,
}

/// The result of draining a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Drained {
    /// The sandboxes that are on other nodes now.
    pub moved: Vec<String>,
    /// The sandboxes that could not be moved and are unchanged, each with the cause.
    pub failed: BTreeMap<String, String>,
}

/// The result of adopting a node's sandboxes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Adopted {
    /// The sandboxes that this server took over, each in the state of its last pause that reached the repository.
    pub adopted: Vec<String>,
    /// The sandboxes that could not be adopted and stay in the repository unchanged, each with the cause.
    pub failed: BTreeMap<String, String>,
}
