//! The node's way to its repository. A node starts and stops while that is down, and asks who it is
//! only when it first needs it.

use std::sync::Arc;
use std::time::Duration;

use snapshot_repo::{Location, Repository};
use tokio::sync::OnceCell;

use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::store::{Snapshot, Stage};
use crate::{Config, Home, once};

/// For a question that a client waits on.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Remote {
    pub(crate) location: Location,
    /// With a short patience, and with the operator's.
    identified: OnceCell<[Repository; 2]>,
}

impl Remote {
    pub(crate) fn new(home: &Home, config: &Config) -> Self {
        let location = config
            .repository
            .clone()
            .unwrap_or_else(|| Location::folder(home.default_repository()));
        Self { location, identified: OnceCell::new() }
    }

    /// Of all the settings, credentials included.
    fn digest(&self) -> String {
        once::digest(&serde_json::to_vec(&self.location).unwrap_or_default())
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
        if known.is_some() && hasty.id().await? != known {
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
