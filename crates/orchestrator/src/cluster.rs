//! What a node needs of a cluster, if it is in one.
//!
//! The cluster keeps a [`Claim`] for each sandbox, which names its node. That node renews the claim
//! before it runs or changes a paused sandbox, and so learns in time if that is no longer its to do.
//! [`claims`] has the rules, and [`arrival`] the ways in which a sandbox comes from another node.

pub(crate) mod arrival;
pub(crate) mod claims;
pub(crate) mod drain;
pub(crate) mod load;
pub(crate) mod spill;

use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use snapshot_repo::Committed;

pub use self::claims::Claim;
pub use self::drain::Drained;
pub use self::load::{Layer, Load, Need};
use crate::error::Result;
use crate::sandbox::{Record, Sandbox};

/// How many nodes are asked for room, one after another.
pub(crate) const TRIES: usize = 3;

/// A cluster, as one of its nodes sees it. What cannot be reached is an
/// [`Error::ClusterUnavailable`](crate::Error::ClusterUnavailable).
#[async_trait]
pub trait Cluster: Debug + Send + Sync {
    /// Fails at once if this node knows that it cannot write claims now.
    fn check(&self) -> Result<()>;

    /// The latest word on a sandbox.
    async fn read(&self, sandbox: &str) -> Result<Standing>;

    /// Replaces or removes a claim, unless anything in `seen` has changed, and says whether it did.
    /// If the old claim was another node's, the sandbox is forfeit for that node from then on.
    async fn write(&self, sandbox: &str, seen: &Standing, claim: Option<&Claim>) -> Result<bool>;

    /// Notes that this node has let go of a sandbox that was forfeit.
    async fn acknowledge(&self, sandbox: &str) -> Result<()>;

    /// The sandboxes that are this node's, and those that are forfeit for it.
    async fn holdings(&self) -> Result<[Vec<String>; 2]>;

    /// Keeps another node from ever coming back. Gives `false` if it is here, or still owns a sandbox.
    async fn forget(&self, node: &str) -> Result<bool>;

    /// Chooses another node that is not among `tried`, if there is one.
    async fn place(&self, need: &Need, tried: &[String]) -> Result<Option<String>>;

    /// Has `node` [accept](crate::Orchestrator::accept) a sandbox.
    async fn offer(&self, node: &str, offer: &Offer) -> Result<()>;

    /// Has `node` [start](crate::Orchestrator::receive) a child of a fork. If that may have
    /// happened unheard, the error is [`Unanswered`](crate::Error::Unanswered).
    async fn send(&self, node: &str, child: &Child) -> Result<Sandbox>;

    /// Has `node` [lend](crate::Orchestrator::lend) the state of one of its sandboxes.
    async fn borrow(&self, node: &str, sandbox: &str) -> Result<Committed>;

    /// For each of `layers`, the addresses of some other nodes that may have it cached.
    async fn peers(&self, layers: &[Layer]) -> Result<Vec<Vec<String>>>;

    /// Gives the receipt for `key`, once nobody works under it any more, or else writes one.
    async fn claim_key(&self, key: &str, digest: &str) -> Result<Option<Receipt>>;

    /// Completes the receipt that this node wrote. Without an outcome, it frees the key.
    async fn settle_key(&self, key: &str, outcome: Option<String>) -> Result<()>;
}

/// What a cluster knows of one sandbox. The default is that it has never heard of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Standing {
    /// Its claim.
    pub claim: Option<Claim>,
    /// Tells that claim from all earlier and later ones.
    pub revision: i64,
    /// Whether the claim's node is no longer in the cluster.
    pub is_orphan: bool,
    /// Whether it was taken from this node, which has yet to let go of it.
    pub is_forfeit: bool,
}

/// What is kept of a [repeatable request](crate::Orchestrator::once).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// Tells the request from others.
    pub digest: String,
    /// What came of it, if that is known.
    pub outcome: Option<String>,
}

/// A node's consent that another takes one of its sandboxes, which is paused and committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub(crate) sandbox: String,
    /// Of the claim. The offer lapses when that changes.
    pub(crate) revision: i64,
    /// Whether it is about to run.
    pub(crate) needs_room: bool,
    /// Whether it ran until the move, and goes on without a request.
    pub(crate) runs_on: bool,
}

/// A child of a fork, for which its parent's node has no room.
#[derive(Clone, Serialize, Deserialize)]
pub struct Child {
    pub(crate) record: Record,
    pub(crate) snapshot: Committed,
    pub(crate) timeout: Duration,
}

/// What to do with a sandbox whose node is lost, if it was not paused and committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IfRunning {
    /// Leave it to its node, which may yet come back.
    Leave,
    /// End it as [lost](crate::Reason::NodeLost).
    End,
}
