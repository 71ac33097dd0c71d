//! Takes over the committed sandboxes of a node whose home is lost.
//!
//! A cluster does this by itself, for the sandboxes that it has claims for. Outside one, nobody can tell
//! that a node is gone, so the operator says so. A node can also adopt from itself what a repair of its
//! database could not recover.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use snapshot_repo::Paused;

use crate::cluster::{IfRunning, arrival, claims};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::publish::Published;

const ADOPTED_AT_ONCE: usize = 16;

/// What came of an [adoption](crate::Orchestrator::adopt).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Adopted {
    /// The sandboxes that this node has now.
    pub adopted: Vec<String>,
    /// Those that stay in the repository as they were, each with the cause.
    pub failed: BTreeMap<String, String>,
}

pub(crate) async fn adopt(node: &Arc<Node>, from: &str) -> Result<Adopted> {
    node.check_not_draining()?;
    let all = node.repository().await?.all_paused().await?.into_values();
    let unaccounted = node.blocking(|node| without_known(node, all)).await?;
    let (theirs, others): (Vec<_>, Vec<_>) =
        unaccounted.into_iter().partition(|it| it.node == from);
    if theirs.is_empty() {
        let others = BTreeSet::from_iter(others.into_iter().map(|paused| paused.node));
        return Err(Error::NothingToAdopt {
            node: from.to_owned(),
            others: Vec::from_iter(others),
        });
    }
    let attempts = stream::iter(theirs).map(|paused| async move {
        let outcome = take(node, &paused).await;
        (paused.sandbox, outcome)
    });
    let outcomes: BTreeMap<_, _> = attempts.buffer_unordered(ADOPTED_AT_ONCE).collect().await;
    let mut report = Adopted::default();
    for (id, outcome) in outcomes {
        match outcome {
            Ok(()) => report.adopted.push(id),
            Err(error) => _ = report.failed.insert(id, error.with_causes()),
        }
    }
    Ok(report)
}

/// Leaves out what this node knows that it has committed, which it runs or is about to withdraw. Blocks.
fn without_known(node: &Node, all: impl Iterator<Item = Paused>) -> Result<Vec<Paused>> {
    let mut unknown = Vec::new();
    for paused in all {
        let is_own = paused.node == node.store.node_id;
        if !is_own || node.store.database(|db| db.epochs(&paused.sandbox))?.is_none() {
            unknown.push(paused);
        }
    }
    Ok(unknown)
}

async fn take(node: &Arc<Node>, paused: &Paused) -> Result<()> {
    let id = &paused.sandbox;
    if let Some(cluster) = node.cluster()
        && cluster.read(id).await?.claim.is_some()
    {
        return match claims::settle(node, id, Some(IfRunning::End)).await? {
            Some(owner) if owner != node.store.node_id => Err(Error::NodeAlive(owner)),
            _ => Ok(()),
        };
    }
    let _only_one = node.moves.lock(id).await;
    if node.sandboxes().contains_key(id) {
        return Ok(());
    }
    let head = arrival::bring(node, &paused.snapshot).await?;
    let mut arrived = Published::read(paused)?;
    arrived.record.epoch = paused.epoch + arrival::LEAP;
    arrived.record.rolled_back = true;
    claims::renew(node, &mut arrived.record).await?;
    arrival::list(node, arrived, head, &paused.node).await
}
