//! What a node does as its home's disk fills: the cache shrinks, then the log warns, and then starts are refused.
//!
//! Nothing that belongs to a user is ever deleted to make space.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use node_store::Home;
use node_tasks::Tasks;
use sandbox_model::State;
use snapshot_repo::Location;
use tokio::sync::Mutex;
use tokio::time::Instant;
use vm_runtime::HostResources;

use crate::config::Limit;
use crate::error::{Error, Result};
use crate::registry::Registry;

/// A description of what uses the disk is reused for this long, so that a burst of refusals walks the home once.
const DESCRIPTION_LASTS: Duration = Duration::from_secs(5);

/// The free space below which the cache shrinks. It is somewhat more than starts need.
pub(crate) fn cache_leaves_free(min_free_disk: u64) -> u64 {
    min_free_disk + (min_free_disk / 2).min(4 << 30)
}

pub(crate) struct DiskSpace {
    min_free: u64,
    folders: Arc<Folders>,
    last_description: Mutex<Option<(Instant, String)>>,
    has_warned: AtomicBool,
    resources: HostResources,
    registry: Arc<Registry>,
    storage: storaged::Client,
    tasks: Tasks,
}

/// The folders that may hold much of the disk.
struct Folders {
    home: Arc<Home>,
    cache: PathBuf,
    repository: Option<PathBuf>,
}

impl DiskSpace {
    pub(crate) fn new(
        min_free: u64,
        home: Arc<Home>,
        cache: PathBuf,
        repository: &Location,
        resources: HostResources,
        registry: Arc<Registry>,
        tasks: Tasks,
    ) -> Self {
        let repository =
            if let Location::Folder(path) = repository { Some(path.clone()) } else { None };
        Self {
            min_free,
            storage: storaged::Client::new(&home.run_dir()),
            folders: Arc::new(Folders { home, cache, repository }),
            last_description: Mutex::default(),
            has_warned: AtomicBool::new(false),
            resources,
            registry,
            tasks,
        }
    }

    /// Shrinks the cache, and fails if the disk is still too full for another sandbox.
    pub(super) async fn free_up_or_refuse(&self) -> Result<()> {
        if self.has_free(self.min_free).await {
            return Ok(());
        }
        let may_pass = self.registry.count(|sandbox| sandbox.lifecycle.state == State::Running) > 0;
        Err(Error::DiskShort { report: self.report().await?, may_pass })
    }

    /// Warns once each time that the disk comes near its limit.
    pub(crate) async fn warn_if_short(&self) -> Result<()> {
        // A full cache keeps the free space at about `cache_leaves_free`. That is normal, so the warning comes lower.
        let warning_level = cache_leaves_free(self.min_free).midpoint(self.min_free);
        let is_short = !self.has_free(warning_level).await;
        let was_short = self.has_warned.swap(is_short, Ordering::Relaxed);
        if is_short && !was_short {
            tracing::warn!("the node is running out of space: {}", self.report().await?);
        }
        Ok(())
    }

    /// Whether this many bytes are free, after the cache has been shrunk if need be.
    async fn has_free(&self, bytes: u64) -> bool {
        if self.resources.free_disk() < bytes {
            // The storage process of release 0.1.0 cannot do this. The report then names its cache.
            let _ = self.storage.shrink_cache().await;
        }
        self.resources.free_disk() >= bytes
    }

    async fn report(&self) -> Result<String> {
        let mut last = self.last_description.lock().await;
        last.take_if(|(time, _)| time.elapsed() > DESCRIPTION_LASTS);
        if last.is_none() {
            let folders = Arc::clone(&self.folders);
            let paused = self.registry.count(|sandbox| sandbox.lifecycle.state == State::Paused);
            let description = self
                .tasks
                .blocking(move || Result::<_>::Ok(folders.describe_usage(paused)))
                .await?;
            *last = Some((Instant::now(), description));
        }
        let usage = last.as_ref().map_or("", |(_, description)| description);
        Ok(format!(
            "the disk of {} has {} MiB free, and starts need {} (capacity.{}). {usage}",
            self.folders.home.path().display(),
            self.resources.free_disk() >> 20,
            self.min_free >> 20,
            Limit::FreeDisk,
        ))
    }
}

impl Folders {
    /// Says what uses the disk's space, the largest first. This walks the folders, and so blocks the thread.
    fn describe_usage(&self, paused_sandboxes: usize) -> String {
        let home = &self.home;
        let repository = format!(
            "the repository (templates, snapshots and {paused_sandboxes} paused sandboxes)"
        );
        let folders = [
            (repository.as_str(), self.repository.clone()),
            ("snapshots that are not committed", Some(home.store_dir())),
            ("running sandboxes", Some(home.slots_dir())),
            ("the cache", Some(self.cache.clone())),
            ("uploads for builds", Some(home.uploads_dir())),
        ];
        let device = home.path().metadata().map_or(0, |found| found.dev());
        let mut counted = HashSet::new();
        let measure = |(what, path): (_, Option<PathBuf>)| {
            Some((bytes_under(&path?, device, &mut counted), what))
        };
        let mut sizes = Vec::from_iter(folders.into_iter().filter_map(measure));
        let used = rustix::fs::statvfs(home.path())
            .map_or(0, |disk| (disk.f_blocks - disk.f_bfree) * disk.f_frsize);
        let ours = sizes.iter().map(|(bytes, _)| bytes).sum();
        sizes.push((used.saturating_sub(ours), "other files"));
        sizes.retain(|(bytes, _)| bytes >> 20 > 0);
        sizes.sort_by(|one, other| other.cmp(one));
        let sizes = Vec::from_iter(
            sizes.iter().map(|(bytes, what)| format!("{} MiB by {what}", bytes >> 20)),
        );
        format!(
            "Its space is held: {}. To free some, delete paused sandboxes, snapshots or endings (`aenv delete --ended`), and run `aenv gc`",
            sizes.join(", ")
        )
    }
}

/// The bytes that the files under `path` take on `device`. A file with several links counts once: `counted` has
/// the inodes of those seen so far.
fn bytes_under(path: &Path, device: u64, counted: &mut HashSet<u64>) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    if found.dev() != device || found.nlink() > 1 && !counted.insert(found.ino()) {
        return 0;
    }
    let mut bytes = found.blocks() * 512;
    if found.is_dir()
        && let Ok(children) = fs::read_dir(path)
    {
        bytes += children
            .flatten()
            .map(|child| bytes_under(&child.path(), device, counted))
            .sum::<u64>();
    }
    bytes
}
