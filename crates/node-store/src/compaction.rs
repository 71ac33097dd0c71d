//! Keeps stacks of layers short, however many captures have added to them.
//!
//! Once a stack is deep, its top layers are merged in the background. The result is a *shortcut*: a few
//! layers with the same content as a run of many. The next capture of any stack that has this run uses the
//! shortcut instead. No existing snapshot changes, and a capture waits only if merging has fallen far behind.
//!
//! Only layers of similar size are merged, so each byte is copied a logarithmic number of times. The bottom
//! layer and an image's layers are never merged, because the most sandboxes share those. And the layers of
//! memory that a sandbox shares with its relatives are never merged with its own, which would end the sharing.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use node_tasks::{Tasks, Timings, lock, warn_if_failed};
use overlaybd_lite::LayerId;
use snapshot_repo::{Manifest, SnapshotId};
use tokio::sync::SetOnce;

use crate::error::Result;
use crate::snapshots::{Snapshot, Snapshots};

/// A stack with more layers than this gets a shortcut.
const DEEP: usize = 16;
/// A capture on a stack with this many layers waits for its shortcut.
const TOO_DEEP: usize = 32;
/// If a deep stack has more shared layers than this, those are merged. Otherwise its own layers are.
const MOST_SHARED: usize = 10;
/// A merge of shared layers may leave this many of them as they are.
const SHARED_TO_KEEP: usize = 6;

/// A stack whose bottom layer must never be merged.
#[derive(Clone, Copy)]
struct Mergeable<'a> {
    layers: &'a [LayerId],
    /// How many of the bottom layers must not be merged with those above them.
    shared: usize,
}

impl<'a> Mergeable<'a> {
    /// Cuts a disk's stack so that its bottom layer is the only one in it that must never be merged.
    fn of_disk(layers: &'a [LayerId], image_layers: usize) -> Self {
        Self { layers: layers.get(image_layers.saturating_sub(1)..).unwrap_or_default(), shared: 1 }
    }
}

/// Makes and applies shortcuts: merged layers that replace a long run of layers in a stack. Clones share the shortcuts.
#[derive(Clone)]
pub struct Compactor {
    shortcuts: Arc<Mutex<Vec<Arc<Shortcut>>>>,
    snapshots: Snapshots,
    storage: storaged::Client,
    tasks: Tasks,
    timings: Timings,
}

struct Shortcut {
    /// The consecutive layers that this shortcut replaces, bottom first.
    run: Vec<LayerId>,
    /// Set when the merge has ended: to a snapshot that keeps the merged layers as its disk, or to `None`
    /// if the merge failed.
    merged: SetOnce<Option<Snapshot>>,
}

impl Shortcut {
    fn position_in(&self, stack: &[LayerId]) -> Option<Range<usize>> {
        let start = stack.windows(self.run.len()).position(|window| window == self.run)?;
        Some(start..start + self.run.len())
    }
}

impl Compactor {
    pub(crate) fn new(
        snapshots: Snapshots,
        storage: storaged::Client,
        tasks: Tasks,
        timings: Timings,
    ) -> Self {
        Self { shortcuts: Arc::default(), snapshots, storage, tasks, timings }
    }

    /// Replaces each run of layers in a new snapshot that has been merged with the result of that merge. Keep the
    /// returned snapshots until the new one has been added: they protect the merged layers from collection.
    pub fn shorten(&self, snapshot: &mut Manifest) -> Vec<Snapshot> {
        let mut own_memory = snapshot.memory.split_off(snapshot.shared_memory_depth());
        let stacks = [&mut snapshot.disk, &mut snapshot.memory, &mut own_memory];
        let volumes = snapshot.volumes.iter_mut().map(|mount| &mut mount.stack.layers);
        let stacks = stacks.into_iter().chain(volumes);
        let merged = stacks.flat_map(|stack| self.apply_shortcuts(stack)).collect();
        snapshot.shared_memory_layers = snapshot.memory.len();
        snapshot.memory.append(&mut own_memory);
        merged
    }

    fn apply_shortcuts(&self, stack: &mut Vec<LayerId>) -> Vec<Snapshot> {
        let apply = |shortcut: &Arc<Shortcut>| {
            let merged = shortcut.merged.get()?.clone()?;
            stack.splice(shortcut.position_in(stack)?, merged.disk.clone());
            Some(merged)
        };
        lock(&self.shortcuts).iter().filter_map(apply).collect()
    }

    /// Starts a merge for each of a snapshot's stacks that needs one.
    pub fn merge_in_background(&self, snapshot: &Snapshot) {
        for stack in mergeable_stacks(snapshot) {
            self.shortcut_for(snapshot, stack);
        }
    }

    /// Waits for the merge of each of a snapshot's stacks that is too deep for another capture. It also returns if a
    /// merge fails or the node shuts down, so a stack may still be too deep afterwards.
    pub async fn wait_until_shallow(&self, snapshot: &Snapshot) {
        self.wait_for_merges(snapshot, TOO_DEEP).await;
    }

    /// Returns a snapshot with the same content as `snapshot`, which must have no memory, and with its deep stacks
    /// merged. This is for one that no capture will build on. If a merge fails, that stack stays as it is.
    pub async fn compacted(&self, snapshot: Snapshot) -> Result<Snapshot> {
        self.wait_for_merges(&snapshot, 0).await;
        let mut manifest = Manifest::clone(&snapshot);
        let merged_layers = self.shorten(&mut manifest);
        if merged_layers.is_empty() {
            return Ok(snapshot);
        }
        manifest.id = SnapshotId::random();
        self.snapshots.add(manifest).await
    }

    /// Waits for the merge of each deep stack that has at least `least_layers`.
    async fn wait_for_merges(&self, snapshot: &Snapshot, least_layers: usize) {
        for stack in mergeable_stacks(snapshot) {
            if stack.layers.len() < least_layers {
                continue;
            }
            if let Some(shortcut) = self.shortcut_for(snapshot, stack) {
                let merged = self.tasks.unless_closing(shortcut.merged.wait());
                let _ = self.timings.step("await_merge", merged).await;
            }
        }
    }

    /// Drops the shortcuts whose run is no longer part of any snapshot.
    pub(crate) async fn drop_obsolete(&self) -> Result<()> {
        let all = lock(&self.shortcuts).clone();
        for shortcut in all {
            let top = shortcut.run.last().expect("a run is never empty");
            if !self.snapshots.needs_file(top.file_name()).await? {
                lock(&self.shortcuts).retain(|other| !Arc::ptr_eq(other, &shortcut));
            }
        }
        Ok(())
    }

    /// Returns the shortcut for a deep stack, and starts a merge if it has none. Returns `None` for a shallow stack.
    fn shortcut_for(&self, snapshot: &Snapshot, stack: Mergeable) -> Option<Arc<Shortcut>> {
        if stack.layers.len() <= DEEP {
            return None;
        }
        let mut shortcuts = lock(&self.shortcuts);
        shortcuts.retain(|shortcut| !matches!(shortcut.merged.get(), Some(None)));
        if let Some(known) =
            shortcuts.iter().find(|shortcut| shortcut.position_in(stack.layers).is_some())
        {
            return Some(Arc::clone(known));
        }
        let run = run_to_merge(stack, |id| self.snapshots.file_size(&id.file_name()).unwrap_or(0))
            .to_vec();
        let shortcut = Arc::new(Shortcut { run, merged: SetOnce::new() });
        shortcuts.push(Arc::clone(&shortcut));
        self.tasks
            .spawn_until_closing(self.clone().complete(snapshot.clone(), Arc::clone(&shortcut)));
        Some(shortcut)
    }

    async fn complete(self, source: Snapshot, shortcut: Arc<Shortcut>) {
        let merged = self.timings.step("merge", self.merge(&source, shortcut.run.clone())).await;
        let _ = shortcut.merged.set(merged.as_ref().ok().cloned());
        warn_if_failed("merge layers", merged);
    }

    async fn merge(&self, source: &Snapshot, run: Vec<LayerId>) -> Result<Snapshot> {
        let scratch = self.snapshots.scratch()?;
        let mut manifest = Manifest::new(
            source.machine,
            source.disk_size,
            source.guest.clone(),
            source.provenance.clone(),
        );
        manifest.disk = self.storage.merge(run, &scratch).await?;
        self.snapshots.add_from(manifest, &scratch).await
    }
}

/// The stacks of a snapshot's disk, memory and volumes.
fn mergeable_stacks(snapshot: &Manifest) -> Vec<Mergeable<'_>> {
    let mut stacks = vec![
        Mergeable::of_disk(&snapshot.disk, snapshot.guest.image_layers),
        Mergeable { layers: &snapshot.memory, shared: snapshot.shared_memory_depth().max(1) },
    ];
    let volumes = snapshot.volumes.iter().map(|mount| &mount.stack);
    stacks.extend(volumes.map(|stack| Mergeable::of_disk(&stack.layers, stack.image_layers)));
    stacks
}

/// Chooses the layers to merge, from among either the shared ones or the others: enough from their top to leave
/// the stack shallow, and then each next one down while it is at most twice as large as those chosen so far.
///
/// All relatives on this node get the same shortcut for their shared layers, and so go on sharing.
fn run_to_merge(stack: Mergeable<'_>, size: impl Fn(LayerId) -> u64) -> &[LayerId] {
    let Mergeable { layers, shared } = stack;
    let (lowest, mut start, end) = if shared > MOST_SHARED {
        (1, SHARED_TO_KEEP, shared)
    } else {
        (shared, DEEP - 2, layers.len())
    };
    let mut total: u64 = layers[start..end].iter().copied().map(&size).sum();
    while start > lowest && size(layers[start - 1]) <= 2 * total {
        start -= 1;
        total += size(layers[start]);
    }
    &layers[start..end]
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_long_history_stays_shallow_spares_its_base_and_copies_each_byte_few_times() {
        const CAPTURES: u64 = 10_000;
        let base = LayerId::random();
        let mut stack = vec![base];
        let mut sizes = HashMap::from([(base, 1)]);
        let mut copied = 0;
        for _ in 0..CAPTURES {
            let id = LayerId::random();
            stack.push(id);
            sizes.insert(id, 1);
            if stack.len() > DEEP {
                let run =
                    run_to_merge(Mergeable { layers: &stack, shared: 1 }, |id| sizes[&id]).to_vec();
                let id = LayerId::random();
                let size = run.iter().map(|id| sizes[id]).sum();
                stack.splice(stack.len() - run.len().., [id]);
                sizes.insert(id, size);
                copied += size;
            }
            assert!(stack.len() <= DEEP && stack[0] == base);
        }
        assert!(copied <= 100 * CAPTURES, "{copied}");
    }

    #[test]
    fn shared_layers_are_never_merged_with_others() {
        let layers = Vec::from_iter((0..=DEEP).map(|_| LayerId::random()));
        for shared in 1..=layers.len() {
            let run = run_to_merge(Mergeable { layers: &layers, shared }, |_| 1);
            assert!(run.len() > 1);
            assert!(run == &layers[shared..] || run == &layers[1..shared], "{shared}");
        }
    }
}
