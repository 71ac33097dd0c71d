//! Removes from a disk all data that its files no longer hold, before the disk is published.
//!
//! A layer keeps what a later layer overwrote, and a filesystem keeps a deleted file's blocks. So a guest
//! reports which blocks are unused, a layer of zeros is laid over those, and all layers above the image's
//! own are merged into one.

use std::ops::Range;
use std::path::Path;

use node_store::Snapshot;
use overlaybd_lite::{LayerId, LayerWriter};
use snapshot_repo::Manifest;

use super::Pusher;
use crate::build_vm::Mode;
use crate::error::{Error, Result};
use crate::step_cache::Key;

impl Pusher {
    /// Returns a snapshot with the same files as `flushed`, without the data that was deleted or overwritten
    /// above the image's own layers. `flushed` was made from `original`. The result is cached for a while, so
    /// that a second push has the same layers and need not upload them again.
    pub(super) async fn scrubbed(
        &self,
        original: &Snapshot,
        flushed: Snapshot,
    ) -> Result<Snapshot> {
        let key = Key::of(("scrubbed", original.id));
        if let Some(cached) = self.steps.get_local(key) {
            return Ok(cached);
        }
        let scratch = self.snapshots.scratch()?;
        let (recovered, unused) = self.find_unused_blocks(&flushed).await?;

        let folder = scratch.to_path_buf();
        let size = flushed.disk_size;
        let zeros = self.tasks.blocking(move || write_zeros(&folder, size, unused)).await?;
        let covered =
            self.with_layers(&recovered, [&recovered.disk[..], &zeros].concat(), &scratch).await?;

        let (image, own) =
            covered.disk.split_at(flushed.guest.image_layers.min(covered.disk.len()));
        let merged = self.storage.merge(own.to_vec(), &scratch).await?;
        let clean = self.with_layers(&covered, [image, &merged].concat(), &scratch).await?;
        self.steps.put_local(key, &clean);
        Ok(clean)
    }

    /// Boots a guest with this node's own envd on `disk`, to replay the filesystem's journal. Returns the disk
    /// after that, and the byte ranges that its filesystem does not use.
    async fn find_unused_blocks(&self, disk: &Snapshot) -> Result<(Snapshot, Vec<Range<u64>>)> {
        let base = self.templates.base().get().await?;
        let base = base.ok_or_else(|| Error::Invalid("this node has no guest assets".into()))?;
        let mut guest = base.guest.clone();
        guest.image_layers = disk.guest.image_layers;
        guest.remote_layers.clone_from(&disk.guest.remote_layers);
        let mut manifest = Manifest::new(
            base.machine,
            disk.disk_size,
            guest.clone(),
            self.vms.provenance().clone(),
        );
        manifest.disk.clone_from(&disk.disk);
        let origin = self.snapshots.add(manifest).await?;

        let mut vm = self.vms.start(&origin, &origin, Mode::Blank).await?;
        let agent = &vm.agent;
        let unused = agent.watch(agent.connect().await?.unused_space(agent.control_key())).await?;
        Ok((vm.capture_disk(guest).await?, unused))
    }

    /// Adds a snapshot like `model` but with these `layers`, of which the new ones are in `folder`.
    async fn with_layers(
        &self,
        model: &Manifest,
        layers: Vec<LayerId>,
        folder: &Path,
    ) -> Result<Snapshot> {
        let mut manifest = Manifest::new(
            model.machine,
            model.disk_size,
            model.guest.clone(),
            self.vms.provenance().clone(),
        );
        manifest.disk = layers;
        Ok(self.snapshots.add_from(manifest, folder).await?)
    }
}

fn write_zeros(folder: &Path, size: u64, ranges: Vec<Range<u64>>) -> Result<Vec<LayerId>> {
    let mut writer = LayerWriter::new(folder, size);
    for range in ranges {
        writer.zero(range.start, range.end.saturating_sub(range.start))?;
    }
    Ok(writer.finish()?.iter().map(|layer| layer.id).collect())
}
