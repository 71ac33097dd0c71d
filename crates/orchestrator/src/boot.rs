//! Starting a machine from a snapshot's disk alone: because the snapshot has no memory, because the
//! machine is to have another size, or because its memory is not wanted.

use std::sync::Arc;
use std::time::Duration;

use guest_assets::Assets;
use snapshot_repo::{Guest, Manifest};
use vmm::Machine;

use crate::error::{Error, Result};
use crate::instance::Instance;
use crate::lifecycle::Scope;
use crate::node::Node;
use crate::random;
use crate::sandbox::Record;
use crate::store::Snapshot;

/// How long a guest that may well be hung gets to answer. SDKs give a whole request a minute.
pub(crate) const DOUBTFUL_LIMIT: Duration = Duration::from_secs(20);

pub(crate) fn assets(node: &Node) -> Result<&Assets> {
    let missing =
        || Error::Invalid("this node has no guest kernel, so it cannot boot a disk".into());
    node.config.assets.as_ref().ok_or_else(missing)
}

/// What runs in a machine that this node boots.
pub(crate) fn new_guest(assets: &Assets) -> Guest {
    let mut guest = Guest::default();
    guest.kernel = assets.kernel_release().to_owned();
    guest.envd_version = envd_proto::VERSION.to_owned();
    guest.assets = assets.fingerprint().to_owned();
    guest.control_key = random::secret();
    guest
}

/// What to start so as to get `source` as a `machine`: `source` itself, wherever its memory fits.
pub(crate) async fn fitted(
    node: &Arc<Node>,
    source: Snapshot,
    machine: Machine,
    record: &Record,
) -> Result<Snapshot> {
    match source.has_memory() && source.machine == machine {
        true => Ok(source),
        false => disk_of(node, source, machine, record).await,
    }
}

/// A snapshot that boots the disk of `source` as a `machine`, with this node's kernel and envd.
pub(crate) async fn disk_of(
    node: &Arc<Node>,
    mut source: Snapshot,
    machine: Machine,
    record: &Record,
) -> Result<Snapshot> {
    let mut guest = new_guest(assets(node)?);
    guest.env_vars.clone_from(&source.guest.env_vars);
    let parent = source.id;
    if source.has_memory() && !source.flushed && !record.sandbox.unresponsive_at_pause {
        match flush(node, &source, record).await {
            Ok(flushed) => source = flushed,
            // The boot may be the rescue from just this memory.
            Err(error) => tracing::warn!(
                error = error.with_causes(),
                "booting without the writes that the guest still held in memory"
            ),
        }
    }
    let mut manifest = Manifest::new(machine, source.disk_size, guest, node.provenance.clone());
    (manifest.parent, manifest.disk, manifest.flushed) = (Some(parent), source.disk.clone(), true);
    let booted = node.blocking(move |node| node.store.add(manifest, &node.store.dir)).await;
    // Until now it kept the layers that the two share.
    drop(source);
    booted
}

/// A guest's last writes are in its memory alone. It runs for as long as it takes to get them out.
async fn flush(node: &Arc<Node>, source: &Snapshot, record: &Record) -> Result<Snapshot> {
    let mut turn = node.next_turn().await;
    turn.patience = DOUBTFUL_LIMIT;
    let mut instance = Instance::launch(node, turn, source, record).await?;
    let stored = async {
        instance.flush(node).await?;
        let frozen = instance.freeze(node, Scope::Filesystem).await?;
        instance.store(node, frozen, source, source.guest.clone()).await
    };
    let stored = stored.await;
    instance.end(node).await;
    Ok(stored?.snapshot)
}
