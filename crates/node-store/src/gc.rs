//! Frees what is no longer used, on the node and in the repository.

use std::path::PathBuf;
use std::time::Duration;

use node_tasks::warn_if_failed;
use snapshot_repo::{Garbage, Repository};
use tokio::time::sleep;

use crate::compaction::Compactor;
use crate::error::Result;
use crate::transfers::Transfers;

/// The least time between two releases of unneeded holds, on a node that leaves the repository's garbage collection to
/// others. A hold is a marker in the repository that protects a file which the node uses.
const RELEASE_INTERVAL: Duration = Duration::from_secs(300);
/// This many digests fit in one request to the storage process.
const DIGESTS_PER_REQUEST: usize = 10_000;

/// The node's garbage collector.
#[derive(Clone)]
pub struct Collector {
    pub(crate) transfers: Transfers,
    pub(crate) compactor: Compactor,
    pub(crate) slots_dir: PathBuf,
}

impl Collector {
    /// Frees each of the node's snapshots as soon as nothing keeps it. Never returns.
    pub async fn keep_collecting_locally(self) {
        loop {
            warn_if_failed("free unused snapshots", self.collect_locally().await);
            self.transfers.snapshots.released().await;
        }
    }

    /// Collects the repository's garbage whenever this node may have left some, at most once per `interval`.
    /// With no interval, it only releases the holds (markers that protect a file) that this node no longer needs, so
    /// that other nodes can collect those files. Never returns.
    pub async fn keep_collecting_repository(self, interval: Option<Duration>) {
        let gc_needed = &self.transfers.gc_needed;
        // The last server may have left garbage.
        gc_needed.notify_one();
        let renewed =
            async { self.release_holds(self.transfers.repository.retrying().await?).await };
        warn_if_failed("bring the node's holds up to date", renewed.await);
        loop {
            sleep(interval.unwrap_or(RELEASE_INTERVAL)).await;
            gc_needed.notified().await;
            let collected = async {
                let repository = self.transfers.repository.retrying().await?;
                self.release_holds(repository).await?;
                if interval.is_some() {
                    self.collect_in(repository, false).await?;
                }
                Result::<_>::Ok(())
            };
            let collected = collected.await.inspect_err(|_| gc_needed.notify_one());
            warn_if_failed("collect the repository's garbage", collected);
        }
    }

    /// Frees this node's unused snapshots now, and stops protecting their files in the repository from collection.
    pub async fn release_unused(&self) -> Result<()> {
        let repository = self.transfers.repository.fail_fast().await?;
        self.collect_locally().await?;
        self.release_holds(repository).await
    }

    /// Deletes the repository's garbage now. With `dry_run`, only counts it.
    pub async fn collect_repository(&self, dry_run: bool) -> Result<Garbage> {
        self.collect_in(self.transfers.repository.fail_fast().await?, dry_run).await
    }

    /// Removes the exported disks whose folder in `slots/` is gone, and the exported memory files whose snapshot is
    /// gone. The storage process may finish an export after the server that asked for it has died.
    pub async fn remove_stray_exports(&self) -> Result<()> {
        let Transfers { snapshots, storage, .. } = &self.transfers;
        let _freeing = snapshots.lock_freeing().await;
        let exports = storage.status().await?;
        // A disk is named for the path of its folder, with a dot in place of each slash.
        let has_folder = |name: &str| self.slots_dir.join(name.replace('.', "/")).exists();
        for name in exports.disks.iter().filter(|name| !has_folder(name)) {
            storage.remove(name).await?;
        }
        for name in &exports.memories {
            if let Ok(id) = name.parse()
                && !snapshots.contains(id).await?
            {
                storage.remove(name).await?;
            }
        }
        Ok(())
    }

    async fn collect_locally(&self) -> Result<()> {
        let Transfers { snapshots, storage, gc_needed, .. } = &self.transfers;
        let _freeing = snapshots.lock_freeing().await;
        for id in snapshots.collect().await? {
            gc_needed.notify_one();
            remove_export(storage, &id.to_string()).await?;
        }
        self.compactor.drop_obsolete().await
    }

    async fn release_holds(&self, repository: &Repository) -> Result<()> {
        self.transfers.snapshots.staging().release(repository).await?;
        Ok(())
    }

    async fn collect_in(&self, repository: &Repository, dry_run: bool) -> Result<Garbage> {
        let (garbage, digests) = repository.collect_and_name(dry_run).await?;
        if !dry_run && garbage.files > 0 {
            tracing::info!(
                files = garbage.files,
                bytes = garbage.bytes,
                "freed garbage in the repository"
            );
            for batch in digests.chunks(DIGESTS_PER_REQUEST) {
                let forgotten = self.transfers.storage.forget_blobs(batch.to_vec()).await;
                warn_if_failed("drop garbage from the cache", forgotten);
            }
        }
        Ok(garbage)
    }
}

/// Removes an exported disk or memory file, also while the storage process is being replaced.
pub async fn remove_export(storage: &storaged::Client, name: &str) -> Result<()> {
    for _ in 0..10 {
        match storage.remove(name).await {
            // A storage process that has died has no exports.
            Err(storaged::Error::Unreachable { .. }) if !storage.is_running() => return Ok(()),
            // A new storage process has started, and does not listen yet.
            Err(storaged::Error::Unreachable { .. }) => sleep(Duration::from_millis(500)).await,
            outcome => return Ok(outcome?),
        }
    }
    Ok(storage.remove(name).await?)
}
