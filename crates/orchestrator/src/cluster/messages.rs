//! What nodes store in their cluster and send to each other. Nodes of different releases read each other's
//! messages, so fields are only ever added.

use std::fmt;
use std::time::Duration;

use node_store::Layer;
use sandbox_model::{Record, SandboxId};
use serde::{Deserialize, Serialize};
use snapshot_repo::{Committed, Manifest, Provenance};
use vmm::Machine;

/// Says which node owns a sandbox. The module `claims` has the rules.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub(crate) node: String,
    /// The epoch (version) of the sandbox's record when this claim was written.
    pub(crate) epoch: u64,
    /// A record in the repository with at least this epoch is the sandbox's present state.
    pub(crate) current_from: u64,
    /// Whether the node was still taking the sandbox over.
    pub(crate) is_arriving: bool,
    /// Describes the sandbox, in case its node is lost. If the environment variables were too large to include, this
    /// copy has no restore point either.
    pub(crate) record: Record,
}

impl Claim {
    /// The id of the node that owns the sandbox.
    pub fn node(&self) -> &str {
        &self.node
    }
}

/// Leaves out the record, which has secrets.
impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("node", &self.node)
            .field("epoch", &self.epoch)
            .finish_non_exhaustive()
    }
}

/// What a cluster knows of one sandbox. The default means that it has never heard of the sandbox.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClaimStatus {
    /// The sandbox's claim.
    pub claim: Option<Claim>,
    /// A number that distinguishes this claim from all earlier and later ones.
    pub revision: i64,
    /// Whether the claim's node is no longer in the cluster.
    pub is_orphan: bool,
    /// Whether another node took the sandbox from this one, and this one has not acknowledged that yet.
    pub is_revoked: bool,
}

impl ClaimStatus {
    /// Whether the sandbox belongs to a node other than `node_id`, or was taken from `node_id` and is
    /// still marked as revoked.
    pub(crate) fn is_foreign_to(&self, node_id: &str) -> bool {
        self.is_revoked || self.claim.as_ref().is_some_and(|claim| claim.node != node_id)
    }
}

/// The ids of the sandboxes that a cluster has on record for one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holdings {
    /// Those whose claims name the node.
    pub owned: Vec<String>,
    /// Those that another node has taken from it.
    pub revoked: Vec<String>,
}

/// What a sandbox needs of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Need {
    /// Its size, if it is to run.
    pub machine: Option<Machine>,
    /// The kind of host and engine that captured its memory, if that memory is to be restored.
    pub provenance: Option<Provenance>,
    /// The format version of its snapshot, or 0 if that is not known.
    pub format_version: u32,
    /// The layers that it reads.
    pub layers: Vec<Layer>,
}

impl Need {
    pub(crate) fn to_run(snapshot: &Manifest, layers: Vec<Layer>) -> Self {
        let provenance = snapshot.has_memory().then(|| snapshot.provenance.clone());
        let format_version = snapshot.format_version();
        Self { machine: Some(snapshot.machine), provenance, format_version, layers }
    }
}

/// A node's request that another node takes over one of its sandboxes, which is paused and committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub(crate) sandbox: SandboxId,
    /// The revision of the sandbox's claim. The offer lapses when that changes.
    pub(crate) revision: i64,
    /// Whether the sandbox is about to run, and so needs a reservation.
    pub(crate) needs_room: bool,
    /// Whether the sandbox ran until the move, and is to be resumed without a request.
    pub(crate) runs_on: bool,
}

/// A child of a fork, for which its parent's node has no room.
#[derive(Clone, Serialize, Deserialize)]
pub struct Child {
    pub(crate) record: Record,
    pub(crate) snapshot: Committed,
    pub(crate) timeout: Duration,
}

/// What to do with a sandbox whose node is lost, if the sandbox was not paused and committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IfRunning {
    /// Leave it to its node, which may yet come back.
    Leave,
    /// End it as [lost](crate::Reason::NodeLost).
    End,
}
