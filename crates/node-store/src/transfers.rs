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

/// A start waits no longer than this to learn about peers, since the repository has the same data.
const FIND_PEERS_TIMEOUT: Duration = Duration::from_secs(1);
/// If a snapshot has no working set of its own, this many of its ancestors are tried.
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

    /// Returns `None` if one of the snapshot's files has been collected.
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
    /// Starts to fetch a committed snapshot's working set. A resume does not wait for this, because the
    /// cache usually has it all.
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

    /// Stores what a restore of a snapshot has read.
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
    /// Whether it was recorded for this very snapshot, and not for an ancestor.
    pub(crate) is_own: bool,
}

/// Returns the best guess at what a restore will read. It is empty if none can be read.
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

    /// Commits a snapshot without a name, so that another node can import it. The repository keeps it for
    /// as long as this node does.
    pub async fn share(&self, snapshot: &Snapshot) -> Result<Committed> {
        let upload =
            self.snapshots.staging().commit_files(self.repository.fail_fast().await?, snapshot);
        let committed = self.timings.step("commit", upload).await?;
        self.offload_in_background(snapshot.clone());
        Ok(committed)
    }

    /// Commits the result of a build step under `key`, unless the snapshot is committed already.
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

    /// Commits a paused sandbox: its snapshot, and its `record` at this `epoch`.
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

    /// Deletes a paused sandbox's commits, up to and including `last_epoch`.
    pub async fn delete_paused(&self, id: &str, last_epoch: u64) -> Result<()> {
        self.repository.retrying().await?.forget_paused(id, last_epoch).await?;
        self.gc_needed.notify_one();
        Ok(())
    }

    /// Frees the local files of a snapshot that is committed. Its readers continue through the cache.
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
