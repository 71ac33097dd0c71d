//! Which node owns a sandbox, and how the others are kept from acting on it.
//!
//! | A node that is about to | First |
//! |---|---|
//! | list a new sandbox, or run, change or end a paused one | [renews](renew) its claim, with a new epoch |
//! | write a sandbox's state to the repository | [confirms](confirm) that the claim is still its own |
//! | take a sandbox from another | replaces the claim, with an epoch that the other cannot reach |
//!
//! A pause writes no claim. It gives the sandbox's record the next epoch, so a record in the repository is
//! the sandbox's present state exactly if no renewal has passed its epoch.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Cluster, IfRunning, Standing, TRIES, arrival};
use crate::ending::Ending;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::sandbox::Record;
use crate::{publish, random};

/// Variables that take more bytes stay out of a claim.
const MAX_VARIABLES: usize = 32 << 10;
const RECONCILED_AT_ONCE: usize = 16;
const HAS_JOINED: &str = "in a cluster";

/// Which node owns a sandbox. It is a stored format: its fields are only ever added to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub(super) node: String,
    /// The sandbox's epoch when this was written.
    pub(super) epoch: u64,
    /// A record in the repository with at least this epoch is the sandbox's present state.
    pub(super) current_from: u64,
    /// Whether its node was still taking it over.
    pub(super) is_arriving: bool,
    /// For telling of the sandbox if its node is lost. It has no durable snapshot if it is not whole.
    pub(super) record: Record,
}

impl Claim {
    /// The id of the node.
    pub fn node(&self) -> &str {
        &self.node
    }

    fn new(node: &Node, mut record: Record) -> Self {
        record.placement = None;
        if record.env_vars.iter().map(|(name, it)| name.len() + it.len()).sum::<usize>()
            > MAX_VARIABLES
        {
            (record.env_vars, record.durable, record.anchor) = Default::default();
        }
        let (node, epoch) = (node.store.node_id.clone(), record.epoch);
        Self { node, epoch, current_from: epoch, is_arriving: false, record }
    }
}

impl std::fmt::Debug for Claim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut claim = f.debug_struct("Claim");
        claim.field("node", &self.node).field("epoch", &self.epoch).finish_non_exhaustive()
    }
}

impl Standing {
    /// Whether the sandbox is another node's, or has been since this node had it.
    pub(crate) fn is_foreign(&self, node: &Node) -> bool {
        self.is_forfeit || self.claim.as_ref().is_some_and(|it| it.node != node.store.node_id)
    }
}

pub(super) fn contended(id: &str) -> Error {
    Error::ClusterUnavailable(format!("the claim on sandbox {id} keeps changing"))
}

/// Claims a sandbox that is about to be listed.
pub(crate) async fn enter(node: &Node, record: &mut Record) -> Result<()> {
    let Some(cluster) = node.cluster() else { return Ok(()) };
    let claim = Claim::new(node, Record { epoch: record.epoch + 1, ..record.clone() });
    if record.sandbox.restores == 0
        && cluster.write(&record.sandbox.id, &Standing::default(), Some(&claim)).await?
    {
        record.epoch = claim.epoch;
        return Ok(());
    }
    renew(node, record).await
}

/// Gives `record` a new epoch. After this, nothing that is in the repository passes for its state.
pub(crate) async fn renew(node: &Node, record: &mut Record) -> Result<()> {
    let Some(cluster) = node.cluster() else { return Ok(()) };
    cluster.check()?;
    let id = record.sandbox.id.clone();
    for _ in 0..TRIES {
        let seen = confirm_with(cluster, node, &id).await?;
        let epoch = record.epoch.max(seen.claim.as_ref().map_or(0, |it| it.epoch)) + 1;
        let claim = Claim::new(node, Record { epoch, ..record.clone() });
        if cluster.write(&id, &seen, Some(&claim)).await? {
            record.epoch = epoch;
            return Ok(());
        }
    }
    Err(contended(&id))
}

/// Fails unless the sandbox is still this node's.
pub(crate) async fn confirm(node: &Node, id: &str) -> Result<Standing> {
    match node.cluster() {
        Some(cluster) => confirm_with(cluster, node, id).await,
        None => Ok(Standing::default()),
    }
}

async fn confirm_with(cluster: &dyn Cluster, node: &Node, id: &str) -> Result<Standing> {
    let seen = cluster.read(id).await?;
    if seen.is_foreign(node) { Err(Error::Moved(id.to_owned())) } else { Ok(seen) }
}

/// The claim outlasts such an ending, so that a restore outlasts this node.
fn keeps_claim(ending: &Ending) -> bool {
    ending.reason.is_infrastructure() && ending.record.durable.is_some()
}

/// Makes this node and the cluster agree on one sandbox, and gives the node that has it, if any does.
///
/// With `orphans`, this node takes it over if its own is lost.
pub(crate) async fn settle(
    node: &Arc<Node>,
    id: &str,
    orphans: Option<IfRunning>,
) -> Result<Option<String>> {
    let Some(cluster) = node.cluster().filter(|_| random::is_id(id)) else { return Ok(None) };
    let _only_one = node.moves.lock(id).await;
    for _ in 0..TRIES {
        let seen = let_go_if_foreign(node, cluster, id).await?;
        let Some(claim) = &seen.claim else { return Ok(None) };
        let ending = node.store.database(|db| db.ending(id))?;
        let if_running = match orphans {
            _ if seen.is_foreign(node) => orphans.filter(|_| seen.is_orphan),
            _ if node.sandboxes().contains_key(id) || ending.as_ref().is_some_and(keeps_claim) => {
                None
            }
            _ if claim.is_arriving && ending.is_none() => Some(IfRunning::End),
            _ if cluster.write(id, &seen, None).await? => return Ok(None),
            _ => continue,
        };
        let Some(if_running) = if_running else { return Ok(Some(claim.node.clone())) };
        match Box::pin(arrival::take(node, cluster, id, &seen, if_running, false)).await? {
            arrival::Outcome::Taken => return Ok(Some(node.store.node_id.clone())),
            arrival::Outcome::Left => return Ok(Some(claim.node.clone())),
            arrival::Outcome::Overtaken => {}
        }
    }
    Err(contended(id))
}

/// Gives a standing that is not forfeit. The caller holds the sandbox's lock in [`Node::moves`].
pub(super) async fn let_go_if_foreign(
    node: &Arc<Node>,
    cluster: &dyn Cluster,
    id: &str,
) -> Result<Standing> {
    let mut seen = cluster.read(id).await?;
    if seen.is_foreign(node) {
        let listed = node.sandboxes().get(id).cloned();
        if let Some(sandbox) = listed {
            match sandbox.give_up(node).await {
                Err(Error::Moved(_) | Error::Ended { .. } | Error::NoSuchSandbox(_)) => {}
                outcome => outcome?,
            }
        }
    }
    if seen.is_forfeit {
        // Once the cluster has forgotten, no power cut may bring it back.
        let owned = id.to_owned();
        node.blocking(move |node| node.store.disown(&owned)).await?;
        cluster.acknowledge(id).await?;
        seen.is_forfeit = false;
    }
    Ok(seen)
}

/// Only a cluster can say whether the sandboxes that a node had there are still its own.
pub(crate) fn check_membership(node: &Node, sandboxes: usize) -> Result<()> {
    if node.cluster().is_some() || !has_joined(node)? {
        return Ok(());
    }
    if sandboxes > 0 {
        return Err(Error::Invalid(format!(
            "this home has {sandboxes} sandboxes of a cluster, which may be on other nodes by now: serve it with --etcd, and drain it first if it is to leave"
        )));
    }
    node.store.database(|db| db.put_fact(HAS_JOINED, "false"))
}

fn has_joined(node: &Node) -> Result<bool> {
    Ok(node.store.database(|db| db.fact(HAS_JOINED))?.is_some_and(|it| it == "true"))
}

/// Makes this node and the cluster agree on every sandbox. One that the cluster has never heard of,
/// as after the loss of its state, is claimed and not given up.
pub(crate) async fn reconcile(node: &Arc<Node>) -> Result<()> {
    let Some(cluster) = node.cluster() else { return Ok(()) };
    node.joining.cancel();
    // Only now, so that a node which is turned away can go on alone.
    if !has_joined(node)? {
        node.blocking(|node| node.store.database(|db| db.put_fact(HAS_JOINED, "true"))).await?;
    }
    let listed: HashSet<_> = node.sandboxes().keys().cloned().collect();
    let [owned, forfeit] = cluster.holdings().await?.map(HashSet::<_>::from_iter);
    let doubtful: HashSet<_> =
        listed.symmetric_difference(&owned).cloned().chain(forfeit).collect();
    let settled = stream::iter(doubtful).map(|id| reconcile_one(Arc::clone(node), id));
    settled.buffer_unordered(RECONCILED_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
}

async fn reconcile_one(node: Arc<Node>, id: String) -> Result<()> {
    let owner = settle(&node, &id, None).await?;
    let listed = node.sandboxes().get(&id).cloned();
    match listed {
        Some(sandbox) if owner.is_none() => match sandbox.reclaim(&node).await {
            Err(Error::Moved(_) | Error::Ended { .. }) => Ok(()),
            outcome => outcome,
        },
        None if owner.is_none() => {
            node.in_background(publish::withdraw(Arc::clone(&node), id));
            Ok(())
        }
        _ => Ok(()),
    }
}
