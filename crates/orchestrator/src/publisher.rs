//! Commits each paused sandbox to the repository in the background, so that it outlasts this node.
//!
//! Every change to a paused sandbox's record gives the record its next epoch, a version number. The repository keeps
//! the last epoch that was committed, also while the sandbox runs again, until the sandbox ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use node_store::{Logs, Records, Snapshot, Snapshots, Transfers};
use node_tasks::{KeyedMutex, Tasks, Timings};
use sandbox_model::{IoError, LogEntry, Record, SandboxId, Stage, State};
use serde::{Deserialize, Serialize};
use snapshot_repo::Paused;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::claims::Claims;
use crate::error::{Error, Result};
use crate::handle::SandboxHandle;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const COMMITS_AT_ONCE: usize = 4;

/// What the repository has of a paused sandbox, besides its snapshot. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Published {
    #[serde(flatten)]
    pub(crate) record: Record,
    /// The log is included only in a cluster, where another node may continue it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) log: Vec<LogEntry>,
}

impl Published {
    pub(crate) fn read(paused: &Paused) -> Result<Self> {
        let action = format!("read the record of sandbox {} in the repository", paused.sandbox);
        Ok(Self::deserialize(&paused.record).map_err(|error| IoError::new(action, error))?)
    }
}

pub(crate) struct Publisher {
    /// How long a sandbox is paused before it is committed.
    delay: Duration,
    /// Cancelled when the node stops. From then on, sandboxes are committed without `delay`.
    skip_delay: CancellationToken,
    /// Held for a sandbox while it is committed.
    committing: KeyedMutex,
    uploads: Semaphore,
    /// Takes the id of each sandbox that is no longer living here, so that it is removed from the repository.
    departed: mpsc::UnboundedSender<SandboxId>,
    records: Records,
    logs: Logs,
    snapshots: Snapshots,
    transfers: Transfers,
    claims: Arc<dyn Claims>,
    tasks: Tasks,
    timings: Timings,
}

impl Publisher {
    pub(crate) fn new(
        delay: Duration,
        departed: mpsc::UnboundedSender<SandboxId>,
        store: &node_store::Opened,
        claims: Arc<dyn Claims>,
        tasks: Tasks,
        timings: Timings,
    ) -> Self {
        Self {
            delay,
            skip_delay: CancellationToken::new(),
            committing: KeyedMutex::default(),
            uploads: Semaphore::new(COMMITS_AT_ONCE),
            departed,
            records: store.records.clone(),
            logs: store.logs.clone(),
            snapshots: store.snapshots.clone(),
            transfers: store.transfers.clone(),
            claims,
            tasks,
            timings,
        }
    }

    /// From now on, each paused sandbox is committed at once.
    pub(crate) fn stop_delaying(&self) {
        self.skip_delay.cancel();
    }

    /// Has a sandbox that is no longer living here removed from the cluster and the repository, in the background.
    pub(crate) fn withdraw(&self, id: SandboxId) {
        // The receiver is gone only if the node is shutting down. The next server then finds the upload noted in the
        // database, and withdraws the sandbox.
        let _ = self.departed.send(id);
    }

    /// Keeps the repository up to date with one sandbox, until the sandbox ends or moves away.
    pub(crate) async fn follow(self: Arc<Self>, handle: SandboxHandle) {
        let mut view = handle.watch();
        let mut is_failing = false;
        loop {
            view.mark_unchanged();
            let sandbox = handle.sandbox();
            let needs_commit = sandbox.lifecycle.apparent_state() == State::Paused
                && sandbox.stage != Stage::Committed;
            tokio::select! {
                biased;
                changed = view.changed() => if changed.is_ok() { continue } else { break },
                _ = timeout(self.delay, self.skip_delay.cancelled()), if needs_commit => {}
            }
            let outcome = self.publish(&handle.id).await;
            match &outcome {
                Ok(Some(epoch)) => handle.published_epoch.store(*epoch, Ordering::Relaxed),
                Ok(None) => {}
                Err(error) => {
                    if !is_failing {
                        let entry = LogEntry::lifecycle("cannot be committed yet")
                            .with("error", error.with_causes());
                        self.logs.add(&handle.id, entry.warning()).await;
                    }
                    sleep(RETRY_INTERVAL).await;
                }
            }
            is_failing = outcome.is_err();
        }
        if !self.tasks.is_closing() {
            self.withdraw(handle.id.clone());
        }
    }

    /// Commits a paused sandbox, and returns the epoch that the repository then has. Returns `None` if there is nothing
    /// to commit: the sandbox runs, is gone, or is only idle and not offered to another node.
    pub(crate) async fn publish(&self, id: &SandboxId) -> Result<Option<u64>> {
        let _only_commit = self.committing.lock(id).await;
        let _upload = self.uploads.acquire().await.expect("the semaphore is never closed");
        let Some(record) = self.records.get(id).await?.filter(Record::is_publishable) else {
            return Ok(None);
        };
        let Some(head) = self.snapshots.get(record.head).await? else { return Ok(None) };
        let epoch = record.epoch;
        if self.records.epochs(id).await?.is_none_or(|epochs| epochs.finished != epoch) {
            let log =
                if self.claims.can_be_revoked() { self.logs.read(id).await? } else { Vec::new() };
            self.commit(&Published { record, log }, &head).await?;
        }
        Ok(Some(epoch))
    }

    /// Writes a record and its snapshot to the repository, in place of the sandbox's earlier epochs.
    pub(crate) async fn commit(&self, published: &Published, head: &Snapshot) -> Result<()> {
        let id = published.record.id();
        let epoch = published.record.epoch;
        self.records.begin_upload(id, epoch).await?;
        let json = serde_json::to_value(published).expect("a record is JSON");
        let write = async {
            if self.claims.can_be_revoked() {
                // The upload may take long, so the claim is checked both before and after it.
                self.claims.confirm(id).await?;
                self.transfers.upload_files(head).await?;
                self.claims.confirm(id).await?;
            }
            Ok::<_, Error>(self.transfers.commit_paused(head, id, epoch, json).await?)
        };
        self.timings.step("commit", write).await?;
        self.transfers.delete_paused(id, epoch - 1).await?;
        self.records.finish_upload(id, epoch).await?;
        self.transfers.offload(head).await;
        Ok(())
    }
}
