//! The snapshots and sandboxes on this node: their rows in the database, and their files.
//!
//! A snapshot is kept while a sandbox's record or ending names it, or a [`Snapshot`] handle is alive. A file,
//! or the [pointer](Staging) that stands for it once it is committed, is kept while a kept snapshot lists it. Rows are written before files
//! arrive, and removed for good before files go, so a collection never takes a file that is needed.
//!
//! Everything here blocks.

mod lease;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use snapshot_repo::{Manifest, SnapshotId, Staging};
use tokio::sync::Notify;

use self::lease::Lease;
pub use self::lease::Stage;
pub(crate) use self::lease::{Progress, Snapshot};
use crate::database::{Copies, Database};
use crate::ending::Ending;
use crate::error::{Result, cannot, warn_if_failed};
use crate::sandbox::Record;
use crate::{Home, random};

pub(crate) struct Store {
    pub(crate) dir: PathBuf,
    pub(crate) staging: Staging,
    /// Random, so that no other node of the repository has it.
    pub(crate) node_id: String,
    /// Told whenever a collection may find something.
    pub(crate) released: Arc<Notify>,
    /// Told whenever a record has changed.
    pub(crate) changed: Notify,
    state: Mutex<State>,
    copies: Copies,
}

struct State {
    database: Database,
    leases: HashMap<SnapshotId, Weak<Lease>>,
    /// Whether each file that this process has tried to sync is durable. Linux reports a failed
    /// write once, so a second try would seem to succeed.
    synced: HashMap<String, bool>,
}

impl Store {
    /// Opens the store, and removes the files that a crash left without a row.
    pub(crate) fn open(home: &Home) -> Result<Self> {
        Home::check_database(home.path())?;
        let database = Database::open(&home.database())?;
        let (dir, copies) = (home.store_dir(), Copies(home.records_dir()));
        let home = home.instance();
        // A copy of a home is another node, or each would release the other's holds.
        let is_same_home = database.fact("home")?.is_some_and(|known| known == home);
        let node_id = database.fact("node")?.filter(|_| is_same_home).unwrap_or_else(random::id);
        database.put_fact("node", &node_id)?;
        database.put_fact("home", home)?;
        copies.update_all(&database)?;
        let staging = Staging::new(dir.clone(), node_id.clone());
        let state = State { database, leases: HashMap::new(), synced: HashMap::new() };
        let (released, changed) = Default::default();
        let store = Self { dir, staging, node_id, released, changed, state: state.into(), copies };
        let files = store.staging.files()?;
        // What is committed was never synced here, and a crash may have torn it.
        files.iter().try_for_each(|file| store.staging.unstage(file))?;
        store.remove_if_unneeded(files)?;
        Ok(store)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }

    /// Uses the tables that have nothing to do with files.
    pub(crate) fn database<T>(&self, work: impl FnOnce(&Database) -> T) -> T {
        work(&self.state().database)
    }

    pub(crate) fn records(&self) -> Result<Vec<Record>> {
        self.state().database.sandboxes()
    }

    pub(crate) fn save(&self, record: &Record) -> Result<()> {
        self.change(&record.sandbox.id, |database| database.put_sandbox(record))
    }

    pub(crate) fn bury(&self, ending: &Ending, console: &str) -> Result<()> {
        self.change(&ending.record.sandbox.id, |database| database.put_ending(ending, console))
    }

    /// Changes the rows of the sandbox `id`, and then their copy.
    fn change(&self, id: &str, change: impl FnOnce(&Database) -> Result<()>) -> Result<()> {
        let database = &self.state().database;
        change(database)?;
        self.copies.update(database, id);
        self.changed.notify_one();
        Ok(())
    }

    /// Forgets for good a sandbox that has gone to another node.
    pub(crate) fn disown(&self, id: &str) -> Result<()> {
        self.change(id, |database| database.disown(id))?;
        self.released.notify_one();
        self.sync_records()
    }

    /// Makes all that was saved so far survive a power cut.
    pub(crate) fn sync_records(&self) -> Result<()> {
        let sync = self.state().database.sync();
        sync()
    }

    /// Makes a snapshot's files survive a power cut.
    pub(crate) fn sync_files(&self, snapshot: &Snapshot) -> Result<()> {
        for name in snapshot.file_names() {
            let path = self.dir.join(&name);
            let known = self.state().synced.get(&name).copied();
            let outcome = match known {
                Some(true) => continue,
                Some(false) => Err(io::Error::other("the host's disk failed to write it")),
                None => match File::open(&path) {
                    // Its pointer is durable.
                    Err(_) if self.staging.is_committed(&name) => continue,
                    opened => opened.map_err(cannot("open", &path))?.sync_all(),
                },
            };
            *self.state().synced.entry(name).or_insert(true) &= outcome.is_ok();
            outcome.map_err(cannot("sync", &path))?;
        }
        File::open(&self.dir).and_then(|dir| dir.sync_all()).map_err(cannot("sync", &self.dir))?;
        snapshot.progress.reach(Stage::Durable);
        Ok(())
    }

    /// Adds a snapshot whose files are in the store already, or else in `scratch`, where they stay.
    pub(crate) fn add(&self, manifest: Manifest, scratch: &Path) -> Result<Snapshot> {
        let snapshot = self.insert(manifest)?;
        for file in snapshot.file_names().filter(|file| !self.staging.has(file)) {
            let source = scratch.join(&file);
            fs::hard_link(&source, self.dir.join(&file)).map_err(cannot("store", &source))?;
        }
        Ok(snapshot)
    }

    pub(crate) fn get(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        let mut state = self.state();
        if let Some(snapshot) = state.leases.get(&id).and_then(Weak::upgrade) {
            return Ok(Some(snapshot));
        }
        Ok(state.database.snapshot(id)?.map(|manifest| self.lease(&mut state, manifest)))
    }

    /// Adds a snapshot whose files are yet to come.
    pub(crate) fn insert(&self, manifest: Manifest) -> Result<Snapshot> {
        let mut state = self.state();
        state.database.put_snapshot(&manifest)?;
        let held = state.leases.get(&manifest.id).and_then(Weak::upgrade);
        Ok(held.unwrap_or_else(|| self.lease(&mut state, manifest)))
    }

    fn lease(&self, state: &mut State, manifest: Manifest) -> Snapshot {
        let snapshot = Arc::new(Lease::new(manifest, Arc::clone(&self.released)));
        state.leases.insert(snapshot.id, Arc::downgrade(&snapshot));
        snapshot
    }

    /// Removes the snapshots that nothing keeps, and gives their ids.
    pub(crate) fn collect(&self) -> Result<Vec<SnapshotId>> {
        let mut state = self.state();
        state.leases.retain(|_, lease| lease.strong_count() > 0);
        let mut removed = state.database.unused_snapshots()?;
        removed.retain(|id| !state.leases.contains_key(id));
        let mut files = Vec::new();
        for id in &removed {
            files.extend(state.database.delete_snapshot(*id)?);
        }
        drop(state);
        if !removed.is_empty() {
            self.sync_records()?;
            warn_if_failed(
                "free a snapshot's files until the next start",
                self.remove_if_unneeded(files),
            );
        }
        Ok(removed)
    }

    fn remove_if_unneeded(&self, files: impl IntoIterator<Item = String>) -> Result<()> {
        for file in files {
            let path = self.dir.join(&file);
            // Freeing a large file is slow. While it is held open, that waits until after the lock.
            let _held = File::open(&path);
            let mut state = self.state();
            if !state.database.needs_file(&file)? {
                state.synced.remove(&file);
                self.staging.remove(&file)?;
            }
        }
        Ok(())
    }
}

/// The names in `dir`.
pub(crate) fn list(dir: &Path) -> Result<Vec<String>> {
    let name =
        |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(dir).and_then(|entries| entries.map(name).collect()).map_err(cannot("list", dir))
}

pub(crate) fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.map_err(cannot("remove", path)),
    }
}
