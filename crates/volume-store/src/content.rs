//! Makes volumes' content, and moves it between this node and the repository.
//!
//! On a node, content is a snapshot that has nothing but a disk. So it is kept, merged, committed and read on demand as any
//! snapshot is.

use std::fs::File;

use node_store::Snapshot;
use sandbox_model::cannot;
use snapshot_repo::{Committed, Guest, Manifest, Stack};
use vmm::Machine;

use crate::error::{Error, Result};
use crate::store::VolumeStore;
use crate::volume::Volume;

/// The sizes in MiB that an empty volume may have.
const SIZES_MIB: std::ops::RangeInclusive<u64> = 16..=1 << 20;

impl VolumeStore {
    /// Makes a volume's content usable on this node. No data is copied until it is read.
    pub async fn check_out(&self, volume: &Volume) -> Result<Snapshot> {
        Ok(self.transfers.import(&volume.content).await?)
    }

    /// Returns content with the layers of `stack`. The caller keeps a snapshot that has those until this returns.
    pub async fn content_of(&self, stack: Stack) -> Result<Snapshot> {
        Ok(self.snapshots.add(self.manifest_of(stack)).await?)
    }

    /// Returns a new filesystem of `size_mib`.
    pub async fn new_filesystem(&self, size_mib: u64) -> Result<Snapshot> {
        if !SIZES_MIB.contains(&size_mib) {
            return Err(Error::Invalid(format!(
                "a volume's size must be from {} to {} MiB, not {size_mib}",
                SIZES_MIB.start(),
                SIZES_MIB.end()
            )));
        }
        let size = size_mib << 20;
        let scratch = self.snapshots.scratch()?;
        let make = move || -> Result<_> {
            let image = scratch.join("ext4");
            guest_assets::make_filesystem(&image, size, None)?;
            let file = File::open(&image).map_err(cannot("open", &image))?;
            Ok((overlaybd_lite::import_sparse(&file, &scratch, size)?, scratch))
        };
        let (layers, scratch) = self.tasks.blocking(make).await?;
        let layers = layers.iter().map(|layer| layer.id).collect();
        let manifest = self.manifest_of(Stack { size, layers, ..Stack::default() });
        Ok(self.snapshots.add_from(manifest, &scratch).await?)
    }

    /// Uploads content, after merging its layers if they have become many. Keep the returned snapshot until a volume
    /// names the upload, because nothing else keeps its files in the repository.
    pub async fn upload(&self, content: Snapshot) -> Result<(Committed, Snapshot)> {
        let upload = async {
            let content = self.compactor.compacted(content).await?;
            Ok((self.transfers.share(&content).await?, content))
        };
        self.timings.step("upload_volume", upload).await
    }

    fn manifest_of(&self, stack: Stack) -> Manifest {
        let mut guest = Guest::default();
        guest.image_layers = stack.image_layers;
        guest.remote_layers = stack.remote_layers;
        let no_machine = Machine::new(0, 0);
        let mut manifest = Manifest::new(no_machine, stack.size, guest, self.provenance.clone());
        manifest.disk = stack.layers;
        manifest
    }
}
