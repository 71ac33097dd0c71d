//! Rids a disk of all that its files no longer hold, before it is published.
//!
//! A layer keeps what a later one overwrote, and a filesystem keeps a deleted file's blocks. So a guest
//! says which blocks are unused, a layer of zeros is laid over those, and every layer above the image's
//! own is merged into one.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use overlaybd_lite::{LayerId, LayerWriter};
use snapshot_repo::Manifest;

use super::steps::Key;
use super::workshop::{Mode, Workshop};
use crate::base;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::slot::Scratch;
use crate::store::Snapshot;

/// Gives a snapshot with the same files as the flushed `disk`, and nothing else. `original` is what
/// that was made of. The result is cached for a while, so that a second push uploads nothing.
pub(super) async fn scrubbed(
    node: &Arc<Node>,
    original: &Snapshot,
    disk: Snapshot,
) -> Result<Snapshot> {
    let key = Key::of(("scrubbed", original.id));
    if let Some(cached) = node.builds.steps.get(key) {
        return Ok(cached);
    }
    let scratch = Scratch::new(node)?;
    let (recovered, unused) = survey(node, &disk).await?;

    let (folder, size) = (scratch.to_path_buf(), disk.disk_size);
    let zeros = node.blocking(move |_| write_zeros(&folder, size, unused)).await?;
    let covered = add(node, &recovered, [&recovered.disk[..], &zeros].concat(), &scratch).await?;

    let (image, own) = covered.disk.split_at(disk.guest.image_layers.min(covered.disk.len()));
    let merged = node.storage.merge(own.to_vec(), &scratch).await?;
    let clean = add(node, &covered, [image, &merged].concat(), &scratch).await?;
    node.builds.steps.put(key, &clean);
    Ok(clean)
}

/// Has today's envd replay the disk's journal. Returns the disk after that, and its unused ranges.
async fn survey(node: &Arc<Node>, disk: &Snapshot) -> Result<(Snapshot, Vec<Range<u64>>)> {
    let base = base::ensure(node).await?;
    let base = base.ok_or_else(|| Error::Invalid("this node has no guest assets".into()))?;
    let mut guest = base.guest.clone();
    guest.image_layers = disk.guest.image_layers;
    guest.remote_layers.clone_from(&disk.guest.remote_layers);
    let mut manifest =
        Manifest::new(base.machine, disk.disk_size, guest.clone(), node.provenance.clone());
    manifest.disk.clone_from(&disk.disk);
    let origin = node.blocking(|node| node.store.add(manifest, &node.store.dir)).await?;

    let mut workshop = Workshop::open(node, &origin, &origin, Mode::Blank).await?;
    let agent = &workshop.agent;
    let unused = agent.watch(agent.connect().await?.unused_space(agent.key())).await?;
    Ok((workshop.seal(guest).await?, unused))
}

fn write_zeros(folder: &Path, size: u64, ranges: Vec<Range<u64>>) -> Result<Vec<LayerId>> {
    let mut writer = LayerWriter::new(folder, size);
    for range in ranges {
        writer.zero(range.start, range.end.saturating_sub(range.start))?;
    }
    Ok(writer.finish()?.iter().map(|layer| layer.id).collect())
}

/// Adds a snapshot like `model` but with these `layers`, of which the new ones are in `scratch`.
async fn add(
    node: &Arc<Node>,
    model: &Manifest,
    layers: Vec<LayerId>,
    scratch: &Path,
) -> Result<Snapshot> {
    let guest = model.guest.clone();
    let mut manifest =
        Manifest::new(model.machine, model.disk_size, guest, node.provenance.clone());
    manifest.disk = layers;
    let scratch = scratch.to_owned();
    node.blocking(move |node| node.store.add(manifest, &scratch)).await
}
