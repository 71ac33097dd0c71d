//! The names in the repository. Templates and named snapshots are the same thing here: a name that refers
//! to a committed snapshot.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use node_tasks::lock;
use sandbox_model::Stage;
use snapshot_repo::{Catalog, Name, Named, Summary, Tag};

use crate::error::{Error, Result};
use crate::snapshots::Snapshot;
use crate::transfers::{Transfers, guess_working_set};

/// How long a named snapshot stays on this node after its last use. Until then it cannot be collected,
/// even if another node deletes its name.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// Checks out, commits, lists and deletes names.
#[derive(Clone)]
pub struct Names {
    transfers: Transfers,
    catalog: Arc<Catalog>,
    /// The named snapshots that were used lately, each with the time of its last use. Their guest memory stays in the
    /// page cache, and starting a sandbox from one takes a single request to the repository.
    recent: Arc<Mutex<HashMap<Name, (Snapshot, Instant)>>>,
}

impl Names {
    pub(crate) fn new(transfers: Transfers) -> Self {
        Self { transfers, catalog: Arc::default(), recent: Arc::default() }
    }

    /// Returns what a name refers to, without importing it.
    pub async fn look_up(&self, name: &Name) -> Result<Option<Named>> {
        Ok(self.transfers.repository.fail_fast().await?.resolve(name).await?)
    }

    /// Like [`look_up`](Self::look_up), but retries through an outage of the repository.
    pub async fn look_up_retrying(&self, name: &Name) -> Result<Option<Named>> {
        Ok(self.transfers.repository.retrying().await?.resolve(name).await?)
    }

    /// Returns every name that differs from `name` at most in its tag, each with the time when it was written.
    pub async fn of_same_template(&self, name: &Name) -> Result<Vec<(Name, Timestamp)>> {
        Ok(self.transfers.repository.fail_fast().await?.siblings(name).await?)
    }

    /// Returns every name, newest first. `before` does not filter the list. It allows a list that is a few seconds old,
    /// which may lack the names created after that time.
    pub async fn list(&self, before: Option<Timestamp>) -> Result<Arc<[Arc<Summary>]>> {
        Ok(self.catalog.list(self.transfers.repository.fail_fast().await?, before).await?)
    }

    /// Returns the snapshot that a name refers to, imported and ready to be restored.
    pub async fn check_out(&self, name: &Name) -> Result<Option<Snapshot>> {
        let timings = &self.transfers.timings;
        let repository = self.transfers.repository.fail_fast().await?;
        while let Some(named) = timings.step("resolve", repository.resolve(name)).await? {
            let cached = lock(&self.recent).get(name).map(|(snapshot, _)| snapshot.clone());
            let snapshot = match cached {
                Some(snapshot) if snapshot.id == named.snapshot.manifest.id => Some(snapshot),
                _ => timings.step("prefetch", self.import(&named)).await?,
            };
            if let Some(snapshot) = snapshot {
                self.note_use(name, &snapshot);
                return Ok(Some(snapshot));
            }
        }
        lock(&self.recent).remove(name);
        Ok(None)
    }

    /// Imports a named snapshot, and prefetches what a restore reads first. Returns `None` if the name has been
    /// deleted, or given to another snapshot, since it was read.
    async fn import(&self, named: &Named) -> Result<Option<Snapshot>> {
        let Transfers { snapshots, repository, .. } = &self.transfers;
        let repository = repository.fail_fast().await?;
        let snapshot = snapshots.insert_committed(named.snapshot.manifest.clone()).await?;
        let (is_linked, guess) = tokio::join!(
            snapshots.staging().link(repository, named),
            guess_working_set(repository, &snapshot)
        );
        if !is_linked? {
            return Ok(None);
        }
        snapshot.stage.raise_to(Stage::Committed);
        snapshot.wants_working_set.store(!guess.is_own, Ordering::Relaxed);
        self.transfers.find_peers(&snapshot).await;
        self.transfers.prefetch(&snapshot, guess.working_set).await?;
        Ok(Some(snapshot))
    }

    /// Commits `snapshot` under the name in `tag`, in place of what that name referred to, and returns the tag dated
    /// with the time of the commit. Retries through an outage.
    pub async fn commit(&self, snapshot: Snapshot, tag: Tag) -> Result<Tag> {
        let write = async {
            let repository = self.transfers.repository.retrying().await?;
            Ok(self.transfers.snapshots.staging().commit(repository, &snapshot, tag).await?)
        };
        self.finish_commit(&snapshot, write).await
    }

    /// Like [`commit`](Self::commit), but awaits `check` once the files are uploaded, and writes the name only
    /// if that succeeds. That last write does not wait out an outage, because the check would be stale by then.
    pub async fn commit_if<E: From<Error>>(
        &self,
        snapshot: Snapshot,
        tag: Tag,
        check: impl Future<Output = Result<(), E>>,
    ) -> Result<Tag, E> {
        let write = async {
            self.transfers.upload_files(&snapshot).await?;
            check.await?;
            let repository = self.transfers.repository.fail_fast().await?;
            let written =
                self.transfers.snapshots.staging().commit(repository, &snapshot, tag).await;
            Ok(written.map_err(Error::from)?)
        };
        self.finish_commit(&snapshot, write).await
    }

    async fn finish_commit<E: From<Error>>(
        &self,
        snapshot: &Snapshot,
        write: impl Future<Output = Result<Tag, E>>,
    ) -> Result<Tag, E> {
        let Transfers { tasks, timings, .. } = &self.transfers;
        let outcome = tasks.unless_closing(timings.step("commit", write)).await;
        self.note_change();
        let tag = outcome.map_err(Error::from)??;
        snapshot.stage.raise_to(Stage::Committed);
        snapshot.wants_working_set.store(true, Ordering::Relaxed);
        self.note_use(&tag.name, snapshot);
        self.transfers.offload_in_background(snapshot.clone());
        Ok(tag)
    }

    /// Deletes one name, and returns whether it existed.
    pub async fn delete(&self, name: &Name) -> Result<bool> {
        let existed = self.transfers.repository.fail_fast().await?.untag(name).await?;
        lock(&self.recent).remove(name);
        self.note_change();
        Ok(existed)
    }

    /// Returns the named snapshots that were used lately.
    pub fn recently_used(&self) -> Vec<Snapshot> {
        lock(&self.recent).values().map(|(snapshot, _)| snapshot.clone()).collect()
    }

    /// Releases the snapshots that have not been used for a while.
    pub fn release_unused(&self) {
        lock(&self.recent).retain(|_, (_, last_use)| last_use.elapsed() < KEPT_FOR);
    }

    /// Releases all the recently used snapshots, so that those which nothing else keeps can be collected.
    pub fn release_all(&self) {
        lock(&self.recent).clear();
    }

    fn note_use(&self, name: &Name, snapshot: &Snapshot) {
        lock(&self.recent).insert(name.clone(), (snapshot.clone(), Instant::now()));
    }

    /// Marks the cached list of names as outdated, and asks for a garbage collection. A write that failed, or that
    /// replaced or deleted a name, may have left garbage.
    fn note_change(&self) {
        self.transfers.gc_needed.notify_one();
        self.catalog.outdate();
    }
}
