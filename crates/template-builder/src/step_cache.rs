//! The cache of the snapshots that builds have made on their way, by key.
//!
//! A step is first known to this node alone, where the next attempt at a failed build finds it. The step is
//! committed to the repository with the first template that is made from it, and then lasts as long as any such
//! template.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use image_oci::Digest;
use node_store::{Snapshot, Transfers};
use node_tasks::lock;
use serde::Serialize;

use crate::error::Result;

const KEPT_FOR: Duration = Duration::from_secs(3600);

/// A digest of all that decides what a step makes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Key(Digest);

impl Key {
    pub(crate) fn of(inputs: impl Serialize) -> Self {
        Self(Digest::of(serde_json::to_vec(&inputs).expect("inputs are JSON")))
    }

    pub(crate) fn hex(self) -> String {
        self.0.hex()
    }
}

#[derive(Clone)]
pub(crate) struct StepCache {
    /// The steps that this node has made or used lately, each with the time of its last use.
    recent: Arc<Mutex<HashMap<Key, (Snapshot, Instant)>>>,
    transfers: Transfers,
}

impl StepCache {
    pub(crate) fn new(transfers: Transfers) -> Self {
        Self { recent: Arc::default(), transfers }
    }

    /// Looks on this node, and then in the repository.
    pub(crate) async fn get(&self, key: Key) -> Result<Option<Snapshot>> {
        if let Some(snapshot) = self.get_local(key) {
            return Ok(Some(snapshot));
        }
        let imported = self.transfers.import_step(&key.hex()).await?;
        Ok(imported.inspect(|snapshot| self.put_local(key, snapshot)))
    }

    pub(crate) fn get_local(&self, key: Key) -> Option<Snapshot> {
        let mut recent = lock(&self.recent);
        let (snapshot, last_use) = recent.get_mut(&key)?;
        *last_use = Instant::now();
        Some(snapshot.clone())
    }

    pub(crate) fn put_local(&self, key: Key, snapshot: &Snapshot) {
        lock(&self.recent).insert(key, (snapshot.clone(), Instant::now()));
    }

    /// Makes a later [`commit`](Self::commit) of `snapshot` quick.
    pub(crate) async fn upload_files(&self, snapshot: &Snapshot) -> Result<()> {
        Ok(self.transfers.upload_files(snapshot).await?)
    }

    pub(crate) async fn commit(&self, key: Key, snapshot: Snapshot) -> Result<()> {
        Ok(self.transfers.commit_step(&key.hex(), snapshot).await?)
    }

    pub(crate) fn release_unused(&self) {
        lock(&self.recent).retain(|_, (_, last_use)| last_use.elapsed() < KEPT_FOR);
    }

    pub(crate) fn release_all(&self) {
        lock(&self.recent).clear();
    }
}
