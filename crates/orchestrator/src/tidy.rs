//! Frees what is no longer used, on the node and in the repository.

use std::sync::Arc;
use std::time::Duration;

use snapshot_repo::{Garbage, Repository};
use tokio::time::sleep;

use crate::error::{Result, warn_if_failed};
use crate::node::Node;
use crate::{pool, slot};

/// How often holds are released, on a node that does not collect by itself.
const RELEASE_INTERVAL: Duration = Duration::from_secs(300);

pub(crate) fn start(node: &Arc<Node>) {
    node.in_background(free_snapshots(Arc::clone(node)));
    node.in_background(free_blobs(Arc::clone(node)));
    // The last server may not have got to it.
    node.untidy.notify_one();
}

/// Frees each of the node's snapshots once nothing keeps it.
async fn free_snapshots(node: Arc<Node>) {
    loop {
        warn_if_failed("free unused snapshots", collect_locally(&node).await);
        node.store.released.notified().await;
    }
}

async fn collect_locally(node: &Arc<Node>) -> Result<()> {
    let collect = |node: &Node| {
        let removed = node.store.collect()?;
        node.compactor
            .drop_unless(|file| node.store.database(|db| db.needs_file(file)).unwrap_or(true));
        Ok(removed)
    };
    let _freeing = node.freeing.lock().await;
    for id in node.blocking(collect).await? {
        node.untidy.notify_one();
        slot::remove_export(node, &id.to_string()).await?;
    }
    Ok(())
}

async fn free_blobs(node: Arc<Node>) {
    // A node that has been forgotten is not let in, and must not put its holds back.
    if node.cluster().is_some() {
        node.joining.cancelled().await;
    }
    let renewed = async { Ok(node.store.staging.release(node.patient_repository().await?).await?) };
    warn_if_failed("bring the node's holds up to date", renewed.await);
    loop {
        sleep(node.config.gc_interval.unwrap_or(RELEASE_INTERVAL)).await;
        node.untidy.notified().await;
        let freed = async {
            let repository = node.patient_repository().await?;
            node.store.staging.release(repository).await?;
            if node.config.gc_interval.is_some() {
                collect(&node, repository, false).await?;
            }
            Ok(())
        };
        warn_if_failed(
            "collect the repository's garbage",
            freed.await.inspect_err(|_| node.untidy.notify_one()),
        );
    }
}

/// Lets go of all that this node keeps only for speed.
pub(crate) async fn release(node: &Arc<Node>, dry_run: bool) -> Result<()> {
    let repository = node.repository().await?;
    node.recent.clear();
    pool::drain(node, |_| true);
    if !dry_run {
        node.builds.steps.clear();
    }
    collect_locally(node).await?;
    Ok(node.store.staging.release(repository).await.map(drop)?)
}

pub(crate) async fn collect_now(node: &Arc<Node>, dry_run: bool) -> Result<Garbage> {
    release(node, dry_run).await?;
    collect(node, node.repository().await?, dry_run).await
}

async fn collect(node: &Node, repository: &Repository, dry_run: bool) -> Result<Garbage> {
    const DIGESTS_AT_ONCE: usize = 10_000;
    let (garbage, digests) = repository.collect_and_name(dry_run).await?;
    if !dry_run && garbage.files > 0 {
        tracing::info!(
            files = garbage.files,
            bytes = garbage.bytes,
            "freed garbage in the repository"
        );
        for some in digests.chunks(DIGESTS_AT_ONCE) {
            let forgotten = node.storage.forget_blobs(some.to_vec()).await;
            warn_if_failed("drop garbage from the cache", forgotten.map_err(Into::into));
        }
    }
    Ok(garbage)
}
