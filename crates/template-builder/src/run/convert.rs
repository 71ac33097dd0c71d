//! Gives an image a disk: an empty filesystem, and on it one overlaybd layer for each of the image's layers.
//!
//! A guest unpacks each layer. So the files get a real kernel's semantics, and never touch the host. Meanwhile the
//! rest of that layer and the next ones are downloaded, and the finished ones are uploaded.
//!
//! A build takes the lock of an image's next layer before it releases the lock of the previous one. So builds
//! pass through shared layers one behind the other, and only the first build downloads and unpacks those
//! layers.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use image_oci::Layer;
use node_store::{Snapshot, images};
use node_tasks::lock;
use overlaybd_lite::LayerId;
use sandbox_model::{ErrorKind, IoError, cannot};

use super::Run;
use super::fetch::{Blob, Fetch};
use crate::build_vm::{BuildVm, Mode};
use crate::error::{Error, Result};
use crate::pipe::piped;
use crate::record::BASE;
use crate::source::{Source, Supply};

const DOWNLOADS_AT_ONCE: usize = 3;
/// The largest disk size that an overlaybd layer may state. No tool makes a larger disk.
const LARGEST_DISK: u64 = 4 << 40;

impl Run {
    pub(super) async fn convert(&self, source: &Source) -> Result<Snapshot> {
        if let Supply::OnDemand(_) = source.supply {
            return self.refer_to_registry(source).await;
        }
        let making = &self.runner.making;
        // `keys[depth]` is the key of the disk with the first `depth` layers.
        let keys = source.layer_keys();
        let mut depth = keys.len();
        let mut deepest_cached = None;
        while deepest_cached.is_none() && depth > 0 {
            depth -= 1;
            deepest_cached = self.cached(keys[depth], false).await?;
        }
        let mut _layer_lock = making.lock(&keys[depth].hex()).await;
        let mut disk = match deepest_cached.or(self.cached(keys[depth], false).await?) {
            Some(disk) => disk,
            None => self.keep(keys[0], self.empty_filesystem(source.disk_size).await?),
        };
        // Take each next layer from the cache, waiting if another build is making it. Stop at the first that is
        // missing, with its lock held.
        while let Some(next) = keys.get(depth + 1) {
            _layer_lock = making.lock(&next.hex()).await;
            let Some(cached) = self.cached(*next, false).await? else { break };
            disk = cached;
            depth += 1;
        }
        let count = source.layers.len();
        if depth > 0 {
            self.journal.info(BASE, format!("{depth} of {count} layers are here already"));
        }

        let scratch = self.runner.snapshots.scratch()?;
        let mut fetches = VecDeque::new();
        let mut vm = None;
        for (index, layer) in source.layers.iter().enumerate().skip(depth) {
            for ahead in index + fetches.len()..count.min(index + DOWNLOADS_AT_ONCE) {
                let path = scratch.join(ahead.to_string());
                fetches.push_back(Fetch::begin(
                    source,
                    source.layers[ahead],
                    path,
                    &self.runner.uploads,
                )?);
            }
            let fetch = fetches.pop_front().expect("it was just begun");
            let title = format!("Layer {} of {count}", index + 1);
            self.journal.info(BASE, format!("{title}: converting {}", mebibytes(layer.size)));
            let next = self.fetch_and_add_layer(&disk, &mut vm, fetch, index, &title).await?;
            disk = self.keep(keys[index + 1], next);
            self.upload_in_background(&disk);
            if let Some(next) = keys.get(index + 2) {
                _layer_lock = making.lock(&next.hex()).await;
            }
        }
        Ok(disk)
    }

    async fn refer_to_registry(&self, source: &Source) -> Result<Snapshot> {
        self.journal.info(
            BASE,
            "The image is overlaybd's: its layers stay in the registry, and are read on demand",
        );
        let mut manifest = self.new_manifest(0);
        manifest.guest.remote_layers = source.remote_layers();
        manifest.disk = manifest.guest.remote_layers.iter().map(|layer| layer.id).collect();
        manifest.disk_size =
            checked_size(self.runner.storage.measure(images::disk_of(&manifest)).await?)?;
        Ok(self.runner.snapshots.add(manifest).await?)
    }

    async fn empty_filesystem(&self, size: u64) -> Result<Snapshot> {
        let scratch = self.runner.snapshots.scratch()?;
        let make = move || -> Result<_> {
            let image = scratch.join("ext4");
            guest_assets::make_filesystem(&image, size, None)?;
            let file = File::open(&image).map_err(cannot("open", &image))?;
            Ok((overlaybd_lite::import_sparse(&file, &scratch, size)?, scratch))
        };
        let (layers, scratch) = self.runner.tasks.blocking(make).await?;
        let mut manifest = self.new_manifest(size);
        manifest.disk = layers.iter().map(|layer| layer.id).collect();
        Ok(self.runner.snapshots.add_from(manifest, &scratch).await?)
    }

    /// Converts a layer while its blob is still arriving.
    async fn fetch_and_add_layer(
        &self,
        disk: &Snapshot,
        vm: &mut Option<BuildVm>,
        mut fetch: Fetch,
        index: usize,
        title: &str,
    ) -> Result<Snapshot> {
        let layer = fetch.layer;
        let blob = fetch.blob.clone();
        let report = |bytes| {
            let progress =
                format!("{title}: fetched {} of {}", mebibytes(bytes), mebibytes(layer.size));
            self.journal.info(BASE, progress);
        };
        // A failed download is the cause of whatever else fails, so only its error ends both.
        let add = async { Ok(self.add_layer(disk, vm, layer, blob, index).await) };
        let (replacement, mut added) = tokio::try_join!(fetch.finish(report), add)?;
        if added.is_err()
            && let Some(blob) = replacement
        {
            *vm = None;
            added = self.add_layer(disk, vm, layer, blob, index).await;
        }
        added.map_err(|error| unusable(&layer, &error))
    }

    /// Uploads a layer while the next one is converted. A failure is left for the build's commit to report.
    fn upload_in_background(&self, disk: &Snapshot) {
        let steps = self.runner.steps.clone();
        let disk = disk.clone();
        lock(&self.early_uploads).spawn(async move { _ = steps.upload_files(&disk).await });
    }

    /// Returns `disk` with the image's layer number `index` on top. `vm` is reused from layer to layer.
    async fn add_layer(
        &self,
        disk: &Snapshot,
        vm: &mut Option<BuildVm>,
        layer: Layer,
        blob: Blob,
        index: usize,
    ) -> Result<Snapshot> {
        let sniffed = blob.clone();
        if self.runner.tasks.blocking(move || is_overlaybd(sniffed)).await? {
            // This layer is added without the VM, whose disk would then lack it. So the VM cannot be reused.
            *vm = None;
            // An overlaybd image's first layer has a filesystem of its own.
            return self.add_overlaybd_layer((index > 0).then_some(disk), layer, blob).await;
        }
        let vm = match vm {
            Some(running) => running,
            none => none.insert(self.start_vm(disk, Mode::Blank).await?),
        };
        let agent = &vm.agent;
        let limit = disk.disk_size;
        let send = |archive| async {
            Ok(agent
                .watch(agent.connect().await?.apply_layer(agent.control_key(), archive))
                .await?)
        };
        piped("read it", move |output| layer.unpack(blob, limit, output), send).await?;
        vm.capture_disk(self.plan.guest.clone()).await
    }

    async fn add_overlaybd_layer(
        &self,
        beneath: Option<&Snapshot>,
        layer: Layer,
        blob: Blob,
    ) -> Result<Snapshot> {
        let mut manifest = self.new_manifest(0);
        if let Some(beneath) = beneath {
            manifest.disk.clone_from(&beneath.disk);
            manifest.disk_size = beneath.disk_size;
        }
        let scratch = self.runner.snapshots.scratch()?;
        let limit = self.runner.max_image_size;
        let unpack = move || {
            unpack_overlaybd_layer(&layer, blob, limit, &scratch).map(|found| (found, scratch))
        };
        let ((id, size), scratch) = self.runner.tasks.blocking(unpack).await?;
        manifest.disk.push(id);
        manifest.disk_size = checked_size(size.max(manifest.disk_size))?;
        Ok(self.runner.snapshots.add_from(manifest, &scratch).await?)
    }
}

/// Tells from a blob's content whether it is an overlaybd layer. The image's manifest cannot be relied on for
/// this, because a tool that copied the image may have dropped the overlaybd annotations.
fn is_overlaybd(blob: Blob) -> Result<bool> {
    let mut start = Vec::new();
    image_oci::decompress(blob)
        .and_then(|content| content.take(512).read_to_end(&mut start))
        .map_err(|source| IoError::new("read it", source))?;
    Ok(overlaybd_lite::is_layer(&start))
}

/// Writes the layer to `folder`. Returns its new id, and the size of the disk that it belongs to.
fn unpack_overlaybd_layer(
    layer: &Layer,
    blob: Blob,
    limit: u64,
    folder: &Path,
) -> Result<(LayerId, u64)> {
    let id = LayerId::random();
    let path = folder.join(id.file_name());
    let written = File::create_new(&path).and_then(|file| layer.unpack(blob, limit, file));
    written.map_err(|source| IoError::new("read it", source))?;
    Ok((id, overlaybd_lite::Layer::open_file(&path)?.size()))
}

fn checked_size(disk_size: u64) -> Result<u64> {
    if !(1 << 20..=LARGEST_DISK).contains(&disk_size) {
        return Err(Error::Invalid(format!("the image states a disk of {disk_size} bytes")));
    }
    Ok(disk_size)
}

fn unusable(layer: &Layer, error: &Error) -> Error {
    let cause = error.message_for_user();
    let is_guests_disk_full =
        cause.contains("No space left") && error.kind() != ErrorKind::DiskFull;
    let needs_larger_disk = is_guests_disk_full || cause.contains("unpacks to more than");
    let advice = if needs_larger_disk { ": the image needs a larger disk" } else { "" };
    Error::Invalid(format!("the layer {} cannot be used: {cause}{advice}", layer.digest))
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
