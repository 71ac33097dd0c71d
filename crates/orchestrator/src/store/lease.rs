//! The handle that keeps a snapshot on this node.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use snapshot_repo::Manifest;
use tokio::sync::Notify;

/// A snapshot whose files are in the store, and stay there for as long as this is held.
pub(crate) type Snapshot = Arc<Lease>;

/// How far a snapshot has come. Each stage covers every layer beneath it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stage {
    /// It can be used on this node.
    #[default]
    Captured,
    /// It survives a power cut.
    Durable,
    /// It is in the repository, and so survives this node.
    Committed,
}

/// A snapshot's stage, which can be watched without keeping the snapshot.
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Mutex<Stage>>);

impl Progress {
    pub(crate) fn stage(&self) -> Stage {
        *self.0.lock().expect("not poisoned")
    }

    pub(crate) fn reach(&self, stage: Stage) {
        let mut reached = self.0.lock().expect("not poisoned");
        *reached = stage.max(*reached);
    }
}

pub(crate) struct Lease {
    manifest: Manifest,
    pub(crate) progress: Progress,
    /// Whether its next restore is to [record](crate::prefetch) what it reads.
    pub(crate) wants_working_set: AtomicBool,
    /// Whether a restore has [loaded](crate::prefault) its memory file.
    pub(crate) is_prefaulted: AtomicBool,
    released: Arc<Notify>,
}

impl Lease {
    /// `released` is told when it is dropped.
    pub(super) fn new(manifest: Manifest, released: Arc<Notify>) -> Self {
        let (progress, wants_working_set, is_prefaulted) = Default::default();
        Self { manifest, progress, wants_working_set, is_prefaulted, released }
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
