//! What a node needs of a cluster, as one trait for each job. The crate `cluster` implements them with etcd and
//! HTTP, and [`Standalone`] implements them for a node that is in no cluster.
//!
//! If the cluster or another node cannot be reached, the error is an
//! [`Error::ClusterUnavailable`](crate::Error::ClusterUnavailable).

mod messages;
mod standalone;

use std::fmt::Debug;

use async_trait::async_trait;
use node_store::{PeerLocator, Receipt};
use sandbox_model::{Sandbox, SandboxId, WhichCopy};
use snapshot_repo::Committed;

pub use self::messages::{Child, Claim, ClaimStatus, Holdings, IfRunning, Need, Offer};
pub(crate) use self::standalone::Standalone;
use crate::error::Result;

/// How many other nodes are asked for room, one after another, before a move or a fork's child fails.
pub(crate) const NODES_TO_TRY: usize = 3;

/// A cluster, as one of its nodes sees it.
pub trait Cluster: ClaimStore + OtherNodes + ReceiptStore + PeerLocator + Debug {}

impl<T: ClaimStore + OtherNodes + ReceiptStore + PeerLocator + Debug> Cluster for T {}

/// Keeps each sandbox's [`Claim`], which says which node owns the sandbox.
#[async_trait]
pub trait ClaimStore: Send + Sync {
    /// Fails at once if this node knows that it cannot write claims now.
    fn check_writable(&self) -> Result<()>;

    /// Returns what the cluster knows of a sandbox at this moment.
    async fn read(&self, sandbox: &str) -> Result<ClaimStatus>;

    /// Replaces a claim, or with `None` deletes it, unless anything in `seen` has changed. Returns whether it did.
    /// If the old claim was another node's, the sandbox is marked as revoked from that node.
    async fn write(&self, sandbox: &str, seen: &ClaimStatus, claim: Option<&Claim>)
    -> Result<bool>;

    /// Removes the mark that a sandbox was revoked from this node. Call it once the node has dropped the sandbox.
    async fn acknowledge_revocation(&self, sandbox: &str) -> Result<()>;

    /// Lists the sandboxes that this node owns, and those that were revoked from it.
    async fn holdings(&self) -> Result<Holdings>;

    /// Keeps another node from ever joining again. Does nothing and returns `false` if that node is in the cluster,
    /// or still owns a sandbox.
    async fn forget_node(&self, node: &str) -> Result<bool>;
}

/// Chooses and calls the cluster's other nodes.
#[async_trait]
pub trait OtherNodes: Send + Sync {
    /// Fails if this node is in no cluster, and so can never have other nodes.
    fn check_in_cluster(&self) -> Result<()>;

    /// Chooses another node that meets `need` and is not among `tried`, if there is one.
    async fn choose(&self, need: &Need, tried: &[String]) -> Result<Option<String>>;

    /// Has `node` take over one of this node's sandboxes.
    async fn offer(&self, node: &str, offer: &Offer) -> Result<()>;

    /// Has `node` start a child of a fork. If the child may have started although no answer came, the error is
    /// [`Unanswered`](crate::Error::Unanswered).
    async fn start_child(&self, node: &str, child: &Child) -> Result<Sandbox>;

    /// Has `node` commit the present disk of one of its sandboxes, so that this node can read it.
    async fn borrow_disk(&self, node: &str, sandbox: &str) -> Result<Committed>;

    /// Has `node` commit the present content of a copy of a volume in one of its sandboxes, if that has such a copy.
    async fn borrow_copy(
        &self,
        node: &str,
        sandbox: &str,
        which: &WhichCopy,
    ) -> Result<Option<Committed>>;

    /// Whether a sandbox is running, paused or being started on `node`. It is not if that node has left the cluster.
    async fn has_living(&self, node: &str, sandbox: &str) -> Result<bool>;

    /// Returns a sandbox that has the volume with the id `volume` mounted read-only, on any other node that answers.
    async fn find_reader(&self, volume: &str) -> Option<SandboxId>;
}

/// Keeps the receipts of requests that carry an idempotency key.
#[async_trait]
pub trait ReceiptStore: Send + Sync {
    /// Returns the receipt for `key`, once no other node is working on it. If there is none, writes one without
    /// an outcome and returns `None`.
    async fn get_or_insert(&self, key: &str, digest: &str) -> Result<Option<Receipt>>;

    /// Whether [`get_or_insert`](Self::get_or_insert) can wait for another node. A node that shuts down then
    /// abandons the call. Otherwise it finishes the call, so that no receipt is left without its request.
    fn may_wait(&self) -> bool;

    /// Stores `outcome` in this node's receipt for `key`. With `None`, deletes the receipt, so that the
    /// key can be used again.
    async fn complete(&self, key: &str, outcome: Option<String>) -> Result<()>;
}
