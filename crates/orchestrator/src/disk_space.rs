//! What a node does as its home's disk fills: the cache gives way, the log warns, and then starts are refused.
//!
//! Nothing that belongs to a user is ever deleted for the sake of room.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use snapshot_repo::Location;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::admission::Limit;
use crate::config::Capacity;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::room::free_disk;

/// A burst of refusals shares one walk through the home.
const SURVEY_LASTS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct DiskSurvey {
    /// What held the space when it was last measured.
    last: Mutex<Option<(Instant, String)>>,
    has_warned: AtomicBool,
}

/// With less free space than this, the cache shrinks, and if that is not enough the log warns.
pub(crate) fn comfortable(capacity: &Capacity) -> u64 {
    capacity.min_free_disk + (capacity.min_free_disk / 2).min(4 << 30)
}

/// Fails if the disk is too full for another sandbox.
pub(crate) async fn check(node: &Arc<Node>) -> Result<()> {
    if has_free(node, node.config.capacity.min_free_disk).await {
        return Ok(());
    }
    node.metrics.count_refusal(Limit::FreeDisk);
    let may_pass = node.sandboxes().values().any(|it| it.view.borrow().link.is_some());
    Err(Error::DiskShort { report: report(node).await?, may_pass })
}

/// Warns once each time that the disk comes near its limit.
pub(crate) async fn warn_if_short(node: &Arc<Node>) -> Result<()> {
    let capacity = &node.config.capacity;
    // The cache keeps the disk just at the comfortable level, which is no cause for a warning.
    let level = comfortable(capacity).midpoint(capacity.min_free_disk);
    let is_short = !has_free(node, level).await;
    if !node.disk_survey.has_warned.swap(is_short, Ordering::Relaxed) && is_short {
        tracing::warn!("the node is running out of space: {}", report(node).await?);
    }
    Ok(())
}

async fn has_free(node: &Node, bytes: u64) -> bool {
    if free_disk(node) < bytes {
        // A storage process from an earlier release cannot, and the refusal then names its cache.
        let _ = node.storage.shrink_cache().await;
    }
    free_disk(node) >= bytes
}

async fn report(node: &Arc<Node>) -> Result<String> {
    let mut last = node.disk_survey.last.lock().await;
    last.take_if(|(time, _)| time.elapsed() > SURVEY_LASTS);
    let holders = match &*last {
        Some((_, holders)) => holders,
        None => &last.insert((Instant::now(), node.blocking(|node| Ok(holders(node))).await?)).1,
    };
    Ok(format!(
        "the disk of {} has {} MiB free, and starts need {} (capacity.{}). {holders}",
        node.home.path().display(),
        free_disk(node) >> 20,
        node.config.capacity.min_free_disk >> 20,
        Limit::FreeDisk,
    ))
}

/// Says what holds the disk's space, the largest first. Blocks.
fn holders(node: &Node) -> String {
    let home = &node.home;
    let repository = match &node.remote.location {
        Location::Folder(path) => Some(path.clone()),
        _ => None,
    };
    let paused = node.sandboxes().values().filter(|it| it.view.borrow().link.is_none()).count();
    let folders = [
        (
            format!("the repository (templates, snapshots and {paused} paused sandboxes)"),
            repository,
        ),
        ("snapshots that are not committed".into(), Some(home.store_dir())),
        ("running sandboxes".into(), Some(home.slots_dir())),
        ("the cache".into(), Some(node.config.cache.clone().unwrap_or(home.default_cache()))),
        ("uploads for builds".into(), Some(home.uploads_dir())),
    ];
    let device = home.path().metadata().map_or(0, |found| found.dev());
    let mut seen = HashSet::new();
    let mut sizes = Vec::from_iter(
        folders
            .into_iter()
            .filter_map(|(what, path)| Some((usage(&path?, device, &mut seen), what))),
    );
    let used =
        rustix::fs::statvfs(home.path()).map_or(0, |it| (it.f_blocks - it.f_bfree) * it.f_frsize);
    let ours = sizes.iter().map(|(bytes, _)| bytes).sum();
    sizes.push((used.saturating_sub(ours), "other files".into()));
    sizes.sort_by(|one, other| other.cmp(one));
    let sizes = sizes.iter().filter(|(bytes, _)| bytes >> 20 > 0);
    let sizes = Vec::from_iter(sizes.map(|(bytes, what)| format!("{} MiB by {what}", bytes >> 20)));
    format!(
        "Its space is held: {}. To free some, delete paused sandboxes, snapshots or endings (`aenv delete --ended`), and run `aenv gc`",
        sizes.join(", ")
    )
}

/// The bytes that the files under `path` take on `device`. A file with several links counts once.
fn usage(path: &Path, device: u64, seen: &mut HashSet<u64>) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    if found.dev() != device || found.nlink() > 1 && !seen.insert(found.ino()) {
        return 0;
    }
    let children = found.is_dir().then(|| fs::read_dir(path).ok()).flatten().into_iter().flatten();
    found.blocks() * 512 + children.flatten().map(|it| usage(&it.path(), device, seen)).sum::<u64>()
}
