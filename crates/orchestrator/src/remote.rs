//! The node's way to its repository. A node starts and stops while that is down, and asks who it is
//! only when it first needs it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use serde::Serialize;
use snapshot_repo::{Bucket, Location, Repository};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;

use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::store::{Snapshot, Stage};
use crate::{Config, Home, disk_space, once};

/// For a question that a client waits on.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);
/// A share that takes longer to find a file counts as down.
const MOUNT_CHECK_LIMIT: Duration = Duration::from_secs(3);

pub(crate) struct Remote {
    pub(crate) location: Location,
    /// With a short patience, and with the operator's.
    identified: OnceCell<[Repository; 2]>,
    /// Held while the mount is checked, so that a share that hangs takes one thread and no more.
    checking_mount: Arc<Mutex<()>>,
}

impl Remote {
    pub(crate) fn new(home: &Home, config: &Config) -> Self {
        let location = config
            .repository
            .clone()
            .unwrap_or_else(|| Location::folder(home.default_repository()));
        Self { location, identified: OnceCell::new(), checking_mount: Arc::default() }
    }

    /// Fails if the repository is a folder that has been unmounted, or does not answer.
    pub(crate) async fn check_mounted(&self) -> Result<()> {
        let Some([repository, _]) = self.identified.get().cloned() else { return Ok(()) };
        let check = async {
            let only_one = Arc::clone(&self.checking_mount).lock_owned().await;
            tokio::spawn(async move { (repository.check_mounted().await, only_one).0 }).await.ok()
        };
        let outcome = timeout(MOUNT_CHECK_LIMIT, check).await.ok().flatten();
        Ok(outcome.unwrap_or(Err(snapshot_repo::Error::Replaced))?)
    }

    /// Where the filesystem is mounted that the repository's folder is on now.
    fn mount_point(&self) -> Option<PathBuf> {
        let Location::Folder(path) = &self.location else { return None };
        let existing = path.ancestors().find_map(|it| it.canonicalize().ok())?;
        let is_mount_point = |path: &&Path| {
            statx(CWD, *path, AtFlags::empty(), StatxFlags::empty())
                .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        };
        existing.ancestors().find(is_mount_point).map(Path::to_owned)
    }

    /// Of all the settings that say which repository it is, credentials included.
    fn digest(&self) -> String {
        /// A bucket without its proxies. Stored digests depend on these fields and their order.
        #[derive(Serialize)]
        struct Direct<'a> {
            name: &'a str,
            region: &'a str,
            endpoint: &'a Option<String>,
            prefix: &'a str,
            variables: &'a BTreeMap<String, String>,
        }
        let settings = match &self.location {
            Location::Bucket(Bucket { name, region, endpoint, prefix, variables, .. }) => {
                let bucket = Direct { name, region, endpoint, prefix, variables };
                serde_json::to_vec(&BTreeMap::from([("oss", bucket)]))
            }
            other => serde_json::to_vec(other),
        };
        once::digest(&settings.unwrap_or_default())
    }
}

impl Node {
    /// Points the storage process at the repository. Running guests read from there at once, so new
    /// settings must first prove to lead to the same repository.
    pub(crate) async fn connect_storage(self: &Arc<Self>) -> Result<()> {
        let (config, location) = (&self.config, &self.remote.location);
        if self.fact("repository settings")?.is_some_and(|used| used != self.remote.digest()) {
            self.repository().await?;
        }
        let cache = config.cache.clone().unwrap_or_else(|| self.home.default_cache());
        let mut remote =
            storaged::Remote::new(location.clone(), config.patience, cache, config.cache_limit);
        remote.leave_free = disk_space::comfortable(&config.capacity);
        remote.registries = config.builds.registries.clone();
        remote.peers.clone_from(&config.peers);
        Ok(self.storage.connect(remote).await?)
    }

    /// The repository, for what should fail soon if that is down.
    pub(crate) async fn repository(self: &Arc<Self>) -> Result<&Repository> {
        self.remote.identified.get_or_try_init(|| self.identify()).await.map(|[hasty, _]| hasty)
    }

    /// The repository, for what should outlast an outage.
    pub(crate) async fn patient_repository(self: &Arc<Self>) -> Result<&Repository> {
        self.remote.identified.get_or_try_init(|| self.identify()).await.map(|[_, patient]| patient)
    }

    /// It asks the repository only if it never has.
    pub(crate) async fn repository_id(self: &Arc<Self>) -> Result<String> {
        if self.fact("repository")?.is_none() {
            self.repository().await?;
        }
        Ok(self.fact("repository")?.unwrap_or_default())
    }

    async fn identify(self: &Arc<Self>) -> Result<[Repository; 2]> {
        let (location, patience) = (&self.remote.location, self.config.patience);
        let (hasty, known) =
            (Repository::new(location, patience.min(SHORT_PATIENCE))?, self.fact("repository")?);
        let mount_point = self.remote.mount_point().unwrap_or_default().display().to_string();
        if known.is_some() && hasty.id().await? != known {
            // A new repository in a bare mount point would hide every template.
            if self.fact("repository location")? == Some(location.to_string())
                && self.fact("repository mount")?.is_some_and(|last| last != mount_point)
            {
                return Err(snapshot_repo::Error::Replaced.into());
            }
            if !self.store.records()?.is_empty()
                || self.store.database(|db| db.endings_keep_snapshots())?
            {
                let used = self.fact("repository location")?.unwrap_or_default();
                return Err(Error::WrongRepository { given: location.to_string(), used });
            }
            // Their pointers lead nowhere now.
            self.blocking(|node| node.store.collect()).await?;
        }
        let id = hasty.identify().await?;
        let facts = [
            ("repository", id.clone()),
            ("repository location", location.to_string()),
            ("repository mount", mount_point),
            ("repository settings", self.remote.digest()),
        ];
        self.blocking(move |node| {
            facts
                .iter()
                .try_for_each(|(name, value)| node.store.database(|db| db.put_fact(name, value)))
        })
        .await?;
        Ok([hasty, Repository::new(location, patience)?].map(|it| it.pinned(id.clone())))
    }

    fn fact(&self, name: &str) -> Result<Option<String>> {
        self.store.database(|db| db.fact(name))
    }

    /// Notes that a snapshot is committed, and has its files read from the repository from now on.
    pub(crate) async fn offload(self: Arc<Self>, snapshot: Snapshot) {
        snapshot.progress.reach(Stage::Committed);
        // Reading back from a folder is as quick as a copy would be now, and may never be needed.
        let seed = !matches!(self.remote.location, Location::Folder(_));
        for file in snapshot.file_names().filter(|file| self.store.dir.join(file).exists()) {
            let unstaged =
                self.closing.run_until_cancelled(self.storage.unstage(&file, seed)).await;
            warn_if_failed("free a committed file", unstaged.transpose().map_err(Into::into));
        }
    }
}
