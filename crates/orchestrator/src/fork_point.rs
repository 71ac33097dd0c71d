//! Makes the snapshot that a child was forked from its restore point.
//!
//! A fork waits for no disk, so a child starts with its parent's restore point. The fork's snapshot is
//! synced a moment later, or as soon as the child is lost.

use std::sync::Arc;
use std::time::Duration;

use snapshot_repo::Manifest;
use tokio::time::sleep;

use crate::error::{Error, Result, warn_if_failed};
use crate::handle::Handle;
use crate::node::Node;
use crate::sandbox::{Durable, Record};
use crate::store::Snapshot;

/// Keeps the sync out of the way of the children's starts. A child that ends sooner costs none.
const DELAY: Duration = Duration::from_secs(2);

/// Whether a running sandbox started from a fork that is later than its restore point.
pub(crate) fn is_pending(record: &Record, origin: &Manifest) -> bool {
    let is_earlier = |it: Durable| it.snapshot != origin.id && it.since < origin.created_at;
    record.sandbox.parent.is_some() && origin.has_memory() && record.durable.is_some_and(is_earlier)
}

pub(crate) async fn secure_soon(node: Arc<Node>, child: Handle) {
    let view = child.view();
    let Some((link, origin)) = view.link.zip(view.origin) else { return };
    if link.ended.run_until_cancelled(sleep(DELAY)).await.is_none() {
        return;
    }
    let secured = async {
        let Some(origin) = node.store.get(origin)? else { return Ok(()) };
        match child.anchor(&node, None, sync(&node, &origin).await?).await {
            Err(Error::Ended { .. } | Error::NoSuchSandbox(_) | Error::Moved(_)) => Ok(()),
            outcome => outcome,
        }
    };
    warn_if_failed("make a fork durable", secured.await);
}

/// For a sandbox that has just been lost, on a host that has stayed up.
pub(crate) async fn secure_now(node: &Arc<Node>, record: &mut Record) {
    let secured = async {
        let origin = record.placement.as_ref().map(|it| node.store.get(it.origin)).transpose()?;
        if let Some(origin) = origin.flatten().filter(|origin| is_pending(record, origin)) {
            record.durable = Some(sync(node, &origin).await?);
        }
        Ok(())
    };
    warn_if_failed("make a fork durable", secured.await);
}

async fn sync(node: &Arc<Node>, origin: &Snapshot) -> Result<Durable> {
    let files = origin.clone();
    node.blocking(move |node| node.store.sync_files(&files)).await?;
    Ok(Durable { snapshot: origin.id, since: origin.created_at })
}
