//! Starting a machine from a snapshot's disk alone: because the snapshot has no memory, because the
//! machine is to have another size, or because its memory is not wanted.

use std::sync::Arc;
use std::time::Duration;

use sandbox_net::Policy;
use snapshot_repo::Manifest;
use vmm::Machine;

use crate::error::{Error, Result};
use crate::greet;
use crate::instance::Instance;
use crate::lifecycle::Scope;
use crate::log::{self, LogEntry};
use crate::node::Node;
use crate::sandbox::Record;
use crate::store::Snapshot;

/// How long a guest that may well be hung gets to answer. SDKs give a whole request a minute.
pub(crate) const DOUBTFUL_LIMIT: Duration = Duration::from_secs(20);

/// What to do if a guest's last writes cannot be got out of its memory.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    Refused,
    /// Its owner has asked to do without that memory, perhaps as a rescue from it.
    Accepted,
}

/// What to start for a client, who may ask for a `reboot`.
pub(crate) async fn origin(
    node: &Arc<Node>,
    source: &Snapshot,
    machine: Machine,
    record: &Record,
    reboot: bool,
) -> Result<Snapshot> {
    match reboot {
        true => disk_of(node, source.clone(), machine, record, Loss::Accepted).await,
        false => fitted(node, source.clone(), machine, record).await,
    }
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
        false => disk_of(node, source, machine, record, Loss::Refused).await,
    }
}

/// A snapshot that boots the disk of `source` as a `machine`.
pub(crate) async fn disk_of(
    node: &Arc<Node>,
    source: Snapshot,
    machine: Machine,
    record: &Record,
    loss: Loss,
) -> Result<Snapshot> {
    let (parent, guest) = (source.id, source.guest_to_inherit());
    let source = flushed(node, source, record, loss).await?;
    let mut manifest = Manifest::new(machine, source.disk_size, guest, node.provenance.clone());
    (manifest.parent, manifest.disk, manifest.flushed) = (Some(parent), source.disk.clone(), true);
    manifest.lineage.clone_from(&record.lineage);
    let booted = node.blocking(move |node| node.store.add(manifest, &node.store.dir)).await;
    // Until now it kept the layers that the two share.
    drop(source);
    booted
}

/// A snapshot whose disk has all that the guest of `source` had written.
pub(crate) async fn flushed(
    node: &Arc<Node>,
    source: Snapshot,
    record: &Record,
    loss: Loss,
) -> Result<Snapshot> {
    if !source.has_memory() || source.flushed {
        return Ok(source);
    }
    let error = match flush(node, &source, record).await {
        Err(
            error @ (Error::Engine(_)
            | Error::Guest(_)
            | Error::Incompatible(_)
            | Error::Unreadable { .. }),
        ) => error,
        // A failure of the node's own passes, and must cost nothing.
        outcome => return outcome,
    };
    if loss == Loss::Refused {
        return Err(Error::Unflushed(error.into()));
    }
    let entry =
        LogEntry::lifecycle("going on without the writes that the guest still held in memory");
    log::note(node, &record.sandbox.id, entry.with("error", error.with_causes()).warning()).await;
    Ok(source)
}

/// A guest's last writes are in its memory alone. It runs for as long as it takes to get them out.
async fn flush(node: &Arc<Node>, source: &Snapshot, record: &Record) -> Result<Snapshot> {
    let mut turn = node.next_turn().await;
    turn.patience = DOUBTFUL_LIMIT;
    // What it does in that moment must have no effect outside.
    let mut offline = Policy::default();
    offline.internet = false;
    let mut instance =
        Instance::start(node, turn, source, &greet::identity(record, &source.guest), &offline)
            .await?;
    let stored = async {
        instance.flush(node, DOUBTFUL_LIMIT).await?;
        let frozen = instance.freeze(node, Scope::Filesystem).await?;
        instance.store(node, frozen, source, source.guest.clone(), Vec::new()).await
    };
    let stored = stored.await;
    instance.end(node).await;
    Ok(stored?.snapshot)
}
