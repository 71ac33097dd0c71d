//! Reads and changes volumes' documents.

use std::ops::Deref;

use node_store::{Compactor, Opened, RepositoryClient, Snapshots, Transfers};
use node_tasks::{Tasks, Timings};
use sandbox_model::SandboxId;
use snapshot_repo::{Committed, Provenance, Revision};

use crate::error::{Error, Result};
use crate::volume::{Volume, Writer, check_name, name_in_id};

/// The volumes in a node's repository. Clones are handles on the same store.
#[derive(Clone)]
pub struct VolumeStore {
    pub(crate) repository: RepositoryClient,
    pub(crate) snapshots: Snapshots,
    pub(crate) transfers: Transfers,
    pub(crate) compactor: Compactor,
    pub(crate) provenance: Provenance,
    pub(crate) tasks: Tasks,
    pub(crate) timings: Timings,
}

/// A volume as it was when it was [found](VolumeStore::find).
pub struct Found(Revision<Volume>);

impl Deref for Found {
    type Target = Volume;

    fn deref(&self) -> &Volume {
        self.0.value.as_ref().expect("only a volume that exists is found")
    }
}

impl VolumeStore {
    /// `provenance` describes this host.
    pub fn new(store: &Opened, provenance: Provenance, tasks: Tasks, timings: Timings) -> Self {
        Self {
            repository: store.repository.clone(),
            snapshots: store.snapshots.clone(),
            transfers: store.transfers.clone(),
            compactor: store.compactor.clone(),
            provenance,
            tasks,
            timings,
        }
    }

    /// Finds a volume by its name or its id.
    pub async fn find(&self, text: &str) -> Result<Found> {
        let name = name_in_id(text).unwrap_or(text);
        let not_found = || Error::NoSuchVolume(text.chars().take(200).collect());
        check_name(name).map_err(|_| not_found())?;
        let revision = self.read(name).await?;
        match &revision.value {
            Some(volume) if volume.name == text || volume.id == text => Ok(Found(revision)),
            _ => Err(not_found()),
        }
    }

    /// Returns every volume, in the order of their names.
    pub async fn list(&self) -> Result<Vec<Volume>> {
        let all = self.repository.fail_fast().await?.volumes().read_all().await?;
        Ok(all.into_iter().filter_map(|revision| revision.value).collect())
    }

    /// Fails unless a new volume can be given `name`.
    pub async fn check_new_name(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.read(name).await?.value.map_or(Ok(()), |_| Err(name_taken(name)))
    }

    /// Adds a volume. The caller keeps the snapshot of `content` until this returns.
    pub async fn create(&self, name: &str, read_only: bool, content: Committed) -> Result<Volume> {
        check_name(name)?;
        let repository = self.repository.fail_fast().await?;
        repository.announce_volumes(&content).await?;
        let volume = Volume::new(name, read_only, content);
        loop {
            let revision = self.read(name).await?;
            match &revision.value {
                Some(present) if present.id == volume.id => return Ok(volume),
                Some(_) => return Err(name_taken(name)),
                None if repository.volumes().replace(&revision, Some(&volume)).await? => {
                    return Ok(volume);
                }
                None => {}
            }
        }
    }

    /// Makes `change` to a volume, and returns the result. Returns `None` if the volume has changed since it was found.
    /// The caller then starts again, and may find that its change was made after all.
    pub async fn change(
        &self,
        found: &Found,
        change: impl FnOnce(&mut Volume),
    ) -> Result<Option<Volume>> {
        let mut volume = Volume::clone(found);
        change(&mut volume);
        let volumes = self.repository.fail_fast().await?.volumes();
        Ok(volumes.replace(&found.0, Some(&volume)).await?.then_some(volume))
    }

    /// Deletes a volume. Returns false if it has changed since it was found. Garbage collection frees its space.
    pub async fn delete(&self, found: &Found) -> Result<bool> {
        let is_deleted =
            self.repository.fail_fast().await?.volumes().replace(&found.0, None).await?;
        self.transfers.note_garbage();
        Ok(is_deleted)
    }

    /// Replaces the content of the volume `id`, if `sandbox` is still its writer. Returns whether it is.
    pub async fn write_back(
        &self,
        id: &str,
        sandbox: &SandboxId,
        content: &Committed,
    ) -> Result<bool> {
        let switch = self.change_as_writer(id, sandbox, |volume| volume.content = content.clone());
        self.timings.step("switch_volume", switch).await
    }

    /// Notes that `sandbox` has ended, if it is the writer of the volume `id`.
    pub async fn release(&self, id: &str, sandbox: &SandboxId) -> Result<()> {
        let release =
            |volume: &mut Volume| volume.writer.iter_mut().for_each(|it| it.is_done = true);
        self.change_as_writer(id, sandbox, release).await.map(drop)
    }

    /// Makes an ended sandbox the writer of the volume `id` again, unless anything else has changed that volume or become
    /// its writer since. Returns whether it did.
    pub async fn take_back(&self, id: &str, writer: &Writer) -> Result<bool> {
        let take_back = |volume: &mut Volume| volume.writer = Some(writer.clone());
        self.change_as_writer(id, &writer.sandbox, take_back).await
    }

    /// Makes `change` if the volume `id` exists and names `sandbox` as its writer. Returns whether it did.
    async fn change_as_writer(
        &self,
        id: &str,
        sandbox: &SandboxId,
        change: impl Fn(&mut Volume),
    ) -> Result<bool> {
        loop {
            let found = match self.find(id).await {
                Ok(found) if found.has_writer(sandbox) => found,
                Ok(_) | Err(Error::NoSuchVolume(_)) => return Ok(false),
                Err(error) => return Err(error),
            };
            if self.change(&found, &change).await?.is_some() {
                return Ok(true);
            }
        }
    }

    async fn read(&self, name: &str) -> Result<Revision<Volume>> {
        Ok(self.repository.fail_fast().await?.volumes().read(name).await?)
    }
}

fn name_taken(name: &str) -> Error {
    Error::Invalid(format!("there is a volume {name:?} already"))
}
