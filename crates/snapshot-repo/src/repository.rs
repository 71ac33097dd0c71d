//! The repository's layout, and all that can be read of it.
//!
//! ```text
//! repository.json                      says that this is one, and which
//! blobs/<sha256>                       a committed file
//! names/<template>/<tag>.json          a template or a named snapshot
//! steps/<key>.json                     what a build made on its way
//! sandboxes/<id>/<epoch>.json          a paused sandbox
//! working-sets/<snapshot>.json         what to fetch ahead of a restore
//! holds/<node>/<sha256>.<random>       a node uses this blob
//! condemned/<random>.json              a collection is about to delete these blobs
//! ```
//!
//! A document in `names` or `sandboxes` has the whole manifest, and is written after its blobs. So
//! whatever can be found is complete, and one write changes a name from the old state to the new.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Error, Result};
use crate::objects::{Objects, encode};
use crate::{Location, Name, Named, Paused, SnapshotId, Step, WorkingSet};

pub(crate) const MARKER: &str = "repository.json";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const NAMES: &str = "names";
pub(crate) const STEPS: &str = "steps";
pub(crate) const SANDBOXES: &str = "sandboxes";
pub(crate) const WORKING_SETS: &str = "working-sets";
pub(crate) const HOLDS: &str = "holds";
pub(crate) const CONDEMNED: &str = "condemned";
pub(crate) const FOLDERS: [&str; 7] =
    [BLOBS, NAMES, STEPS, SANDBOXES, WORKING_SETS, HOLDS, CONDEMNED];

/// The committed snapshots in one place. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Repository {
    pub(crate) objects: Objects,
    /// Its folder, if it is one.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) patience: Duration,
    /// Which repository it must go on being.
    pinned: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Marker {
    id: Uuid,
}

impl Repository {
    /// Prepares to use a repository, without asking anything of it. A request that a bucket fails or
    /// does not answer is sent again, until `patience` has passed.
    pub fn new(location: &Location, patience: Duration) -> Result<Self> {
        let objects = location.connect(patience)?;
        let folder = objects.folder.as_ref().map(|folder| folder.root.clone());
        Ok(Self { objects, folder, patience, pinned: None })
    }

    /// The id that tells this repository from all others, if there is one in this place.
    pub async fn id(&self) -> Result<Option<String>> {
        Ok(self.objects.read::<Marker>(&MARKER.into()).await?.map(|it| it.id.to_string()))
    }

    /// Gives the [id](Self::id), and first makes an empty place into a repository. It fails if
    /// the store lets a second create of one object overwrite the first, which is what keeps two nodes
    /// from owning one sandbox.
    pub async fn identify(&self) -> Result<String> {
        if let Some(folder) = &self.objects.folder {
            folder.furnish().await?;
        }
        let id = self.find_or_make_id().await?;
        // With the very same bytes, a store that does overwrite does no harm.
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
        // A collection deletes whatever it does not know in these folders.
        let found = try_join_all(FOLDERS.map(|folder| self.objects.list(folder))).await?;
        match found.into_iter().flatten().next() {
            // Unless another node has just been quicker.
            Some(object) => self.id().await?.ok_or(Error::NotARepository(object.location.into())),
            None => {
                self.objects.create(&MARKER.into(), encode(&Marker { id: Uuid::new_v4() })).await?;
                self.id().await?.ok_or(Error::Missing(MARKER.into()))
            }
        }
    }

    /// Has every call fail unless the place still has the repository `id`. Without that, a share that
    /// has been unmounted looks empty, and takes writes in its bare mount point.
    #[must_use]
    pub fn pinned(mut self, id: String) -> Self {
        if let Some(folder) = &mut self.objects.folder {
            folder.is_pinned = true;
        }
        Self { pinned: Some(id), ..self }
    }

    /// Fails if this is a [pinned](Self::pinned) folder that has been unmounted. It asks a bucket nothing.
    pub async fn check_mounted(&self) -> Result<()> {
        self.objects.check_mounted().await
    }

    pub(crate) async fn confirm(&self) -> Result<()> {
        match self.pinned.is_none() || self.id().await? == self.pinned {
            true => Ok(()),
            false => Err(Error::Replaced),
        }
    }

    /// Looks up a name.
    pub async fn resolve(&self, name: &Name) -> Result<Option<Named>> {
        self.objects.read(&name_path(name)).await
    }

    /// Every template and named snapshot, in no particular order. One that cannot be understood is
    /// logged and left out.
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

    /// Every name that has the template of `name`, with when it was written, and without reading it.
    pub async fn siblings(&self, name: &Name) -> Result<Vec<(Name, Timestamp)>> {
        let found = self.objects.list(&format!("{NAMES}/{}", name.template())).await?;
        let sibling = |it: object_store::ObjectMeta| {
            let name = name.with_tag(it.location.filename()?.strip_suffix(".json")?).ok()?;
            Some((name, std::time::SystemTime::from(it.last_modified).try_into().ok()?))
        };
        Ok(found.into_iter().filter_map(sibling).collect())
    }

    /// Removes a name, and says whether there was one. A [collection](Self::collect) frees the space.
    pub async fn untag(&self, name: &Name) -> Result<bool> {
        let path = name_path(name);
        let existed = self.objects.size(&path).await?.is_some();
        self.objects.delete(&path).await?;
        self.remove_if_empty(format!("{NAMES}/{}", name.template())).await;
        Ok(existed)
    }

    /// Looks up what a build left under `key`.
    pub async fn step(&self, key: &str) -> Result<Option<Step>> {
        self.objects.read(&step_path(key)).await
    }

    /// A sandbox as it was last committed.
    pub async fn paused(&self, sandbox: &str) -> Result<Option<Paused>> {
        let records = self.objects.read_all(&sandbox_folder(sandbox)).await?;
        let records: Vec<Paused> = records.into_iter().collect::<Result<_>>()?;
        Ok(records.into_iter().max_by_key(|record| record.epoch))
    }

    /// Removes a sandbox's records up to and including `epoch`, oldest first.
    pub async fn forget_paused(&self, sandbox: &str, epoch: u64) -> Result<()> {
        let (folder, last) = (sandbox_folder(sandbox), sandbox_path(sandbox, epoch));
        let mut paths: Vec<_> =
            self.objects.list(&folder).await?.into_iter().map(|it| it.location).collect();
        paths.sort();
        for path in paths.iter().filter(|path| **path <= last) {
            self.objects.delete(path).await?;
        }
        // A record has the sandbox's tokens, so half of one does not wait for a collection.
        let last = last.filename().unwrap_or_default().to_owned();
        self.remove_unfinished(&folder, move |name, _| *name <= *last).await;
        self.remove_if_empty(folder).await;
        Ok(())
    }

    /// A filesystem keeps the folders that a bucket does not have.
    async fn remove_if_empty(&self, folder: String) {
        if let Some(root) = &self.folder {
            let _ = tokio::fs::remove_dir(root.join(Path::from(folder).as_ref())).await;
        }
    }

    /// What was [recorded](Self::put_working_set) for a snapshot.
    pub async fn working_set(&self, snapshot: SnapshotId) -> Result<Option<WorkingSet>> {
        self.objects.read(&working_set_path(snapshot)).await
    }

    /// Says what the next restore of a snapshot should fetch ahead.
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

/// These sort by epoch.
pub(crate) fn sandbox_path(sandbox: &str, epoch: u64) -> Path {
    format!("{}/{epoch:020}.json", sandbox_folder(sandbox)).into()
}

pub(crate) fn working_set_path(snapshot: SnapshotId) -> Path {
    format!("{WORKING_SETS}/{snapshot}.json").into()
}
