//! Turns a running VM into a snapshot, at a cost in proportion to what has changed.
//!
//! 1. [`Capturer::freeze`] stops the guest, takes the engine's state and swaps the disk's writable layer.
//!    The guest may run again as soon as this returns.
//! 2. [`Capturer::store`] makes layers of the changed memory and disk, and a snapshot of those.
//! 3. The VM's owner records that snapshot.
//! 4. [`Capturer::rebase`] lets the next capture build on it.
//!
//! The record of what has changed is kept until the last step. So after a failure or a crash at any point,
//! the next capture still has every change. [`MicroVm`](crate::MicroVm) takes the steps in this order.

mod memory;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use node_store::{Compactor, Snapshot, Snapshots, files, images};
use node_tasks::{Tasks, Timings};
use overlaybd_lite::LayerId;
use sandbox_model::{Placement, Scope, cannot};
use snapshot_repo::{Manifest, Provenance, SnapshotId};
use vmm::{PageHashes, Precopier};

pub(crate) use self::memory::MemoryState;
use crate::error::Result;
use crate::interface::{AfterCapture, Capture, Contents, check_not_stalled};
use crate::slot::Slots;
use crate::stored_memory::StoredMemory;

/// Write-back of the disk is repeated until one pass takes less than this. Little is then left to write while
/// the guest is frozen.
const QUICK_WRITE_BACK: Duration = Duration::from_millis(50);
const MAX_WRITE_BACKS: usize = 4;

/// Carries out the steps of a capture: freeze, store and rebase.
pub(crate) struct Capturer {
    pub(crate) provenance: Provenance,
    pub(crate) slots: Arc<Slots>,
    pub(crate) storage: storaged::Client,
    pub(crate) snapshots: Snapshots,
    pub(crate) compactor: Compactor,
    pub(crate) tasks: Tasks,
    pub(crate) timings: Timings,
}

/// What was taken of a frozen guest. The storage process has the disk's part.
pub(crate) struct Frozen {
    /// The memory, with what is known of the last snapshot's.
    memory: Option<(vmm::Capture, StoredMemory)>,
    precopier: Option<Precopier>,
    /// Whether the disk is complete without the memory.
    is_flushed: bool,
}

impl Frozen {
    const DISK_ALONE: Self = Self { memory: None, precopier: None, is_flushed: true };
}

/// What a VM remembers of a capture until that capture is acknowledged.
pub(crate) struct Unacknowledged {
    pub(crate) snapshot: SnapshotId,
    /// The layers beneath the exported disk's writable one.
    exported_layers: Vec<LayerId>,
    /// The hashes of the captured pages.
    pages: PageHashes,
    precopier: Option<Precopier>,
}

impl Unacknowledged {
    /// Notes in `memory` that the captured pages are stored.
    pub(crate) fn settle(&mut self, memory: &mut MemoryState) {
        memory.stored.update(std::mem::take(&mut self.pages));
        memory.precopier = self.precopier.take();
    }
}

impl Capturer {
    /// Stops the guest and sets its disk's changes aside. With `Scope::Full`, it also takes the memory and the device
    /// state. If this fails with anything but a [stall](crate::Error::is_stall), the guest may be frozen.
    pub(crate) async fn freeze(
        &self,
        vm: &mut dyn vmm::Vm,
        slot: &str,
        memory: &mut MemoryState,
        request: &Capture,
    ) -> Result<Frozen> {
        // An engine finishes the disk's open requests before it stops, so it would hang on a stalled one.
        check_not_stalled(self.storage.stalls(slot).await?)?;
        // Seal any layers that earlier, failed captures left frozen. If that fails too, stop here, so that
        // frozen layers do not pile up.
        self.storage.seal_disk(slot).await?;
        let has_memory = request.scope == Scope::Full;
        let known = &memory.stored.hashes;
        let mut precopier = memory.precopier.take();
        if has_memory && request.afterwards == AfterCapture::Thaw {
            precopier = self.precopy(vm, known, precopier).await?;
        }
        self.timings.step("write_back", self.write_back(slot)).await;
        let freeze = async {
            vm.freeze().await?;
            let mut frozen =
                Frozen { is_flushed: request.is_flushed || !has_memory, ..Frozen::DISK_ALONE };
            if has_memory {
                let captured;
                (captured, frozen.precopier) = self.take_memory(vm, known, precopier).await?;
                frozen.memory = Some((captured, memory.stored.clone()));
            }
            // Only now has the engine finished every write that the captured memory knows of.
            self.storage.freeze_disk(slot).await?;
            Ok(frozen)
        };
        self.timings.step("freeze", freeze).await
    }

    /// Takes the disk as it is, without the help of a VMM that is dead or does not answer.
    pub(crate) async fn freeze_disk_alone(&self, slot: &str) -> Result<Frozen> {
        self.storage.freeze_disk(slot).await?;
        Ok(Frozen::DISK_ALONE)
    }

    /// Writes out the host's cached writes to the disk while the guest still runs, to keep the freeze short.
    /// A failure is ignored here, because the freeze does the same and reports it.
    async fn write_back(&self, slot: &str) {
        for _ in 0..MAX_WRITE_BACKS {
            let start = Instant::now();
            let flushed = self.storage.flush_disk(slot).await;
            if flushed.is_err() || start.elapsed() < QUICK_WRITE_BACK {
                return;
            }
        }
    }

    /// Makes a snapshot of `frozen`, which holds what the VM has changed since `base`.
    pub(crate) async fn store(
        &self,
        vm: &Placement,
        mut frozen: Frozen,
        base: &Manifest,
        contents: Contents,
    ) -> Result<(Snapshot, Unacknowledged)> {
        let slot_dir = self.slots.dir_of(&vm.slot);
        let exported_layers = self.storage.seal_disk(&vm.slot).await?.layers;
        let mut manifest =
            Manifest::new(base.machine, base.disk_size, contents.guest, self.provenance.clone());
        manifest.provenance.engine = vm.engine.clone();
        manifest.parent = Some(base.id);
        manifest.lineage = contents.lineage;
        manifest.flushed = frozen.is_flushed;
        if frozen.memory.is_some() {
            manifest.memory.clone_from(&base.memory);
            let is_base_shared = manifest.lineage.contains(&base.id);
            manifest.shared_memory_layers =
                if is_base_shared { base.memory.len() } else { base.shared_memory_layers };
        }
        // The disk's new layers are those whose files are still in the slot. Each of the others is in
        // `base`, or was merged into a layer that is.
        let is_new =
            |id: &&LayerId| !base.disk.contains(id) && slot_dir.join(id.file_name()).exists();
        manifest.disk =
            base.disk.iter().chain(exported_layers.iter().filter(is_new)).copied().collect();
        let _merged_layers = self.compactor.shorten(&mut manifest);

        let precopier = frozen.precopier.take();
        let (snapshot, pages) =
            self.timings.step("store", self.add_snapshot(manifest, frozen, slot_dir)).await?;
        let unacknowledged =
            Unacknowledged { snapshot: snapshot.id, exported_layers, pages, precopier };
        Ok((snapshot, unacknowledged))
    }

    async fn add_snapshot(
        &self,
        manifest: Manifest,
        frozen: Frozen,
        slot_dir: PathBuf,
    ) -> Result<(Snapshot, PageHashes)> {
        let staging = slot_dir.join("staging");
        let added = async {
            let staging_dir = staging.clone();
            let stage = move || stage_files(manifest, frozen.memory, &slot_dir, &staging_dir);
            let (manifest, pages) = self.tasks.blocking(stage).await?;
            Ok((self.snapshots.add_from(manifest, &staging).await?, pages))
        };
        let added = added.await;
        // The files that the snapshot needs have a second link in the store by now.
        let _: Result<()> =
            self.tasks.blocking(move || Ok(files::remove_folder_if_present(&staging)?)).await;
        added
    }

    /// Makes `snapshot` the base of the next capture. This drops the record of changed memory and the slot's
    /// layer files, which were kept in case [`store`](Self::store) had to be done again.
    pub(crate) async fn rebase(
        &self,
        vm: &mut dyn vmm::Vm,
        slot: &str,
        snapshot: &Manifest,
        capture: Unacknowledged,
    ) -> Result<()> {
        vm.acknowledge()?;
        // Bottom first. If this stops half-way, the remaining layers do no harm on top of the snapshot.
        let slot_dir = self.slots.dir_of(slot);
        for id in &capture.exported_layers {
            files::remove_if_present(&slot_dir.join(id.file_name()))?;
        }
        // Rebase even if the layers are the same. The disk must read them through the store, where their
        // space is freed once they are committed.
        Ok(self.storage.rebase_disk(slot, images::disk_of(snapshot)).await?)
    }
}

/// Gathers a new snapshot's own files in the folder `staging`, and adds its memory's new layers to `manifest`.
/// Also returns the hashes of the captured pages.
fn stage_files(
    mut manifest: Manifest,
    memory: Option<(vmm::Capture, StoredMemory)>,
    slot_dir: &Path,
    staging: &Path,
) -> Result<(Manifest, PageHashes)> {
    fs::create_dir_all(staging).map_err(cannot("create", staging))?;
    for file in manifest.disk.iter().map(|id| id.file_name()) {
        let source = slot_dir.join(&file);
        let target = staging.join(&file);
        if source.exists() && !target.exists() {
            fs::hard_link(&source, target).map_err(cannot("stage", &source))?;
        }
    }
    let Some((capture, stored)) = memory else { return Ok((manifest, PageHashes::default())) };
    let state = staging.join(manifest.id.state_file_name());
    fs::write(&state, &capture.device_state).map_err(cannot("write", &state))?;
    let mut comparison = stored.comparison();
    let is_changed = |offset, page: &[u8]| comparison.is_changed(offset, page);
    let size = manifest.machine.memory_bytes();
    let changed = overlaybd_lite::import_changes(&capture.memory, staging, size, is_changed)?;
    manifest.memory.extend(changed.iter().map(|layer| layer.id));
    Ok((manifest, comparison.seen))
}
