//! Spares a restore from waiting for the repository once for each page: the first restore of a named
//! snapshot records what it reads, and a later one on a cold cache fetches all of that at once.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use snapshot_repo::{Manifest, Repository, WorkingSet};
use storaged::Image;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::slot::Slot;
use crate::store::Snapshot;

/// Long enough for a client's first commands.
const RECORDING: Duration = Duration::from_secs(30);
/// How many of a snapshot's ancestors are asked for a working set, while it has none.
const ANCESTORS: usize = 3;

pub(crate) fn memory_of(snapshot: &Manifest) -> Image {
    Image::new(snapshot.machine.memory_bytes(), snapshot.memory.clone())
}

pub(crate) fn disk_of(snapshot: &Manifest) -> Image {
    let mut image = Image::new(snapshot.disk_size, snapshot.disk.clone());
    image.remote.clone_from(&snapshot.guest.remote_layers);
    image
}

/// The best guess at what a restore will read, and whether that is the snapshot's own. No failure matters.
pub(crate) async fn look_up(repository: &Repository, snapshot: &Snapshot) -> (WorkingSet, bool) {
    let ids = [&snapshot.id].into_iter().chain(snapshot.lineage.iter().rev().take(ANCESTORS));
    let sets = futures_util::future::join_all(ids.map(|id| repository.working_set(*id))).await;
    let is_own = matches!(sets[0], Ok(Some(_)));
    (sets.into_iter().flatten().flatten().next().unwrap_or_default(), is_own)
}

/// Fetches beside a resume, which does not wait: mostly the cache has it all.
pub(crate) fn alongside(node: &Arc<Node>, snapshot: &Snapshot) {
    if snapshot.file_names().any(|file| node.store.dir.join(file).exists()) {
        return;
    }
    let (shared, snapshot) = (Arc::clone(node), snapshot.clone());
    let prefetch = async move {
        fetch(&shared, &snapshot, look_up(shared.repository().await?, &snapshot).await.0).await
    };
    node.in_background(async { warn_if_failed("prefetch for a resume", prefetch.await) });
}

pub(crate) async fn fetch(node: &Node, snapshot: &Snapshot, set: WorkingSet) -> Result<()> {
    let fetch = node.storage.prefetch(memory_of(snapshot), disk_of(snapshot), set);
    Ok(node.closing.run_until_cancelled(fetch).await.ok_or(Error::ShuttingDown)??)
}

/// Resolves once a recording no longer needs its slot.
pub(crate) type Recording = oneshot::Receiver<()>;

/// Records what the VM in `slot` reads of `origin`, if nobody has.
pub(crate) fn record(node: &Arc<Node>, slot: &Slot, origin: &Snapshot) -> Option<Recording> {
    origin.wants_working_set.swap(false, Ordering::Relaxed).then_some(())?;
    let (shared, link, id, (taken, recording)) =
        (Arc::clone(node), slot.link.clone(), origin.id, oneshot::channel());
    let record = async move {
        let _ = timeout(RECORDING, link.ended.cancelled()).await;
        let set = shared.storage.working_set(&id.to_string(), &link.slot).await?;
        drop(taken);
        shared.repository().await?.put_working_set(id, &set).await?;
        // The snapshot may be gone by now.
        shared.untidy.notify_one();
        Ok(())
    };
    node.in_background(async { warn_if_failed("record a working set", record.await) });
    Some(recording)
}
