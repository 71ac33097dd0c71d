//! Turns a running VM into a snapshot, at a cost in proportion to what has changed.
//!
//! 1. [`Capturer::freeze`] stops the guest, takes the engine's state and swaps each disk's writable layer.
//!    The guest may run again as soon as this returns.
//! 2. [`Capturer::store`] makes layers of the changed memory and disks, and a snapshot of those.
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

use futures_util::future::{join_all, try_join_all};
use node_store::{Compactor, Snapshot, Snapshots, files, images};
use node_tasks::{Tasks, Timings};
use overlaybd_lite::LayerId;
use sandbox_model::{Placement, Scope, cannot};
use snapshot_repo::{Manifest, Provenance, SnapshotId};
use vmm::{PageHashes, Precopier};

pub(crate) use self::memory::MemoryState;
use crate::disks::Disk;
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

/// What was taken of a frozen guest. The storage process has the disks' part.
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
    /// The files in the slot that hold sealed layers of the VM's disks, bottom first.
    sealed_files: Vec<PathBuf>,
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
    /// Stops the guest and sets the changes to its `disks` aside. With `Scope::Full`, it also takes the memory and the device
    /// state. If this fails with anything but a [stall](crate::Error::is_stall), the guest may be frozen.
    pub(crate) async fn freeze(
        &self,
        vm: &mut dyn vmm::Vm,
        disks: &[Disk],
        memory: &mut MemoryState,
        request: &Capture,
    ) -> Result<Frozen> {
        for Disk { export, .. } in disks {
            // An engine finishes a disk's open requests before it stops, so it would hang on a stalled one.
            check_not_stalled(self.storage.stalls(export).await?)?;
            // Seal any layers that earlier, failed captures left frozen. If that fails too, stop here, so that
            // frozen layers do not pile up.
            self.storage.seal_disk(export).await?;
        }
        let has_memory = request.scope == Scope::Full;
        let known = &memory.stored.hashes;
        let mut precopier = memory.precopier.take();
        if has_memory && request.afterwards == AfterCapture::Thaw {
            precopier = self.precopy(vm, known, precopier).await?;
        }
        let write_back = join_all(disks.iter().map(|disk| self.write_back(&disk.export)));
        self.timings.step("write_back", write_back).await;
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
            self.freeze_disks_alone(disks).await?;
            Ok(frozen)
        };
        self.timings.step("freeze", freeze).await
    }

    /// Takes the disks as they are. This needs no help from a VMM that is dead or does not answer.
    pub(crate) async fn freeze_disks_alone(&self, disks: &[Disk]) -> Result<Frozen> {
        // Not `try_join_all`: no freeze may still be under way when the guest runs again.
        let frozen = join_all(disks.iter().map(|disk| self.storage.freeze_disk(&disk.export)));
        frozen.await.into_iter().collect::<Result<(), _>>()?;
        Ok(Frozen::DISK_ALONE)
    }

    /// Writes out the host's cached writes to the disk while the guest still runs, to keep the freeze short.
    /// A failure is ignored here, because the freeze does the same and reports it.
    async fn write_back(&self, export: &str) {
        for _ in 0..MAX_WRITE_BACKS {
            let start = Instant::now();
            let flushed = self.storage.flush_disk(export).await;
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
        let disks = Disk::all_of(&slot_dir, base);
        let sealed =
            try_join_all(disks.iter().map(|disk| self.storage.seal_disk(&disk.export))).await?;
        let mut manifest =
            Manifest::new(base.machine, base.disk_size, contents.guest, self.provenance.clone());
        manifest.provenance.engine = vm.engine.clone();
        manifest.parent = Some(base.id);
        manifest.lineage = contents.lineage;
        manifest.flushed = frozen.is_flushed;
        if frozen.memory.is_some() {
            manifest.memory.clone_from(&base.memory);
            manifest.volume_drives = vm.volume_drives;
            let is_base_shared = manifest.lineage.contains(&base.id);
            manifest.shared_memory_layers =
                if is_base_shared { base.memory.len() } else { base.shared_memory_layers };
        }
        manifest.disk.clone_from(&base.disk);
        manifest.volumes.clone_from(&base.volumes);
        let volumes = manifest.volumes.iter_mut().map(|mount| &mut mount.stack.layers);
        let stacks = [&mut manifest.disk].into_iter().chain(volumes);
        let mut sealed_files = Vec::new();
        for ((stack, disk), image) in stacks.zip(&disks).zip(sealed) {
            sealed_files.extend(add_new_layers(stack, &image.layers, &disk.folder));
        }
        let _merged_layers = self.compactor.shorten(&mut manifest);

        let precopier = frozen.precopier.take();
        let added = self.add_snapshot(manifest, frozen, sealed_files.clone(), &slot_dir);
        let (snapshot, pages) = self.timings.step("store", added).await?;
        let unacknowledged =
            Unacknowledged { snapshot: snapshot.id, sealed_files, pages, precopier };
        Ok((snapshot, unacknowledged))
    }

    async fn add_snapshot(
        &self,
        manifest: Manifest,
        frozen: Frozen,
        sealed_files: Vec<PathBuf>,
        slot_dir: &Path,
    ) -> Result<(Snapshot, PageHashes)> {
        let staging = slot_dir.join("staging");
        let added = async {
            let staging_dir = staging.clone();
            let stage = move || stage_files(manifest, frozen.memory, &sealed_files, &staging_dir);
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
        slot_dir: &Path,
        snapshot: &Manifest,
        capture: Unacknowledged,
    ) -> Result<()> {
        vm.acknowledge()?;
        // Bottom first. If this stops half-way, the remaining layers do no harm on top of the snapshot.
        capture.sealed_files.iter().try_for_each(|file| files::remove_if_present(file))?;
        // Rebase even if the layers are the same. A disk must read them through the store, where their
        // space is freed once they are committed.
        let volumes = snapshot.volumes.iter().map(|mount| mount.stack.clone());
        let stacks = [snapshot.disk_stack()].into_iter().chain(volumes);
        for (disk, stack) in Disk::all_of(slot_dir, snapshot).iter().zip(stacks) {
            self.storage.rebase_disk(&disk.export, images::of_stack(stack)).await?;
        }
        Ok(())
    }
}

/// Adds to `stack` the new ones among a disk's `sealed` layers. Those are the ones whose files are still in the disk's
/// `folder`: each of the others is in `stack`, or was merged into a layer that is. Returns the files that are there.
fn add_new_layers(stack: &mut Vec<LayerId>, sealed: &[LayerId], folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for id in sealed {
        let file = folder.join(id.file_name());
        if file.exists() {
            files.push(file);
            if !stack.contains(id) {
                stack.push(*id);
            }
        }
    }
    files
}

/// Gathers a new snapshot's own files in the folder `staging`, and adds its memory's new layers to `manifest`.
/// Also returns the hashes of the captured pages.
fn stage_files(
    mut manifest: Manifest,
    memory: Option<(vmm::Capture, StoredMemory)>,
    sealed_files: &[PathBuf],
    staging: &Path,
) -> Result<(Manifest, PageHashes)> {
    fs::create_dir_all(staging).map_err(cannot("create", staging))?;
    for source in sealed_files {
        let target = staging.join(source.file_name().unwrap_or_default());
        if !target.exists() {
            fs::hard_link(source, target).map_err(cannot("stage", source))?;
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
