//! Gives an image a disk: an empty filesystem, and on it one overlaybd layer for each of the image's.
//!
//! A guest applies each layer, so it gets a real kernel's semantics and stays off the host. Builds
//! pass through an image's layers in single file: each takes the next layer's lock before it gives up
//! the last one's. So of those that share a base, only the first fetches it.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use image_oci::Layer;
use overlaybd_lite::LayerId;
use tokio_util::task::AbortOnDropHandle;

use super::Upload;
use super::pipe::piped;
use super::record::{BASE, plainly};
use super::run::Run;
use super::source::{Source, Supply};
use super::workshop::{Mode, Workshop};
use crate::error::{Error, Result, cannot};
use crate::prefetch;
use crate::slot::Scratch;
use crate::store::{self, Snapshot};

const DOWNLOADS_AT_ONCE: usize = 3;
const REPORT_EVERY: Duration = Duration::from_secs(3);
/// An overlaybd layer states its own size, which no tool makes this large.
const LARGEST_DISK: u64 = 4 << 40;

/// A layer's blob, on its way.
struct Fetch {
    path: PathBuf,
    task: Option<AbortOnDropHandle<image_oci::Result<()>>>,
}

impl Run {
    pub(super) async fn convert(&self, source: &Source) -> Result<Snapshot> {
        if let Supply::OnDemand(_) = source.supply {
            return self.on_demand(source).await;
        }
        let keys = source.chain();
        let (mut depth, mut found) = (keys.len(), None);
        while found.is_none() && depth > 0 {
            depth -= 1;
            found = self.cached(keys[depth], false).await?;
        }
        let mut _turn = self.node.builds.locks.lock(&keys[depth].hex()).await;
        let mut disk = match found.or(self.cached(keys[depth], false).await?) {
            Some(disk) => disk,
            None => self.keep(keys[0], self.empty_filesystem(source.disk_size).await?),
        };
        while let Some(next) = keys.get(depth + 1) {
            _turn = self.node.builds.locks.lock(&next.hex()).await;
            let Some(cached) = self.cached(*next, false).await? else { break };
            (disk, depth) = (cached, depth + 1);
        }
        let count = source.layers.len();
        if depth > 0 {
            self.journal.info(BASE, format!("{depth} of {count} layers are here already"));
        }

        let (scratch, mut fetches, mut workshop) =
            (Scratch::new(&self.node)?, VecDeque::new(), None);
        for (index, layer) in source.layers.iter().enumerate().skip(depth) {
            let ahead = source
                .layers
                .iter()
                .enumerate()
                .take(index + DOWNLOADS_AT_ONCE)
                .skip(index + fetches.len());
            fetches.extend(
                ahead.map(|(at, layer)| self.fetch(source, *layer, scratch.join(at.to_string()))),
            );
            let title = format!("Layer {} of {count}", index + 1);
            let blob = self
                .wait_for(fetches.pop_front().expect("it was just begun"), layer, &title)
                .await?;
            self.journal.info(BASE, format!("{title}: converting {}", mebibytes(layer.size)));
            let next = self.add(&disk, &mut workshop, *layer, blob, index).await;
            let next = next.map_err(|error| {
                Error::Invalid(format!(
                    "the layer {} cannot be used: {}",
                    layer.digest,
                    explained(error)
                ))
            })?;
            disk = self.keep(keys[index + 1], next);
            if let Some(next) = keys.get(index + 2) {
                _turn = self.node.builds.locks.lock(&next.hex()).await;
            }
        }
        Ok(disk)
    }

    async fn on_demand(&self, source: &Source) -> Result<Snapshot> {
        self.journal.info(
            BASE,
            "The image is overlaybd's: its layers stay in the registry, and are read on demand",
        );
        let mut manifest = self.manifest(0);
        manifest.guest.remote_layers = source.remote_layers();
        manifest.disk = manifest.guest.remote_layers.iter().map(|layer| layer.id).collect();
        manifest.disk_size =
            checked(self.node.storage.measure(prefetch::disk_of(&manifest)).await?)?;
        self.node.blocking(|node| node.store.add(manifest, &node.store.dir)).await
    }

    async fn empty_filesystem(&self, size: u64) -> Result<Snapshot> {
        let (scratch, mut manifest) = (Scratch::new(&self.node)?, self.manifest(size));
        self.node
            .blocking(move |node| {
                let image = scratch.join("ext4");
                guest_assets::make_filesystem(&image, size, None)?;
                let layers = overlaybd_lite::import_sparse(
                    &File::open(&image).map_err(cannot("open", &image))?,
                    &scratch,
                    size,
                )?;
                manifest.disk = layers.iter().map(|layer| layer.id).collect();
                node.store.add(manifest, &scratch)
            })
            .await
    }

    fn fetch(&self, source: &Source, layer: Layer, path: PathBuf) -> Fetch {
        let Supply::Download(client, image) = &source.supply else {
            return Fetch { path, task: None };
        };
        let (client, image, to) = (client.clone(), image.clone(), path.clone());
        let task = tokio::spawn(async move { client.download(&image, &layer, &to).await });
        Fetch { path, task: Some(AbortOnDropHandle::new(task)) }
    }

    async fn wait_for(
        &self,
        Fetch { path, task }: Fetch,
        layer: &Layer,
        title: &str,
    ) -> Result<File> {
        let Some(mut task) = task else { return Upload::Blob(layer.digest).open(&self.node) };
        let mut reported = None;
        let outcome = loop {
            if let Ok(outcome) = tokio::time::timeout(REPORT_EVERY, &mut task).await {
                break outcome;
            }
            let fetched = mebibytes(fs::metadata(&path).map_or(0, |it| it.len()));
            if reported.replace(fetched.clone()).is_none_or(|last| last != fetched) {
                self.journal
                    .info(BASE, format!("{title}: fetched {fetched} of {}", mebibytes(layer.size)));
            }
        };
        outcome.map_err(|_| Error::ShuttingDown)??;
        let file = File::open(&path).map_err(cannot("open", &path))?;
        store::remove_if_present(&path).map(|()| file)
    }

    /// `disk`, with the layer at `index` on top.
    async fn add(
        &self,
        disk: &Snapshot,
        workshop: &mut Option<Workshop>,
        layer: Layer,
        blob: File,
        index: usize,
    ) -> Result<Snapshot> {
        let (blob, is_native) = self.node.blocking(move |_| sniff(blob)).await?;
        if is_native {
            *workshop = None;
            let (scratch, mut manifest) = (Scratch::new(&self.node)?, self.manifest(0));
            // The first brings a filesystem of its own.
            if index > 0 {
                (manifest.disk, manifest.disk_size) = (disk.disk.clone(), disk.disk_size);
            }
            return self
                .node
                .blocking(move |node| {
                    let (id, size) =
                        keep_native(&layer, blob, node.config.builds.max_image_size, &scratch)?;
                    manifest.disk.push(id);
                    manifest.disk_size = checked(size.max(manifest.disk_size))?;
                    node.store.add(manifest, &scratch)
                })
                .await;
        }
        let workshop = match workshop {
            Some(open) => open,
            none => none.insert(self.workshop(disk, Mode::Blank).await?),
        };
        let (limit, guest) = (disk.disk_size, &*workshop);
        let send = |archive| async {
            guest
                .agent
                .watch(guest.agent.connect().await?.apply_layer(guest.agent.key(), archive))
                .await
        };
        piped("read it".into(), move |output| layer.unpack(blob, limit, output), send).await?;
        workshop.seal(self.plan.guest.clone()).await
    }
}

/// Whether a blob is an overlaybd layer. Its manifest need not say so: a copy may have dropped that.
fn sniff(mut blob: File) -> Result<(File, bool)> {
    let mut start = Vec::new();
    let read = image_oci::decompress(&blob).and_then(|it| it.take(512).read_to_end(&mut start));
    read.and_then(|_| std::io::Seek::rewind(&mut blob))
        .map_err(|source| Error::Io { action: "read it".into(), source })?;
    Ok((blob, overlaybd_lite::is_layer(&start)))
}

/// Also gives the size of the disk that it is of.
fn keep_native(layer: &Layer, blob: File, limit: u64, scratch: &Path) -> Result<(LayerId, u64)> {
    let id = LayerId::random();
    let path = scratch.join(id.file_name());
    let written = File::create_new(&path).and_then(|file| layer.unpack(blob, limit, file));
    written.map_err(|source| Error::Io { action: "read it".into(), source })?;
    Ok((id, overlaybd_lite::Layer::open_file(&path)?.size()))
}

fn checked(disk_size: u64) -> Result<u64> {
    let refusal = || Error::Invalid(format!("the image states a disk of {disk_size} bytes"));
    Some(disk_size).filter(|size| (1 << 20..=LARGEST_DISK).contains(size)).ok_or_else(refusal)
}

fn explained(error: Error) -> String {
    let (is_the_hosts, text) = (error.is_disk_full(), plainly(error));
    let is_full =
        text.contains("No space left") && !is_the_hosts || text.contains("unpacks to more than");
    if is_full { format!("{text}: the image needs a larger disk") } else { text }
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
