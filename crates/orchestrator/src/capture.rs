//! Turns a running VM into a snapshot, at a cost in proportion to what changed.
//!
//! 1. [`Instance::freeze`] stops the guest, takes the engine's state and swaps the disk's writable
//!    layer. The guest may run again as soon as this returns.
//! 2. [`Instance::store`] makes layers of both, and a snapshot of those.
//! 3. The caller records that snapshot as the sandbox's head.
//! 4. [`Instance::settle`] lets the next capture build on it.
//!
//! Until the last step nothing is given up. So after a failure or a crash at any point, the next
//! capture is complete. No capture of memory may follow one of the disk alone.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use overlaybd_lite::LayerId;
use snapshot_repo::{Guest, Manifest, SnapshotId};
use vmm::{Capture, EngineInfo};

use crate::error::{Result, cannot, warn_if_failed};
use crate::instance::{Instance, check_flow};
use crate::lifecycle::Scope;
use crate::node::Node;
use crate::sandbox::Record;
use crate::store::{Snapshot, remove_if_present};
use crate::{compact, greet, prefetch};

/// A write-back that takes less than this has left little for the one in the freeze.
const QUICK_WRITE_BACK: Duration = Duration::from_millis(50);
const MAX_WRITE_BACKS: usize = 4;

/// A snapshot that its VM does not build on yet.
pub(crate) struct Stored {
    pub(crate) snapshot: Snapshot,
    /// The layers that the exported disk stands on.
    exported: Vec<LayerId>,
}

/// What was taken of a frozen guest, beside its disk's writable layer.
pub(crate) struct Frozen {
    memory: Option<Capture>,
    /// Whether the guest had just been [flushed](Instance::flush).
    pub(crate) flushed: bool,
}

impl Instance {
    /// Has the guest write out its cache, so that its disk is of use without its memory.
    pub(crate) async fn flush(&self, node: &Node, limit: Duration) -> Result<()> {
        let key = &self.origin.guest.control_key;
        let flush = async { Ok(greet::connect(&self.slot.link).await?.flush(key).await?) };
        let flush = self.vm.process().watch("flush the guest's disk", limit, flush);
        node.metrics.step("flush", flush).await
    }

    /// Whether or not this succeeds, the guest may be frozen afterwards.
    pub(crate) async fn freeze(&mut self, node: &Node, scope: Scope) -> Result<Frozen> {
        // An engine finishes the disk's reads before it stops.
        check_flow(node.storage.stalls(&self.slot.id).await?)?;
        // Tidies up after failed captures. While that fails too, no more layers are added.
        node.storage.seal_disk(&self.slot.id).await?;
        node.metrics.step("write_back", self.write_back(node)).await;
        let freeze = async {
            self.vm.freeze().await?;
            let memory = match scope {
                Scope::Full => Some(self.vm.capture().await?),
                Scope::Filesystem => None,
            };
            // Only now has the engine finished every write that its memory knows of.
            node.storage.freeze_disk(&self.slot.id).await?;
            Ok(Frozen { memory, flushed: scope == Scope::Filesystem })
        };
        node.metrics.step("freeze", freeze).await
    }

    /// Empties the host's cache of the disk while the guest still runs. The freeze reports any failure.
    async fn write_back(&self, node: &Node) {
        for _ in 0..MAX_WRITE_BACKS {
            let start = Instant::now();
            let flushed = node.storage.flush_disk(&self.slot.id).await;
            if flushed.is_err() || start.elapsed() < QUICK_WRITE_BACK {
                return;
            }
        }
    }

    /// Takes the disk as it is, without a word to a VMM that does not answer.
    pub(crate) async fn salvage(&self, node: &Node) -> Result<Frozen> {
        node.storage.freeze_disk(&self.slot.id).await?;
        Ok(Frozen { memory: None, flushed: true })
    }

    /// Tells a guest that was frozen what time it is. A guest that does not listen runs on late.
    pub(crate) async fn correct_clock(&self) {
        let corrected = greet::correct_clock(&self.slot.link, &self.origin.guest.control_key).await;
        warn_if_failed("correct a guest's clock", corrected);
    }

    /// Makes a snapshot of `frozen`, which holds what changed since `head`.
    pub(crate) async fn store(
        &self,
        node: &Arc<Node>,
        frozen: Frozen,
        head: &Manifest,
        guest: Guest,
        lineage: Vec<SnapshotId>,
    ) -> Result<Stored> {
        let source = Source { slot: &self.slot.id, engine: &self.engine };
        source.store(node, frozen, head, guest, lineage).await
    }

    /// Gives up what [`Instance::store`] kept in case it had to be done again. Failing to only
    /// makes the next capture larger.
    pub(crate) async fn settle(&mut self, node: &Node, stored: Stored) {
        let Stored { snapshot, exported } = stored;
        let settled = async {
            self.vm.acknowledge()?;
            // Bottom first: whatever remains is then harmless to lay over the snapshot once more.
            exported
                .iter()
                .try_for_each(|id| remove_if_present(&self.slot.dir.join(id.file_name())))?;
            // Even onto the same layers: those in the store give up their space once they are committed.
            node.storage.rebase_disk(&self.slot.id, prefetch::disk_of(&snapshot)).await?;
            Ok(())
        };
        warn_if_failed("tidy up after a capture", node.metrics.step("settle", settled).await);
    }
}

/// The VM that a capture is of, which may be gone.
struct Source<'a> {
    slot: &'a str,
    engine: &'a EngineInfo,
}

impl Source<'_> {
    async fn store(
        &self,
        node: &Arc<Node>,
        frozen: Frozen,
        head: &Manifest,
        guest: Guest,
        lineage: Vec<SnapshotId>,
    ) -> Result<Stored> {
        let scratch = node.home.slots_dir().join(self.slot);
        let exported = node.storage.seal_disk(self.slot).await?.layers;
        let mut manifest =
            Manifest::new(head.machine, head.disk_size, guest, node.provenance.clone());
        manifest.provenance.engine = self.engine.clone();
        (manifest.parent, manifest.lineage) = (Some(head.id), lineage);
        manifest.flushed = frozen.flushed;
        if frozen.memory.is_some() {
            manifest.memory.clone_from(&head.memory);
        }
        // The disk's new layers are those still in the slot. The others are in `head`, or were
        // merged into something that is.
        let is_new =
            |id: &&LayerId| !head.disk.contains(id) && scratch.join(id.file_name()).exists();
        manifest.disk = head.disk.iter().chain(exported.iter().filter(is_new)).copied().collect();
        let shortcuts =
            [&mut manifest.disk, &mut manifest.memory].map(|it| node.compactor.shorten(it));

        let staging = scratch.join("staging");
        let snapshot = node.blocking(move |node| {
            let outcome = assemble(node, manifest, frozen.memory, &scratch, &staging);
            // What is needed has a link in the store by now.
            let _ = fs::remove_dir_all(&staging);
            drop(shortcuts);
            outcome
        });
        Ok(Stored { snapshot: node.metrics.step("store", snapshot).await?, exported })
    }
}

/// Makes a durable snapshot of the disk that a sandbox's dead VM has left, if it had a VM.
pub(crate) async fn salvage_disk(node: &Arc<Node>, record: &Record) -> Result<Option<Snapshot>> {
    let Some((placement, head)) = record.placement.as_ref().zip(node.store.get(record.head)?)
    else {
        return Ok(None);
    };
    compact::make_room(node, &head).await;
    node.storage.freeze_disk(&placement.slot).await?;
    let source = Source { slot: &placement.slot, engine: &placement.engine };
    let frozen = Frozen { memory: None, flushed: true };
    let stored = source.store(node, frozen, &head, record.guest_on(&head), record.lineage.clone());
    let disk = stored.await?.snapshot;
    node.blocking(move |node| node.store.sync_files(&disk).map(|()| Some(disk))).await
}

/// Gathers in `staging` the files that the store lacks, and adds the snapshot to it.
fn assemble(
    node: &Node,
    mut manifest: Manifest,
    capture: Option<Capture>,
    slot: &Path,
    staging: &Path,
) -> Result<Snapshot> {
    fs::create_dir_all(staging).map_err(cannot("create", staging))?;
    for file in manifest.disk.iter().map(|id| id.file_name()) {
        let (source, target) = (slot.join(&file), staging.join(&file));
        if source.exists() && !target.exists() {
            fs::hard_link(&source, target).map_err(cannot("stage", &source))?;
        }
    }
    if let Some(capture) = capture {
        let state = staging.join(manifest.id.state_file_name());
        fs::write(&state, &capture.device_state).map_err(cannot("write", &state))?;
        let changed = overlaybd_lite::import_sparse(
            &capture.memory,
            staging,
            manifest.machine.memory_bytes(),
        )?;
        manifest.memory.extend(changed.iter().map(|layer| layer.id));
    }

    node.store.add(manifest, staging)
}
