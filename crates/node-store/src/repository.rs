//! The node's connection to its repository.
//!
//! A node must be able to start and stop while the repository is down. So it connects at first use, and
//! checks then that this is the repository which holds its sandboxes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use serde::Serialize;
use sha2::{Digest, Sha256};
use snapshot_repo::{Bucket, Location, Repository};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;

use crate::database::Database;
use crate::error::{Error, Result};
use crate::facts::Facts;
use crate::snapshots::Snapshots;

/// How long a call waits for the repository while a client is waiting for the answer.
const SHORT_TIMEOUT: Duration = Duration::from_secs(10);
/// A shared filesystem that takes longer than this to find a file counts as down.
const MOUNT_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

const ID_FACT: &str = "repository";
const LOCATION_FACT: &str = "repository location";
const MOUNT_POINT_FACT: &str = "repository mount";
const SETTINGS_FACT: &str = "repository settings";

/// Gives access to the node's repository. Clones share one connection.
#[derive(Clone)]
pub struct RepositoryClient(Arc<Shared>);

struct Shared {
    location: Location,
    long_timeout: Duration,
    facts: Facts,
    snapshots: Snapshots,
    connection: OnceCell<Connection>,
    /// Held while the mount is checked, so that a filesystem that hangs blocks one thread and no more.
    checking_mount: Arc<Mutex<()>>,
}

/// Two handles on the same repository, one with the short timeout and one with the long.
struct Connection {
    fail_fast: Repository,
    retrying: Repository,
}

impl RepositoryClient {
    pub(crate) fn new(
        location: Location,
        long_timeout: Duration,
        facts: Facts,
        snapshots: Snapshots,
    ) -> Self {
        Self(Arc::new(Shared {
            location,
            long_timeout,
            facts,
            snapshots,
            connection: OnceCell::new(),
            checking_mount: Arc::default(),
        }))
    }

    /// The repository, for calls that a client waits for. They fail within seconds if it is down.
    pub async fn fail_fast(&self) -> Result<&Repository> {
        Ok(&self.connection().await?.fail_fast)
    }

    /// The repository, for calls that should outlast an outage. Requests to a bucket retry for the configured time.
    /// If the node has not connected yet, this connects first, and that fails within seconds during an outage.
    pub async fn retrying(&self) -> Result<&Repository> {
        Ok(&self.connection().await?.retrying)
    }

    /// Where the repository is.
    pub fn location(&self) -> &Location {
        &self.0.location
    }

    /// Returns the repository's id. This connects only if the node has never done so.
    pub async fn id(&self) -> Result<String> {
        if self.0.facts.get(ID_FACT).await?.is_none() {
            self.connection().await?;
        }
        Ok(self.0.facts.get(ID_FACT).await?.unwrap_or_default())
    }

    /// Connects now if the repository's settings have changed since the node last connected. Fails if the repository
    /// cannot be reached, or if it is a different one and a sandbox here, living or ended, still needs a snapshot.
    pub async fn verify_changed_settings(&self) -> Result<()> {
        let last_used = self.0.facts.get(SETTINGS_FACT).await?;
        if last_used.is_some_and(|digest| digest != settings_digest(&self.0.location)) {
            self.connection().await?;
        }
        Ok(())
    }

    /// Fails if the repository is a folder that has been unmounted or that does not answer. It always succeeds for a
    /// bucket, and before the first connection.
    pub async fn check_mounted(&self) -> Result<()> {
        let Some(connection) = self.0.connection.get() else { return Ok(()) };
        let repository = connection.fail_fast.clone();
        let check = async {
            let only_check = Arc::clone(&self.0.checking_mount).lock_owned().await;
            // A task of its own keeps the lock after the timeout, until the filesystem answers.
            let task = tokio::spawn(async move {
                let outcome = repository.check_mounted().await;
                drop(only_check);
                outcome
            });
            task.await.ok()
        };
        let outcome = timeout(MOUNT_CHECK_TIMEOUT, check).await.ok().flatten();
        Ok(outcome.unwrap_or(Err(snapshot_repo::Error::Replaced))?)
    }

    async fn connection(&self) -> Result<&Connection> {
        self.0.connection.get_or_try_init(|| Box::pin(self.connect())).await
    }

    async fn connect(&self) -> Result<Connection> {
        let Shared { location, long_timeout, facts, .. } = &*self.0;
        let fail_fast = Repository::new(location, SHORT_TIMEOUT.min(*long_timeout))?;
        let known_id = facts.get(ID_FACT).await?;
        let mount_point = mount_point(location).await;
        if known_id.is_some() && fail_fast.id().await? != known_id {
            self.leave_last_repository(&mount_point).await?;
        }
        let id = fail_fast.identify().await?;
        facts.set(ID_FACT, &id).await?;
        facts.set(LOCATION_FACT, location.to_string()).await?;
        facts.set(MOUNT_POINT_FACT, mount_point).await?;
        facts.set(SETTINGS_FACT, settings_digest(location)).await?;
        let retrying = Repository::new(location, *long_timeout)?;
        Ok(Connection { fail_fast: fail_fast.pinned(id.clone()), retrying: retrying.pinned(id) })
    }

    /// Prepares to switch repositories, when the location holds a different one than last time, or none. Fails if the
    /// old one seems only to be unmounted, or if a sandbox still needs a snapshot. Otherwise frees unused snapshots.
    async fn leave_last_repository(&self, mount_point: &str) -> Result<()> {
        let Shared { location, facts, snapshots, .. } = &*self.0;
        let last_location = facts.get(LOCATION_FACT).await?.unwrap_or_default();
        let last_mount_point = facts.get(MOUNT_POINT_FACT).await?;
        // The shared filesystem is not mounted. A new repository in the bare folder would hide every template.
        if last_location == location.to_string()
            && last_mount_point.is_some_and(|last| last != mount_point)
        {
            return Err(snapshot_repo::Error::Replaced.into());
        }
        if facts.0.call(Database::has_sandbox_with_snapshot).await? {
            return Err(Error::WrongRepository {
                given: location.to_string(),
                used: last_location,
            });
        }
        // The snapshots that are left point into the last repository.
        snapshots.collect().await.map(drop)
    }
}

/// Returns the current mount point of the filesystem that holds the repository's folder. Returns an empty string for
/// a bucket, and also if the lookup fails.
async fn mount_point(location: &Location) -> String {
    let Location::Folder(path) = location else { return String::new() };
    let path = path.clone();
    let found = tokio::task::spawn_blocking(move || find_mount_point(&path)).await;
    found.ok().flatten().unwrap_or_default().display().to_string()
}

fn find_mount_point(path: &Path) -> Option<PathBuf> {
    let existing = path.ancestors().find_map(|it| it.canonicalize().ok())?;
    let is_mount_point = |path: &&Path| {
        statx(CWD, *path, AtFlags::empty(), StatxFlags::empty())
            .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    };
    existing.ancestors().find(is_mount_point).map(Path::to_owned)
}

/// A hash of all the settings that say which repository is meant, including credentials.
fn settings_digest(location: &Location) -> String {
    /// A bucket without its proxies. Stored digests depend on these fields and their order.
    #[derive(Serialize)]
    struct BucketIdentity<'a> {
        name: &'a str,
        region: &'a str,
        endpoint: &'a Option<String>,
        prefix: &'a str,
        variables: &'a BTreeMap<String, String>,
    }
    let settings = match location {
        Location::Bucket(Bucket { name, region, endpoint, prefix, variables, .. }) => {
            let bucket = BucketIdentity { name, region, endpoint, prefix, variables };
            serde_json::to_vec(&BTreeMap::from([("oss", bucket)]))
        }
        other => serde_json::to_vec(other),
    };
    hex::encode(Sha256::digest(settings.unwrap_or_default()))
}
