//! The snapshots that can be used on this node: their rows in the database, and their files in `store/`.
//!
//! A snapshot is kept while the record of a living or ended sandbox names it, or while a [`Snapshot`] handle exists.
//! A file is kept while a kept snapshot lists it. Once a file is committed to the repository, a small
//! pointer takes its place, and is kept in the same way.
//!
//! A snapshot's rows are written before its files arrive, and are durably deleted before its files are.
//! So a collection never removes a file that is needed, even after a crash.

mod lease;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use node_tasks::{Tasks, lock, warn_if_failed};
use sandbox_model::{Stage, cannot};
use snapshot_repo::{Manifest, SnapshotId, Staging};
use tokio::sync::Notify;

pub use self::lease::{Lease, Snapshot, StageWatch};
use crate::database::{Database, DatabaseThread};
use crate::error::Result;
use crate::files;
use crate::scratch::Scratch;

/// Adds, finds and syncs the snapshots on this node.
#[derive(Clone)]
pub struct Snapshots {
    database: DatabaseThread,
    tasks: Tasks,
    shared: Arc<Shared>,
}

struct Shared {
    staging: Staging,
    slots_dir: PathBuf,
    /// Leases are added only on the database's thread, where collections run too. So no lease is ever made
    /// for a snapshot that is being collected.
    leases: Mutex<HashMap<SnapshotId, Weak<Lease>>>,
    /// Whether the sync of each file succeeded, by the file's name. Linux reports a failed write only once,
    /// so a second sync would seem to succeed.
    synced: Mutex<HashMap<String, bool>>,
    /// Notified when a snapshot may have lost its last user.
    released: Arc<Notify>,
    /// Held while snapshots are freed, so that a freed snapshot is not imported again before the storage process has
    /// stopped exporting its memory.
    freeing: tokio::sync::Mutex<()>,
}

impl Snapshots {
    /// Opens the snapshots, and cleans up after a crash: it removes the local copies of committed files, and the
    /// files that no snapshot in the database lists.
    pub(crate) async fn open(
        database: DatabaseThread,
        tasks: Tasks,
        staging: Staging,
        slots_dir: PathBuf,
        released: Arc<Notify>,
    ) -> Result<Self> {
        let shared = Shared {
            staging,
            slots_dir,
            leases: Mutex::default(),
            synced: Mutex::default(),
            released,
            freeing: tokio::sync::Mutex::default(),
        };
        let snapshots = Self { database, tasks, shared: Arc::new(shared) };
        let shared = Arc::clone(&snapshots.shared);
        let unstage_committed = move || -> Result<_> {
            let files = shared.staging.files()?;
            // The local copy of a committed file was never synced, so a crash may have torn it.
            files.iter().try_for_each(|file| shared.staging.unstage(file))?;
            Ok(files)
        };
        let files = snapshots.tasks.blocking(unstage_committed).await?;
        snapshots.remove_unneeded(Vec::from_iter(files)).await?;
        Ok(snapshots)
    }

    /// Returns a snapshot, if this node has it.
    pub async fn get(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        if let Some(snapshot) = self.shared.leased(id) {
            return Ok(Some(snapshot));
        }
        let shared = Arc::clone(&self.shared);
        self.database
            .call(move |db| Ok(db.snapshot(id)?.map(|manifest| shared.lease(manifest))))
            .await
    }

    /// Adds a snapshot whose files are all in the store already, because other snapshots have them.
    pub async fn add(&self, manifest: Manifest) -> Result<Snapshot> {
        self.add_from(manifest, self.shared.staging.dir()).await
    }

    /// Adds a snapshot whose new files are in `folder`. They are hard-linked, so they also stay there.
    pub async fn add_from(&self, manifest: Manifest, folder: &Path) -> Result<Snapshot> {
        let snapshot = self.insert(manifest).await?;
        let shared = Arc::clone(&self.shared);
        let folder = folder.to_owned();
        let link = move || {
            for file in snapshot.file_names().filter(|file| !shared.staging.has(file)) {
                let source = folder.join(&file);
                fs::hard_link(&source, shared.staging.dir().join(&file))
                    .map_err(cannot("store", &source))?;
            }
            Ok(snapshot)
        };
        self.tasks.blocking(link).await
    }

    /// Makes a snapshot's files survive a power cut. Once the sync of a file has failed, later calls fail for it too.
    pub async fn sync(&self, snapshot: &Snapshot) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let snapshot = snapshot.clone();
        let sync = move || {
            snapshot.file_names().try_for_each(|name| shared.sync_file(name))?;
            files::sync(shared.staging.dir())?;
            snapshot.stage.raise_to(Stage::Durable);
            Ok(())
        };
        self.tasks.blocking(sync).await
    }

    /// Makes a temporary folder in which to prepare files for [`add_from`](Self::add_from).
    pub fn scratch(&self) -> Result<Scratch> {
        Ok(Scratch::create(&self.shared.slots_dir, self.tasks.clone())?)
    }

    /// The size in bytes of a snapshot's file, whether it is local or committed, or `None` if that cannot be read.
    pub fn file_size(&self, name: &str) -> Option<u64> {
        self.shared.staging.size(name).ok()
    }

    /// Whether the content of a snapshot's file is on this node, and not only a pointer to the repository.
    pub(crate) fn is_local(&self, name: &str) -> bool {
        self.shared.staging.dir().join(name).exists()
    }

    pub(crate) fn staging(&self) -> &Staging {
        &self.shared.staging
    }

    /// Adds the rows of a committed snapshot. The caller then writes the pointers to its files.
    pub(crate) async fn insert_committed(&self, manifest: Manifest) -> Result<Snapshot> {
        let _not_freeing = self.lock_freeing().await;
        self.insert(manifest).await
    }

    async fn insert(&self, manifest: Manifest) -> Result<Snapshot> {
        let shared = Arc::clone(&self.shared);
        let insert = move |db: &Database| {
            db.put_snapshot(&manifest)?;
            Ok(shared.lease(manifest))
        };
        self.database.call(insert).await
    }
}

/// Methods for garbage collection.
impl Snapshots {
    pub(crate) async fn lock_freeing(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.shared.freeing.lock().await
    }

    /// Waits until a snapshot may have lost its last user.
    pub(crate) async fn released(&self) {
        self.shared.released.notified().await;
    }

    /// Whether this node has the snapshot `id`. Unlike [`get`](Self::get), this does not protect it from collection.
    pub(crate) async fn contains(&self, id: SnapshotId) -> Result<bool> {
        self.database.call(move |db| Ok(db.snapshot(id)?.is_some())).await
    }

    /// Whether any snapshot on this node needs the file.
    pub(crate) async fn needs_file(&self, name: String) -> Result<bool> {
        self.database.call(move |db| db.needs_file(&name)).await
    }

    /// Removes the snapshots that no sandbox's record names and that have no handle, and returns their ids.
    pub(crate) async fn collect(&self) -> Result<Vec<SnapshotId>> {
        let shared = Arc::clone(&self.shared);
        let delete_rows = move |db: &Database| {
            let mut unused = db.unused_snapshots()?;
            let mut leases = lock(&shared.leases);
            leases.retain(|_, lease| lease.strong_count() > 0);
            unused.retain(|id| !leases.contains_key(id));
            drop(leases);
            let mut files = Vec::new();
            for id in &unused {
                files.extend(db.delete_snapshot(*id)?);
            }
            Ok((unused, files))
        };
        let (removed, files) = self.database.call(delete_rows).await?;
        if !removed.is_empty() {
            self.database.sync().await?;
            warn_if_failed(
                "free a snapshot's files until the next start",
                self.remove_unneeded(files).await,
            );
        }
        Ok(removed)
    }

    /// Removes those of `names` that no snapshot needs.
    async fn remove_unneeded(&self, names: Vec<String>) -> Result<()> {
        for name in names {
            let shared = Arc::clone(&self.shared);
            // On the database's thread, so that no snapshot comes to need the file between check and removal.
            let unlink = move |db: &Database| {
                if db.needs_file(&name)? {
                    return Ok(None);
                }
                let still_open = File::open(shared.staging.dir().join(&name)).ok();
                lock(&shared.synced).remove(&name);
                shared.staging.remove(&name)?;
                Ok(still_open)
            };
            // Freeing a large file's blocks is slow. That happens at its last close, on another thread.
            if let Some(file) = self.database.call(unlink).await? {
                let close = move || -> Result<()> {
                    drop(file);
                    Ok(())
                };
                self.tasks.blocking(close).await?;
            }
        }
        Ok(())
    }
}

impl Shared {
    fn leased(&self, id: SnapshotId) -> Option<Snapshot> {
        lock(&self.leases).get(&id).and_then(Weak::upgrade)
    }

    /// Returns the snapshot's existing lease, or else a new one. Call it only on the database's thread.
    fn lease(&self, manifest: Manifest) -> Snapshot {
        self.leased(manifest.id).unwrap_or_else(|| {
            let snapshot = Arc::new(Lease::new(manifest, Arc::clone(&self.released)));
            lock(&self.leases).insert(snapshot.id, Arc::downgrade(&snapshot));
            snapshot
        })
    }

    fn sync_file(&self, name: String) -> Result<()> {
        let path = self.staging.dir().join(&name);
        let earlier = lock(&self.synced).get(&name).copied();
        let outcome = match earlier {
            Some(true) => return Ok(()),
            Some(false) => Err(io::Error::other("the host's disk failed to write it")),
            None => match File::open(&path) {
                // The pointer to a committed file is durable already.
                Err(_) if self.staging.is_committed(&name) => return Ok(()),
                opened => opened.map_err(cannot("open", &path))?.sync_all(),
            },
        };
        *lock(&self.synced).entry(name).or_insert(true) &= outcome.is_ok();
        Ok(outcome.map_err(cannot("sync", &path))?)
    }
}
