//! The keys that a cluster stores in etcd, under `/aenv/<the cluster's name>/`. Each value is JSON.
//!
//! ```text
//! format                       the version of this layout, and the id of the repository
//! members/nodes/<node>         a node's Registration, under its lease
//! members/schedulers/<id>      a scheduler's URL, under its lease
//! members/homes/<node>         the URL of a node that has joined, kept while the node is lost
//! sandboxes/<sandbox>          a claim, which says which node owns the sandbox
//! owned/<node>/<sandbox>       an index of the claims by node, written in the same transaction
//! forfeit/<node>/<sandbox>     the sandbox was revoked from that node, which has yet to drop it
//! forgotten/<node>             marks a node that is not allowed to join again
//! receipts/<sha256 of a key>   the outcome of a request with an idempotency key, under a lease
//! ```

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) const VERSION: u32 = 1;

pub(crate) const FORMAT: &str = "format";
pub(crate) const MEMBERS: &str = "members/";
pub(crate) const NODES: &str = "members/nodes/";
pub(crate) const SCHEDULERS: &str = "members/schedulers/";
pub(crate) const HOMES: &str = "members/homes/";

#[derive(Serialize, Deserialize)]
pub(crate) struct Format {
    pub(crate) version: u32,
    pub(crate) repository: String,
}

/// What a node publishes about itself in etcd. Its load changes too often to be stored there, so schedulers
/// ask the node for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Registration {
    pub(crate) url: String,
    /// A random number that is different for each run of the node's server.
    pub(crate) incarnation: u64,
    /// A digest of the node's API key and cluster secret. `None` if the node is not going to serve requests.
    pub(crate) credentials: Option<String>,
    /// Whether the node has dropped all the sandboxes that were revoked from it. Until then, it is sent no
    /// requests.
    pub(crate) is_serving: bool,
    /// Whether the node is serving and can also start sandboxes.
    pub(crate) is_ready: bool,
    /// Whether the node is ready, and is not being drained.
    pub(crate) takes_work: bool,
    /// The node's [`image_key`](crate::Options::image_key). A gateway needs it to tell which template or
    /// image a create request starts from.
    pub(crate) image_key: Option<String>,
}

/// Whether at least one of `nodes` has published its credentials, and none of the published ones equal
/// `credentials`.
pub(crate) fn credentials_mismatch<'a>(
    credentials: &str,
    nodes: impl IntoIterator<Item = &'a Registration>,
) -> bool {
    let mut told = nodes.into_iter().filter_map(|it| it.credentials.as_deref()).peekable();
    told.peek().is_some() && told.all(|theirs| theirs != credentials)
}

pub(crate) fn node(node: &str) -> String {
    format!("{NODES}{node}")
}

pub(crate) fn home(node: &str) -> String {
    format!("{HOMES}{node}")
}

pub(crate) fn forgotten(node: &str) -> String {
    format!("forgotten/{node}")
}

pub(crate) fn claim(sandbox: &str) -> String {
    format!("sandboxes/{sandbox}")
}

/// The key that lists `sandbox` as owned by `node`. With an empty `sandbox`, it is the prefix of all such
/// keys of that node.
pub(crate) fn owned(node: &str, sandbox: &str) -> String {
    format!("owned/{node}/{sandbox}")
}

/// The key that marks `sandbox` as revoked from `node`. With an empty `sandbox`, it is the prefix of all such
/// keys of that node.
pub(crate) fn revoked(node: &str, sandbox: &str) -> String {
    format!("forfeit/{node}/{sandbox}")
}

pub(crate) fn receipt(key: &str) -> String {
    format!("receipts/{}", hex::encode(Sha256::digest(key)))
}
