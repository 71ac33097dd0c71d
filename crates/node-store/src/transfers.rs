//! Moves snapshots between this node and the repository.
//!
//! An *import* copies no data. It writes pointers to the committed files, which the storage process then
//! reads on demand. After a *commit*, the local files are *offloaded*: pointers take their place too.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use node_tasks::{Tasks, Timings, warn_if_failed};
use sandbox_model::Stage;
use snapshot_repo::{Committed, Location, Manifest, Repository, WorkingSet};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::error::Result;
use crate::images;
use crate::peers::{Layer, PeerLocator};
use crate::repository::RepositoryClient;
use crate::snapshots::{Snapshot, Snapshots};

/// An import waits no longer than this to learn about peers, since the repository has the same data.
const FIND_PEERS_TIMEOUT: Duration = Duration::from_secs(1);
/// If no working set (what a restore reads first) was recorded for a snapshot, this many of its ancestors are tried.
const WORKING_SET_ANCESTORS: usize = 3;

/// Imports snapshots from the repository, and commits snapshots to it.
#[derive(Clone)]
pub struct Transfers {
    pub(crate) snapshots: Snapshots,
    pub(crate) repository: RepositoryClient,
    pub(crate) storage: storaged::Client,
    pub(crate) peers: Arc<dyn PeerLocator>,
    /// Notified whenever this node may have left garbage in the repository.
    pub(crate) gc_needed: Arc<Notify>,
    pub(crate) tasks: Tasks,
    pub(crate) timings: Timings,
}

/// From the repository to this node.
impl Transfers {
    /// Makes a snapshot that any node has committed usable here.
    pub async fn import(&self, committed: &Committed) -> Result<Snapshot> {
        let repository = self.repository.fail_fast().await?;
        let Some(snapshot) = self.try_import(repository, committed).await? else {
            let what = format!("a file of the snapshot {}", committed.manifest.id);
            return Err(snapshot_repo::Error::Missing(what).into());
        };
        self.find_peers(&snapshot).await;
        Ok(snapshot)
    }

    /// Imports the result of a build step, if the repository has one under `key`, and still has all its files.
    pub async fn import_step(&self, key: &str) -> Result<Option<Snapshot>> {
        let repository = self.repository.retrying().await?;
        let Some(step) = repository.step(key).await? else { return Ok(None) };
        self.try_import(repository, &step.snapshot).await
    }

    /// Imports a snapshot. Returns `None` if one of its files has been deleted from the repository.
    async fn try_import(
        &self,
        repository: &Repository,
        committed: &Committed,
    ) -> Result<Option<Snapshot>> {
        let snapshot = self.snapshots.insert_committed(committed.manifest.clone()).await?;
        if !self.snapshots.staging().link_files(repository, committed).await? {
            return Ok(None);
        }
        snapshot.stage.raise_to(Stage::Committed);
        Ok(Some(snapshot))
    }

    /// Describes the layers of a snapshot that is on this node.
    pub fn layers_of(&self, snapshot: &Manifest) -> Vec<Layer> {
        Layer::all_of(snapshot, |file| self.snapshots.file_size(file))
    }

    /// Tells the storage process which other nodes may have a snapshot's layers. A failure is only logged.
    pub(crate) async fn find_peers(&self, snapshot: &Manifest) {
        let find = async {
            let peers = self.peers.peers(&self.layers_of(snapshot)).await;
            if peers.is_empty() {
                return Ok(());
            }
            self.storage.point_to_peers(snapshot.layers().zip(peers).collect()).await
        };
        warn_if_failed("find peers", timeout(FIND_PEERS_TIMEOUT, find).await.unwrap_or(Ok(())));
    }
}

/// Prefetching. Without it, a restore on a cold cache would wait for the repository once for each page. The
/// first restore of a named snapshot records what it reads, its *working set*, and later ones fetch that at once.
impl Transfers {
    /// Starts to fetch a snapshot's working set, unless any of its files is still local. A failure is only logged.
    /// A resume does not wait for this, because the cache usually has the whole working set.
    pub fn prefetch_in_background(&self, snapshot: &Snapshot) {
        if snapshot.file_names().any(|file| self.snapshots.is_local(&file)) {
            return;
        }
        let transfers = self.clone();
        let snapshot = snapshot.clone();
        let prefetch = async move {
            let guess = guess_working_set(transfers.repository.fail_fast().await?, &snapshot).await;
            transfers.prefetch(&snapshot, guess.working_set).await
        };
        self.tasks
            .spawn_until_closing(async { warn_if_failed("prefetch for a resume", prefetch.await) });
    }

    pub(crate) async fn prefetch(
        &self,
        snapshot: &Manifest,
        working_set: WorkingSet,
    ) -> Result<()> {
        let fetch = self.storage.prefetch(
            images::memory_of(snapshot),
            images::disk_of(snapshot),
            working_set,
        );
        Ok(self.tasks.unless_closing(fetch).await??)
    }

    /// Stores in the repository what a restore of the snapshot `id` has read, for later restores to prefetch.
    pub async fn save_working_set(
        &self,
        id: snapshot_repo::SnapshotId,
        working_set: &WorkingSet,
    ) -> Result<()> {
        self.repository.fail_fast().await?.put_working_set(id, working_set).await?;
        // The snapshot may have been deleted meanwhile.
        self.gc_needed.notify_one();
        Ok(())
    }
}

pub(crate) struct Guess {
    pub(crate) working_set: WorkingSet,
    /// Whether the working set was recorded for this very snapshot, and not for an ancestor.
    pub(crate) is_own: bool,
}

/// Guesses what a restore will read: the snapshot's own working set, or else that of a recent ancestor. The guess is
/// empty if no such working set can be read.
pub(crate) async fn guess_working_set(repository: &Repository, snapshot: &Manifest) -> Guess {
    let ancestors = snapshot.lineage.iter().rev().take(WORKING_SET_ANCESTORS);
    let ids = [&snapshot.id].into_iter().chain(ancestors);
    let found = join_all(ids.map(|id| repository.working_set(*id))).await;
    let is_own = matches!(found[0], Ok(Some(_)));
    let working_set = found.into_iter().find_map(|outcome| outcome.ok()?).unwrap_or_default();
    Guess { working_set, is_own }
}

/// From this node to the repository.
impl Transfers {
    /// Uploads a snapshot's files, retrying through an outage. A commit that follows is then quick.
    pub async fn upload_files(&self, snapshot: &Snapshot) -> Result<()> {
        self.snapshots.staging().commit_files(self.repository.retrying().await?, snapshot).await?;
        Ok(())
    }

    /// Commits a snapshot's files without a name, and returns what another node needs to import it. The repository
    /// keeps the files for as long as this node keeps the snapshot.
    pub async fn share(&self, snapshot: &Snapshot) -> Result<Committed> {
        let upload =
            self.snapshots.staging().commit_files(self.repository.fail_fast().await?, snapshot);
        let committed = self.timings.step("commit", upload).await?;
        self.offload_in_background(snapshot.clone());
        Ok(committed)
    }

    /// Has the repository's garbage collected soon, after something that referred to files there was deleted.
    pub fn note_garbage(&self) {
        self.gc_needed.notify_one();
    }

    /// Commits the result of a build step under `key`. If the snapshot is committed already, this does nothing, and
    /// `key` is not written.
    pub async fn commit_step(&self, key: &str, snapshot: Snapshot) -> Result<()> {
        if snapshot.stage.get() == Stage::Committed {
            return Ok(());
        }
        // Even a commit that fails may leave garbage.
        self.gc_needed.notify_one();
        self.snapshots
            .staging()
            .commit_step(self.repository.retrying().await?, &snapshot, key)
            .await?;
        snapshot.stage.raise_to(Stage::Committed);
        self.offload_in_background(snapshot);
        Ok(())
    }

    /// Commits the paused sandbox `id`: its latest snapshot, `head`, and its `record` as version `epoch`. Fails if
    /// that version has already been written with other content.
    pub async fn commit_paused(
        &self,
        head: &Snapshot,
        id: &str,
        epoch: u64,
        record: serde_json::Value,
    ) -> Result<()> {
        let repository = self.repository.retrying().await?;
        Ok(self.snapshots.staging().commit_paused(repository, head, id, epoch, record).await?)
    }

    /// Deletes a paused sandbox's records from the repository, up to and including the version `last_epoch`.
    pub async fn delete_paused(&self, id: &str, last_epoch: u64) -> Result<()> {
        self.repository.retrying().await?.forget_paused(id, last_epoch).await?;
        self.gc_needed.notify_one();
        Ok(())
    }

    /// Marks a snapshot as committed, which it must be, and frees its local files. Their readers continue through
    /// the cache. A failure is only logged.
    pub async fn offload(&self, snapshot: &Snapshot) {
        snapshot.stage.raise_to(Stage::Committed);
        // Reading from a folder later is as quick as copying to the cache now, and may never be needed.
        let copy_to_cache = !matches!(self.repository.location(), Location::Folder(_));
        for file in snapshot.file_names().filter(|file| self.snapshots.is_local(file)) {
            let unstaged =
                self.tasks.unless_closing(self.storage.unstage(&file, copy_to_cache)).await;
            warn_if_failed("free a committed file", unstaged.unwrap_or(Ok(())));
        }
    }

    pub(crate) fn offload_in_background(&self, snapshot: Snapshot) {
        let transfers = self.clone();
        self.tasks.spawn(async move { transfers.offload(&snapshot).await });
    }
}
