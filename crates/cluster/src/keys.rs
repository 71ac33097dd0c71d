//! What etcd holds, under `/aenv/<the cluster's name>/`. Each value is JSON.
//!
//! ```text
//! format                       the version of all this, and the id of the repository
//! members/nodes/<node>         a node's Registration, under its lease
//! members/schedulers/<id>      a scheduler's URL, under its lease
//! members/homes/<node>         the URL of a node that has been here, until it is forgotten
//! sandboxes/<sandbox>          a claim
//! owned/<node>/<sandbox>       an index of the claims, written with them
//! forfeit/<node>/<sandbox>     it was taken from that node, which has yet to let go
//! forgotten/<node>             a node that may not come back
//! receipts/<sha256 of a key>   what came of a repeatable request, under a lease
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

/// What a node says of itself. Its load changes too often for etcd, so schedulers ask for that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Registration {
    pub(crate) url: String,
    /// Random for each run of its server.
    pub(crate) incarnation: u64,
    /// A digest of its API key and its secret, if it is to serve.
    pub(crate) credentials: Option<String>,
    /// Whether it has let go of all that was taken from it. Until then, it is sent nothing.
    pub(crate) is_serving: bool,
    /// Whether it can also start sandboxes.
    pub(crate) is_ready: bool,
    /// Whether it is ready, and is not being drained.
    pub(crate) takes_work: bool,
}

/// Whether some of `nodes` tell their credentials, and none has these.
pub(crate) fn is_odd_one_out<'a>(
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

/// With no `sandbox`, it is the prefix of them all.
pub(crate) fn owned(node: &str, sandbox: &str) -> String {
    format!("owned/{node}/{sandbox}")
}

/// With no `sandbox`, it is the prefix of them all.
pub(crate) fn forfeit(node: &str, sandbox: &str) -> String {
    format!("forfeit/{node}/{sandbox}")
}

pub(crate) fn receipt(key: &str) -> String {
    format!("receipts/{}", hex::encode(Sha256::digest(key)))
}
