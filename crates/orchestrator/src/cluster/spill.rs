//! The children of a fork for which their parent's node has no room.

use std::sync::Arc;
use std::time::Duration;

use snapshot_repo::Committed;

use super::{Child, Need, TRIES, arrival};
use crate::error::{Error, Result};
use crate::instance::IfServiceFails;
use crate::log::LogEntry;
use crate::node::Node;
use crate::owner::Owner;
use crate::prefetch;
use crate::sandbox::{Durable, Record, Sandbox};
use crate::store::Snapshot;

/// Starts the child of `record` on another node, and gives `refusal` if none takes it.
pub(crate) async fn spill(
    node: &Arc<Node>,
    record: Record,
    snapshot: Snapshot,
    timeout: Duration,
    mut refusal: Error,
) -> Result<Sandbox> {
    let Some(cluster) = node.cluster().filter(|_| refusal.is_for_lack_of_room()) else {
        return Err(refusal);
    };
    let (need, mut tried) = (Need::of(node, &snapshot), Vec::new());
    while tried.len() < TRIES
        && let Some(other) = cluster.place(&need, &tried).await?
    {
        let child =
            Child { record: record.clone(), snapshot: share(node, &snapshot).await?, timeout };
        match cluster.send(&other, &child).await {
            Ok(sandbox) => return Ok(sandbox),
            // Its claim lets no second node start it, but its client must not be told to ask again.
            Err(Error::Unanswered(cause)) => {
                let id = &record.sandbox.id;
                refusal = Error::Unanswered(format!("the child {id} may have started: {cause}"));
            }
            Err(error) => tracing::info!(other, error = error.with_causes(), "a child was refused"),
        }
        tried.push(other);
    }
    Err(refusal)
}

/// Puts a snapshot's files in the repository, where they stay for as long as this node keeps it.
pub(crate) async fn share(node: &Arc<Node>, snapshot: &Snapshot) -> Result<Committed> {
    let upload = node.store.staging.commit_files(node.repository().await?, snapshot);
    let committed = node.metrics.step("commit", upload).await?;
    node.tasks.spawn(Arc::clone(node).offload(snapshot.clone()));
    Ok(committed)
}

pub(crate) async fn receive(node: &Arc<Node>, child: Child) -> Result<Sandbox> {
    let Child { mut record, snapshot, timeout } = child;
    let seat = node.admit(snapshot.manifest.machine).await?;
    let snapshot = arrival::bring(node, &snapshot).await?;
    prefetch::alongside(node, &snapshot);
    record.durable = Some(Durable { snapshot: snapshot.id, since: snapshot.created_at });
    let parent = record.sandbox.parent.clone().unwrap_or_default();
    let entry = LogEntry::lifecycle("created").with("parent", parent);
    Owner::create(
        node,
        node.turn_for(seat).await?,
        record,
        snapshot,
        IfServiceFails::Warn,
        timeout,
        entry,
    )
    .await
}
