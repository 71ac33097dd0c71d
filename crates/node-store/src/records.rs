//! The stored records of a node's sandboxes, living and ended.

use std::sync::Arc;

use jiff::Timestamp;
use sandbox_model::{Ending, Record, SandboxId};
use tokio::sync::Notify;

use crate::database::{BATCH, Copies, Database, DatabaseThread, Epochs};
use crate::error::Result;

/// Reads and writes the records of sandboxes.
///
/// A write survives a crash of the server. It survives a power cut only after a [`sync`](Self::sync).
#[derive(Clone)]
pub struct Records {
    pub(crate) database: DatabaseThread,
    pub(crate) copies: Arc<Copies>,
    /// Notified after each change to a record.
    pub(crate) changed: Arc<Notify>,
    /// Notified when a snapshot may have lost its last user.
    pub(crate) snapshot_released: Arc<Notify>,
}

impl Records {
    /// Returns the records of all living sandboxes.
    pub async fn all(&self) -> Result<Vec<Record>> {
        self.database.call(Database::sandboxes).await
    }

    /// Returns the record of a living sandbox.
    pub async fn get(&self, id: &SandboxId) -> Result<Option<Record>> {
        self.on_sandbox(id, Database::sandbox).await
    }

    /// Adds or replaces a record. If the sandbox had ended, that ending is deleted.
    pub async fn save(&self, record: Record) -> Result<()> {
        self.change(record.id().clone(), move |db, _| db.put_sandbox(&record)).await
    }

    /// Moves a sandbox from the living to the ended. `console` is the last output of its VM.
    pub async fn save_ending(&self, ending: Ending, console: String) -> Result<()> {
        self.change(ending.record.id().clone(), move |db, _| db.put_ending(&ending, &console)).await
    }

    /// Durably deletes all that is known of a sandbox that has moved to another node.
    pub async fn delete_moved(&self, id: &SandboxId) -> Result<()> {
        self.change(id.clone(), Database::delete_sandbox).await?;
        self.snapshot_released.notify_one();
        self.sync().await
    }

    /// Makes every finished write to the database survive a power cut.
    pub async fn sync(&self) -> Result<()> {
        self.database.sync().await
    }

    /// Waits until a record has changed since the last call returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Sets disk space aside for the database again, so that sandboxes can be killed on a full disk.
    pub async fn reserve_space(&self) -> Result<()> {
        let reserve = |db: &Database| {
            db.reserve_space();
            Ok(())
        };
        self.database.call(reserve).await
    }

    /// Changes the rows of a sandbox, and then their [copy](Copies).
    async fn change(
        &self,
        id: SandboxId,
        change: impl FnOnce(&Database, &str) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let copies = Arc::clone(&self.copies);
        let changed = Arc::clone(&self.changed);
        let job = move |db: &Database| {
            change(db, &id)?;
            copies.update(db, &id);
            changed.notify_one();
            Ok(())
        };
        self.database.call(job).await
    }

    async fn on_sandbox<T: Send + 'static>(
        &self,
        id: &SandboxId,
        job: impl FnOnce(&Database, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let id = id.clone();
        self.database.call(move |db| job(db, &id)).await
    }
}

/// Sandboxes that have ended.
impl Records {
    /// Returns the ending of a sandbox.
    pub async fn ending(&self, id: &SandboxId) -> Result<Option<Ending>> {
        self.on_sandbox(id, Database::ending).await
    }

    /// Returns a batch of the endings that are older than the one with this time and id, newest first.
    pub async fn endings_before(&self, at: Timestamp, id: &SandboxId) -> Result<Vec<Ending>> {
        self.on_sandbox(id, move |db, id| db.endings_before(at, id)).await
    }

    /// Returns the last output of an ended sandbox's VM, or an empty string if the sandbox has no ending.
    pub async fn console(&self, id: &SandboxId) -> Result<String> {
        self.on_sandbox(id, Database::console).await
    }

    /// Durably rewrites an ending whose restore point has changed.
    pub async fn save_restore_point(&self, ending: Ending) -> Result<()> {
        self.database.call(move |db| db.put_restore_point(&ending)).await?;
        self.sync().await
    }

    /// Deletes an ending with its log.
    pub async fn delete_ending(&self, id: &SandboxId) -> Result<()> {
        self.on_sandbox(id, Database::delete_ending).await?;
        self.snapshot_released.notify_one();
        Ok(())
    }

    /// Deletes the endings from before `endings_before`, and the final disks from before `disks_before`. An ending
    /// stays until its `kept_until`, and a disk stays as long as its ending if a guest's panic or shutdown left it, or
    /// if it has writes that did not reach their volume.
    pub async fn expire(&self, endings_before: Timestamp, disks_before: Timestamp) -> Result<()> {
        let mut freed =
            self.database.call(move |db| db.drop_final_disks_before(disks_before)).await?;
        loop {
            let count =
                self.database.call(move |db| db.delete_endings_before(endings_before)).await?;
            freed += count;
            if count < BATCH as usize {
                break;
            }
        }
        if freed > 0 {
            self.snapshot_released.notify_one();
        }
        Ok(())
    }
}

/// Which epochs (versions of a sandbox's record) this node has written to the repository.
impl Records {
    /// Returns which versions of a sandbox's record this node has uploaded. Returns `None` if it has never begun an
    /// upload, or has forgotten its uploads since.
    pub async fn epochs(&self, id: &SandboxId) -> Result<Option<Epochs>> {
        self.on_sandbox(id, Database::epochs).await
    }

    /// Like [`epochs`](Self::epochs), but also returns `None` while the sandbox is living on this node.
    pub async fn epochs_if_gone(&self, id: &SandboxId) -> Result<Option<Epochs>> {
        self.on_sandbox(
            id,
            |db, id| if db.sandbox(id)?.is_none() { db.epochs(id) } else { Ok(None) },
        )
        .await
    }

    /// Durably notes that version `epoch` of a sandbox's record is about to be uploaded. So even after a crash, the
    /// node knows that it has something to remove from the repository.
    pub async fn begin_upload(&self, id: &SandboxId, epoch: u64) -> Result<()> {
        let note = move |db: &Database, id: &str| {
            db.put_epochs(id, Epochs { begun: epoch, ..db.epochs(id)?.unwrap_or_default() })
        };
        self.on_sandbox(id, note).await?;
        self.sync().await
    }

    /// Notes that the repository has version `epoch` of a sandbox's record.
    pub async fn finish_upload(&self, id: &SandboxId, epoch: u64) -> Result<()> {
        self.on_sandbox(id, move |db, id| {
            db.put_epochs(id, Epochs { begun: epoch, finished: epoch })
        })
        .await
    }

    /// Forgets a sandbox's uploads up to version `begun`, once this node no longer has to remove them from the
    /// repository. Does nothing if a later upload has begun.
    pub async fn forget_uploads(&self, id: &SandboxId, begun: u64) -> Result<()> {
        self.on_sandbox(id, move |db, id| db.delete_epochs(id, begun)).await
    }

    /// Returns the sandboxes that are no longer living here, and may still be in the repository.
    pub async fn uploaded_and_gone(&self) -> Result<Vec<SandboxId>> {
        let ids = self.database.call(Database::published_and_gone).await?;
        Ok(ids.iter().map(|id| id.as_str().into()).collect())
    }
}
