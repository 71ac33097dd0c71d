//! A handle on the repository, and the operations that read it. [`layout`](crate::layout) says what is where.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::layout::{FOLDERS, MARKER, NAMES, SANDBOXES, STEPS, WORKING_SETS};
use crate::objects::{Objects, encode};
use crate::{Location, Name, Named, Paused, SnapshotId, Step, WorkingSet};

/// A handle on the repository of committed snapshots at one location. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Repository {
    pub(crate) objects: Objects,
    /// The repository's folder, if it is on a filesystem.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) retry_timeout: Duration,
    /// The id that the repository must keep having, once it is [pinned](Self::pinned).
    pinned: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Marker {
    id: Uuid,
}

impl Repository {
    /// Creates a handle on a repository, without sending any request. A request to a bucket that fails or
    /// gets no answer is retried until `retry_timeout` has passed.
    pub fn new(location: &Location, retry_timeout: Duration) -> Result<Self> {
        let objects = location.connect(retry_timeout)?;
        let folder = objects.folder.as_ref().map(|folder| folder.root.clone());
        Ok(Self { objects, folder, retry_timeout, pinned: None })
    }

    /// Reads the repository's unique id. Returns `None` if the location holds no repository.
    pub async fn id(&self) -> Result<Option<String>> {
        Ok(self.objects.read::<Marker>(&MARKER.into()).await?.map(|it| it.id.to_string()))
    }

    /// Returns the repository's [id](Self::id), and first initialises the repository if the location has none. Fails
    /// instead of initialising if the location has other objects in the folders that a repository uses.
    ///
    /// Fails if the store lets a create-only write overwrite an existing object. Create-only writes are what
    /// keeps two nodes from owning one sandbox.
    pub async fn identify(&self) -> Result<String> {
        if let Some(folder) = &self.objects.folder {
            folder.create_folders().await?;
        }
        let id = self.find_or_make_id().await?;
        // Test create-only writes on the marker. The bytes are the same, so a store that overwrites does no
        // harm.
        let marker = MARKER.into();
        if self.objects.put_unless_present(&marker, self.objects.bytes(&marker).await?).await? {
            return Err(Error::Settings(
                "the store overwrote an object that it was asked only to create: it must obey `If-None-Match`, and an OSS bucket must have versioning off".into(),
            ));
        }
        Ok(id)
    }

    async fn find_or_make_id(&self) -> Result<String> {
        if let Some(id) = self.id().await? {
            return Ok(id);
        }
        // Refuse a location that has objects in these folders, because garbage collection would delete them.
        let found = try_join_all(FOLDERS.map(|folder| self.objects.list(folder))).await?;
        match found.into_iter().flatten().next() {
            // The objects are fine if another node has just initialised the repository.
            Some(object) => self.id().await?.ok_or(Error::NotARepository(object.location.into())),
            None => {
                self.objects.create(&MARKER.into(), encode(&Marker { id: Uuid::new_v4() })).await?;
                self.id().await?.ok_or(Error::Missing(MARKER.into()))
            }
        }
    }

    /// Ties this handle to the repository `id`. Committing, releasing and collecting then fail if the
    /// location holds another repository or none. In a folder, every write, listing and failed lookup also
    /// checks that the marker file exists. Without this, an unmounted share looks empty, and writes go to its
    /// bare mount point.
    #[must_use]
    pub fn pinned(mut self, id: String) -> Self {
        if let Some(folder) = &mut self.objects.folder {
            folder.is_pinned = true;
        }
        Self { pinned: Some(id), ..self }
    }

    /// Fails if this is a [pinned](Self::pinned) folder that has been unmounted. For a bucket it does
    /// nothing.
    pub async fn check_mounted(&self) -> Result<()> {
        self.objects.check_mounted().await
    }

    pub(crate) async fn confirm(&self) -> Result<()> {
        if self.pinned.is_none() || self.id().await? == self.pinned {
            Ok(())
        } else {
            Err(Error::Replaced)
        }
    }

    /// Looks up a name.
    pub async fn resolve(&self, name: &Name) -> Result<Option<Named>> {
        self.objects.read(&name_path(name)).await
    }

    /// Returns every template and named snapshot, in no particular order. A document that is malformed or too
    /// new is logged and left out.
    pub async fn all_named(&self) -> Result<Vec<Named>> {
        let mut documents = self.objects.read_all(NAMES).await?;
        documents.retain(|document| match document {
            Err(error @ (Error::Malformed { .. } | Error::TooNew { .. })) => {
                tracing::warn!("{error}");
                false
            }
            _ => true,
        });
        documents.into_iter().collect()
    }

    /// Lists every name with the same template as `name`, and when each was written. It reads no documents.
    pub async fn siblings(&self, name: &Name) -> Result<Vec<(Name, Timestamp)>> {
        let found = self.objects.list(&format!("{NAMES}/{}", name.template())).await?;
        let sibling = |it: object_store::ObjectMeta| {
            let name = name.with_tag(it.location.filename()?.strip_suffix(".json")?).ok()?;
            Some((name, std::time::SystemTime::from(it.last_modified).try_into().ok()?))
        };
        Ok(found.into_iter().filter_map(sibling).collect())
    }

    /// Removes a name, and returns whether it existed. [Garbage collection](Self::collect) frees the space.
    pub async fn untag(&self, name: &Name) -> Result<bool> {
        let path = name_path(name);
        let existed = self.objects.size(&path).await?.is_some();
        self.objects.delete(&path).await?;
        self.remove_if_empty(format!("{NAMES}/{}", name.template())).await;
        Ok(existed)
    }

    /// Looks up the cached build step with this `key`.
    pub async fn step(&self, key: &str) -> Result<Option<Step>> {
        self.objects.read(&step_path(key)).await
    }

    /// Returns the latest record of a paused sandbox.
    pub async fn paused(&self, sandbox: &str) -> Result<Option<Paused>> {
        let records = self.objects.read_all(&sandbox_folder(sandbox)).await?;
        let records: Vec<Paused> = records.into_iter().collect::<Result<_>>()?;
        Ok(records.into_iter().max_by_key(|record| record.epoch))
    }

    /// Removes a paused sandbox's records up to and including the version `epoch`, oldest first.
    pub async fn forget_paused(&self, sandbox: &str, epoch: u64) -> Result<()> {
        let folder = sandbox_folder(sandbox);
        let last = sandbox_path(sandbox, epoch);
        let mut paths: Vec<_> =
            self.objects.list(&folder).await?.into_iter().map(|it| it.location).collect();
        paths.sort();
        for path in paths.iter().filter(|path| **path <= last) {
            self.objects.delete(path).await?;
        }
        // A record contains the sandbox's tokens, so half-written records are removed now instead of being
        // left for garbage collection.
        let last = last.filename().unwrap_or_default().to_owned();
        self.remove_unfinished(&folder, move |name, _| *name <= *last).await;
        self.remove_if_empty(folder).await;
        Ok(())
    }

    /// Removes `folder` if it is empty. Unlike a bucket, a filesystem keeps a folder after its last file is
    /// deleted.
    pub(crate) async fn remove_if_empty(&self, folder: String) {
        if let Some(root) = &self.folder {
            let _ = tokio::fs::remove_dir(root.join(Path::from(folder).as_ref())).await;
        }
    }

    /// Returns the working set that was [recorded](Self::put_working_set) for a snapshot.
    pub async fn working_set(&self, snapshot: SnapshotId) -> Result<Option<WorkingSet>> {
        self.objects.read(&working_set_path(snapshot)).await
    }

    /// Records what the next restore of a snapshot should prefetch.
    pub async fn put_working_set(&self, snapshot: SnapshotId, set: &WorkingSet) -> Result<()> {
        self.objects.put(&working_set_path(snapshot), encode(set)).await
    }
}

pub(crate) fn name_path(name: &Name) -> Path {
    format!("{NAMES}/{}/{}.json", name.template(), name.tag()).into()
}

pub(crate) fn step_path(key: &str) -> Path {
    format!("{STEPS}/{key}.json").into()
}

fn sandbox_folder(sandbox: &str) -> String {
    format!("{SANDBOXES}/{sandbox}")
}

/// The path of a sandbox's record. The record's version, its epoch, is zero-padded so that the paths sort by it.
pub(crate) fn sandbox_path(sandbox: &str, epoch: u64) -> Path {
    format!("{}/{epoch:020}.json", sandbox_folder(sandbox)).into()
}

pub(crate) fn working_set_path(snapshot: SnapshotId) -> Path {
    format!("{WORKING_SETS}/{snapshot}.json").into()
}
