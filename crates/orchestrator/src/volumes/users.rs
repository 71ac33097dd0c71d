//! Finds out which sandboxes use a volume. A volume has one writer, or else any number of readers.
//!
//! The writer is named in the volume's document, which only one node at a time can change. That is a lock, and it is never
//! stale: it counts only while its sandbox is alive, which is checked whenever somebody else wants the volume. A writer that
//! was wrongly taken for lost is no longer named, so it cannot overwrite its successor's work.
//!
//! Readers are not written down, so that thousands can start at once. The nodes are asked for them. A reader that is
//! missed comes to no harm, because its layers never change and stay for as long as it needs them.

use std::sync::Arc;

use node_store::RepositoryClient;
use node_tasks::lock;
use sandbox_model::{Sandbox, SandboxId, VolumeAccess, VolumeMount};
use volume_store::{Volume, Writer};

use crate::cluster::{IfRunning, OtherNodes};
use crate::error::{Error, Result};
use crate::mounts::Mounter;
use crate::ownership::Ownership;
use crate::registry::Registry;

pub(crate) struct Users {
    pub(crate) mounter: Arc<Mounter>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) ownership: Arc<Ownership>,
    pub(crate) other_nodes: Arc<dyn OtherNodes>,
    pub(crate) repository: RepositoryClient,
}

impl Users {
    /// Fails if a volume has a writer or a reader.
    pub(crate) async fn check_unused(&self, volume: &Volume) -> Result<()> {
        self.check_no_writer(volume).await?;
        self.check_no_reader(volume).await
    }

    /// Makes an ended sandbox the writer of its volumes again, and fails if one of those has a reader. Where a volume has
    /// changed or got another writer since, the sandbox only keeps a copy. Returns the names of those volumes.
    pub(crate) async fn take_back(&self, sandbox: &mut Sandbox) -> Result<Vec<String>> {
        let store = &self.mounter.store;
        let writer = self.mounter.writer(&sandbox.id);
        let mut copies = Vec::new();
        for mount in sandbox.volumes.iter_mut().filter(|it| it.access == VolumeAccess::Writer) {
            mount.write_back = None;
            if store.take_back(&mount.volume, &writer).await? {
                self.check_no_reader(&*store.find(&mount.volume).await?).await?;
            } else {
                mount.access = VolumeAccess::Copy;
                copies.push(mount.name.clone());
            }
        }
        Ok(copies)
    }

    async fn check_no_reader(&self, volume: &Volume) -> Result<()> {
        let mut reader = self.reader_here(&volume.id);
        if reader.is_none() {
            reader = self.other_nodes.find_reader(&volume.id).await;
        }
        reader.map_or(Ok(()), |sandbox| Err(in_use(volume, sandbox, "reader")))
    }

    /// Fails if a volume has a writer.
    pub(crate) async fn check_no_writer(&self, volume: &Volume) -> Result<()> {
        let writer = self.living_writer(volume).await?;
        writer.map_or(Ok(()), |sandbox| Err(in_use(volume, sandbox.clone(), "writer")))
    }

    /// Returns the sandbox that a volume names as its writer, if that is running or paused.
    pub(crate) async fn living_writer<'a>(
        &self,
        volume: &'a Volume,
    ) -> Result<Option<&'a SandboxId>> {
        let Some(writer) = volume.present_writer() else { return Ok(None) };
        Ok(self.is_living(writer).await?.then_some(&writer.sandbox))
    }

    /// Whether a volume's writer belongs to another server that shares this node's repository without a cluster.
    pub(crate) async fn is_on_another_lone_server(&self, volume: &Volume) -> bool {
        let Some(writer) = volume.present_writer() else { return false };
        self.other_nodes.check_in_cluster().is_err()
            && *writer.node != *self.mounter.node_id
            && !self.is_here(&writer.sandbox).await
    }

    /// Returns one of this node's sandboxes that is a reader of the volume `id`.
    pub(crate) fn reader_here(&self, id: &str) -> Option<SandboxId> {
        let reads = |mounts: &[VolumeMount]| mounts.iter().any(|mount| mount.reads(id));
        let starting = lock(&self.mounter.starting);
        let mut readers = starting.iter().filter(|(_, mounts)| reads(mounts));
        readers.next().map(|(sandbox, _)| sandbox.clone()).or_else(|| {
            let mut all = self.registry.all().into_iter();
            all.find(|it| it.inspect(|sandbox| reads(&sandbox.volumes))).map(|it| it.id.clone())
        })
    }

    /// Whether a sandbox is on this node, or is being started here with volumes.
    pub(crate) async fn is_here(&self, id: &SandboxId) -> bool {
        // This waits for a sandbox that is just arriving from another node.
        let _listing = self.registry.lock_listing(id).await;
        // A sandbox is in the registry before it stops being noted as starting. So looking in this order cannot miss it.
        let is_starting = lock(&self.mounter.starting).contains_key(id);
        is_starting || self.registry.contains(id)
    }

    async fn is_living(&self, Writer { sandbox, node, .. }: &Writer) -> Result<bool> {
        if self.is_here(sandbox).await {
            return Ok(true);
        }
        if self.other_nodes.check_in_cluster().is_err() {
            // Another server uses the same repository, and cannot be asked. It counts until it is forgotten.
            let holders =
                async { Ok::<_, Error>(self.repository.fail_fast().await?.holders().await?) };
            return Ok(*node != *self.mounter.node_id && holders.await?.contains(node));
        }
        // If the sandbox's node is lost, this takes the sandbox over or ends it.
        let owner = self.ownership.resolve(sandbox, Some(IfRunning::End)).await?;
        let node = owner.as_ref().unwrap_or(node);
        let is_there = if **node == *self.mounter.node_id {
            self.is_here(sandbox).await
        } else {
            self.other_nodes.has_living(node, sandbox).await?
        };
        // It may have moved on while its node was being asked.
        Ok(is_there
            || self.ownership.resolve(sandbox, None).await?.is_some_and(|present| present != *node))
    }
}

fn in_use(volume: &Volume, sandbox: SandboxId, role: &'static str) -> Error {
    Error::VolumeInUse { volume: volume.name.clone(), sandbox, role }
}
