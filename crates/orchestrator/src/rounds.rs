//! The small chores that a node does every few seconds.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::database::Database;
use crate::error::{Result, warn_if_failed};
use crate::node::Node;
use crate::{build, disk_space, history, pool, standby, store};

const ROUND: Duration = Duration::from_secs(10);
/// How long a change to a running sandbox's record may go unsynced.
const SYNC_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) fn start(node: &Arc<Node>) {
    standby::replenish(node);
    node.in_background(make_rounds(Arc::clone(node)));
    node.in_background(sync_records(Arc::clone(node)));
}

async fn make_rounds(node: Arc<Node>) {
    loop {
        sleep(ROUND).await;
        node.recent.drop_idle();
        pool::replenish(&node);
        standby::replenish(&node);
        node.builds.steps.drop_idle();
        warn_if_failed("remove old uploads", node.blocking(build::remove_old_uploads).await);
        warn_if_failed("forget old endings", node.blocking(history::expire).await);
        warn_if_failed("look at the disk", disk_space::warn_if_short(&node).await);
        warn_if_failed("remove stray exports", remove_stray_exports(&node).await);
        let shared = Arc::clone(&node);
        let look_around = move |node: &Node| {
            node.store.database(Database::reserve);
            end_halted(&shared);
            trim_consoles(node)
        };
        warn_if_failed("trim the consoles", node.blocking(look_around).await);
    }
}

/// A power cut ends running sandboxes anyway. This lets the next server say which they were.
async fn sync_records(node: Arc<Node>) {
    loop {
        node.store.changed.notified().await;
        sleep(SYNC_INTERVAL).await;
        warn_if_failed("sync the database", node.blocking(|node| node.store.sync_records()).await);
    }
}

/// The storage process may finish an export after the server that asked for it has died.
pub(crate) async fn remove_stray_exports(node: &Node) -> Result<()> {
    let _freeing = node.freeing.lock().await;
    let exports = node.storage.status().await?;
    let disks = exports.disks.iter().filter(|slot| !node.home.slots_dir().join(slot).exists());
    let is_unknown = |id| matches!(node.store.database(|db| db.snapshot(id)), Ok(None));
    let memories = exports.memories.iter().filter(|name| name.parse().is_ok_and(is_unknown));
    for name in Vec::from_iter(disks.chain(memories)) {
        node.storage.remove(name).await?;
    }
    Ok(())
}

fn end_halted(node: &Arc<Node>) {
    for sandbox in node.handles() {
        let (shared, view) = (Arc::clone(node), sandbox.view());
        if view.process.as_ref().is_some_and(vmm::Process::has_halted) {
            node.in_background(async move { sandbox.monitor.check(&shared, &view).await });
        }
    }
}

/// A guest could otherwise fill the host's disk through its console.
fn trim_consoles(node: &Node) -> Result<()> {
    let slots = node.home.slots_dir();
    let trimmed = store::list(&slots)?.into_iter().map(|id| vmm::trim_console(&slots.join(id)));
    Ok(trimmed.fold(Ok(()), Result::and)?)
}
