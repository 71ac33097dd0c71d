//! The cache of what builds have made on their way, by key.
//!
//! A step is first on this node alone, where the next try of a failed build finds it. It is committed
//! with the first template that is made of it, and then lasts as long as any such template does.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use image_oci::Digest;
use serde::Serialize;

use super::lock;
use crate::error::Result;
use crate::node::Node;
use crate::store::{Snapshot, Stage};

const KEPT_FOR: Duration = Duration::from_secs(3600);

/// A digest of all that decides what a step makes.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub(super) struct Key(Digest);

impl Key {
    pub(super) fn of(inputs: impl Serialize) -> Self {
        Self(Digest::of(serde_json::to_vec(&inputs).expect("inputs are JSON")))
    }

    pub(super) fn hex(self) -> String {
        self.0.hex()
    }
}

/// The steps that this node has made or used lately.
#[derive(Default)]
pub(crate) struct Recent(Mutex<HashMap<Key, (Snapshot, Instant)>>);

impl Recent {
    pub(super) fn get(&self, key: Key) -> Option<Snapshot> {
        lock(&self.0).get_mut(&key).map(|(snapshot, used)| {
            *used = Instant::now();
            snapshot.clone()
        })
    }

    pub(super) fn put(&self, key: Key, snapshot: &Snapshot) {
        lock(&self.0).insert(key, (snapshot.clone(), Instant::now()));
    }

    pub(crate) fn drop_idle(&self) {
        lock(&self.0).retain(|_, (_, used)| used.elapsed() < KEPT_FOR);
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}

pub(super) async fn look_up(node: &Arc<Node>, key: Key) -> Result<Option<Snapshot>> {
    if let Some(snapshot) = node.builds.steps.get(key) {
        return Ok(Some(snapshot));
    }
    let repository = node.patient_repository().await?;
    let Some(step) = repository.step(&key.hex()).await? else { return Ok(None) };
    let snapshot = node.insert(step.snapshot.manifest.clone()).await?;
    if !node.store.staging.link_files(repository, &step.snapshot).await? {
        return Ok(None);
    }
    snapshot.progress.reach(Stage::Committed);
    node.builds.steps.put(key, &snapshot);
    Ok(Some(snapshot))
}

pub(super) async fn commit(node: &Arc<Node>, key: Key, snapshot: Snapshot) -> Result<()> {
    if snapshot.progress.stage() == Stage::Committed {
        return Ok(());
    }
    // Even a failure may have left garbage.
    node.untidy.notify_one();
    node.store.staging.commit_step(node.patient_repository().await?, &snapshot, &key.hex()).await?;
    snapshot.progress.reach(Stage::Committed);
    node.tasks.spawn(Arc::clone(node).offload(snapshot));
    Ok(())
}
