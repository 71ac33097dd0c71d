//! What can be asked of a node about volumes. Each method takes a volume's name or its id.

use std::io;

use bytes::Bytes;
use envd_proto::volume::{Entry, Operation};
use futures_util::Stream;
use sandbox_model::{NewMount, SandboxId, WhichCopy, check_mount_paths};
use snapshot_repo::Committed;
use volume_store::{Download, Volume};

use super::Orchestrator;
use crate::error::{Error, Result};
use crate::volumes::NewVolume;

impl Orchestrator {
    /// Creates a volume in the repository.
    pub async fn create_volume(&self, request: NewVolume) -> Result<Volume> {
        self.operate("create_volume", |parts| async move { parts.volumes.create(request).await })
            .await
    }

    /// Returns every volume, in the order of their names.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        Ok(self.0.volumes.store.list().await?)
    }

    /// Looks up a volume.
    pub async fn volume(&self, volume: &str) -> Result<Volume> {
        Ok(self.0.volumes.store.find(volume).await?.clone())
    }

    /// Says whether every later mount of a volume is read-only. Fails if the volume has a writer.
    pub async fn set_volume_read_only(&self, volume: &str, read_only: bool) -> Result<Volume> {
        let volume = volume.to_owned();
        self.run_to_end(
            |parts| async move { parts.volumes.set_read_only(&volume, read_only).await },
        )
        .await
    }

    /// Deletes a volume, unless a sandbox is its writer or has it mounted read-only. Copies of it are not affected.
    pub async fn delete_volume(&self, volume: &str) -> Result<()> {
        let volume = volume.to_owned();
        self.run_to_end(|parts| async move { parts.volumes.delete(&volume).await }).await
    }

    /// Mounts a volume read-only in a running sandbox.
    pub async fn attach_volume(&self, id: &str, request: NewMount) -> Result<()> {
        check_mount_paths([request.path.as_str()].into_iter())?;
        let sandbox = self.0.registry.get(id).await?;
        self.operate("attach_volume", |parts| async move {
            let (mount, volume) = parts.volumes.ready_to_attach(&request).await?;
            sandbox.attach(mount, volume).await
        })
        .await
    }

    /// Describes what is at `path` in a volume. Like each read, this sees what the volume's writer has written so far.
    pub async fn describe_in_volume(&self, volume: &str, path: &str) -> Result<Entry> {
        self.0.volumes.inspect(volume, path, Operation::Describe).await
    }

    /// Lists a folder in a volume, down to `depth`.
    pub async fn list_in_volume(
        &self,
        volume: &str,
        path: &str,
        depth: usize,
    ) -> Result<Vec<Entry>> {
        self.0.volumes.inspect(volume, path, Operation::List(depth)).await
    }

    /// Reads a file in a volume.
    pub async fn read_from_volume(&self, volume: &str, path: &str) -> Result<Download> {
        self.0.volumes.download(volume, path, Operation::Read).await
    }

    /// Reads what is at and under `path` in a volume, as a tar archive.
    pub async fn pack_from_volume(&self, volume: &str, path: &str) -> Result<Download> {
        self.0.volumes.download(volume, path, Operation::Pack).await
    }

    /// Does an operation that changes a volume's files, with the content that the operation takes. Fails if a sandbox uses the
    /// volume. If this fails or is dropped, the volume has either all of the change or none of it.
    pub async fn change_volume(
        &self,
        volume: &str,
        path: &str,
        operation: Operation,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<Entry> {
        if !operation.is_change() {
            return Err(Error::Invalid(format!("{operation:?} changes nothing")));
        }
        Box::pin(self.0.volumes.change(volume, path, operation, content)).await
    }
}

/// For the crate `cluster`.
#[doc(hidden)]
impl Orchestrator {
    /// Returns one of this node's sandboxes that has the volume with the id `volume` mounted read-only.
    pub fn reader_of(&self, volume: &str) -> Option<SandboxId> {
        self.0.volumes.users.reader_here(volume)
    }

    /// Commits the present content of a sandbox's copy of a volume without a name, so that another node can read it. Returns
    /// `None` if it has no such copy, or has ended.
    pub async fn lend_copy(&self, id: String, which: WhichCopy) -> Result<Option<Committed>> {
        self.operate("lend", |parts| async move {
            match parts.volumes.copy_here(&id, &which).await {
                Ok(Some(copy)) => Ok(Some(parts.store.transfers.share(&copy).await?)),
                Ok(None) | Err(Error::NoSuchSandbox(_) | Error::Ended { .. }) => Ok(None),
                Err(error) => Err(error),
            }
        })
        .await
    }

    /// Whether a sandbox is running or paused on this node, or is being started here with volumes.
    pub async fn has_living(&self, id: &str) -> bool {
        self.0.volumes.users.is_here(&id.into()).await
    }
}
