//! The handle that keeps a snapshot on this node.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use node_tasks::lock;
use sandbox_model::Stage;
use snapshot_repo::Manifest;
use tokio::sync::Notify;

/// A snapshot that can be used on this node. Its files stay for as long as any clone of this exists.
pub type Snapshot = Arc<Lease>;

/// Reports a snapshot's current [`Stage`], without protecting the snapshot from garbage collection.
#[derive(Clone, Default)]
pub struct StageWatch(Arc<Mutex<Stage>>);

impl StageWatch {
    /// The stage that the snapshot has reached.
    pub fn get(&self) -> Stage {
        *lock(&self.0)
    }

    pub(crate) fn raise_to(&self, stage: Stage) {
        let mut reached = lock(&self.0);
        *reached = stage.max(*reached);
    }
}

/// What the clones of a [`Snapshot`] share. It dereferences to the snapshot's manifest.
pub struct Lease {
    manifest: Manifest,
    /// How durable the snapshot is: only captured, synced to this node's disk, or committed to the repository.
    pub stage: StageWatch,
    /// Whether the next restore is to record what it reads, for later restores to prefetch.
    pub wants_working_set: AtomicBool,
    /// Whether a restore has already begun to load the memory pages that a guest needs first.
    pub is_prefaulted: AtomicBool,
    released: Arc<Notify>,
}

impl Lease {
    /// `released` is notified when the lease is dropped.
    pub(super) fn new(manifest: Manifest, released: Arc<Notify>) -> Self {
        Self {
            manifest,
            stage: StageWatch::default(),
            wants_working_set: AtomicBool::new(false),
            is_prefaulted: AtomicBool::new(false),
            released,
        }
    }
}

impl Deref for Lease {
    type Target = Manifest;

    fn deref(&self) -> &Manifest {
        &self.manifest
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.released.notify_one();
    }
}
