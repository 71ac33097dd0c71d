//! What can be asked of a node as a member of a cluster.

use std::collections::BTreeSet;

use sandbox_model::{Sandbox, SandboxId};
use snapshot_repo::{Committed, Provenance};

use super::Orchestrator;
use crate::cluster::{Child, IfRunning, Need, Offer};
use crate::drain::Drained;
use crate::error::Result;
use crate::load::{Load, need_of_template, recent_layers};

impl Orchestrator {
    /// How full the node is.
    pub fn load(&self) -> Load {
        Load::measure(&self.0.admission, &self.0.registry, self.is_ready())
    }

    /// Makes this node refuse new sandboxes, and moves its own to other nodes, where each goes on as it was. This
    /// fails outside a cluster. New requests for a sandbox wait during its move, and requests that stay open for
    /// half a minute are broken.
    pub async fn drain(&self) -> Result<Drained> {
        self.operate("drain", |parts| async move { parts.drainer.drain().await }).await
    }

    /// Takes sandboxes again, after a [drain](Self::drain).
    pub fn undrain(&self) {
        self.0.drainer.set_draining(false);
    }

    /// Whether the node refuses sandboxes because of a [drain](Self::drain).
    pub fn is_draining(&self) -> bool {
        self.0.admission.is_draining()
    }
}

/// For the crate `cluster`.
#[doc(hidden)]
impl Orchestrator {
    /// The [keys](crate::Layer::key) of the layers that this node has used lately.
    pub fn layers(&self) -> BTreeSet<u64> {
        recent_layers(&self.0.store.names, self.0.builder.templates.base())
    }

    /// Describes this host and its engine. Together they decide which snapshots' memory this node can restore.
    pub fn provenance(&self) -> &Provenance {
        self.0.runtime.engines().provenance()
    }

    /// Describes this host with each of its [other engines](crate::Config::other_engines).
    pub fn other_provenances(&self) -> Vec<Provenance> {
        self.0.runtime.engines().other_provenances()
    }

    /// Returns the id of this node's repository.
    pub async fn repository_id(&self) -> Result<String> {
        Ok(self.0.store.repository.id().await?)
    }

    /// Returns the address at which other nodes can read this node's cache, if they can.
    pub async fn peer_address(&self) -> Result<Option<String>> {
        if self.0.storage_settings.peers.is_none() {
            return Ok(None);
        }
        Ok(self.0.storage.status().await?.peer_address)
    }

    /// Says what a sandbox of `template` would need of a node.
    pub async fn need_of(&self, template: &str) -> Result<Need> {
        need_of_template(template, &self.0.store.names, self.0.builder.templates.base()).await
    }

    /// Whether the sandbox is living on this node, or this node still has the record of its end.
    pub async fn has(&self, id: &str) -> Result<bool> {
        Ok(self.0.registry.contains(id) || self.0.store.records.ending(&id.into()).await?.is_some())
    }

    /// Returns the node that owns a sandbox, if the cluster knows it. If that node is lost, this node takes the sandbox
    /// over. `if_running` decides for a sandbox that was not paused and committed.
    pub async fn locate(&self, id: &str, if_running: IfRunning) -> Result<Option<String>> {
        let id = SandboxId::from(id);
        self.run_to_end(|parts| async move { parts.ownership.resolve(&id, Some(if_running)).await })
            .await
    }

    /// Gives up the sandboxes that other nodes own by now, and claims those that nobody owns. Call it
    /// whenever the node has joined its cluster, before the node is sent any request.
    pub async fn reconcile(&self) -> Result<()> {
        self.run_to_end(|parts| async move { parts.ownership.reconcile().await }).await
    }

    /// Takes a sandbox that another node offers, if there is room.
    pub async fn accept(&self, offer: Offer) -> Result<()> {
        self.operate("accept", |parts| async move { parts.ownership.accept(offer).await }).await
    }

    /// Starts a child of another node's fork.
    pub async fn receive(&self, child: Child) -> Result<Sandbox> {
        self.operate(
            "receive",
            |parts| async move { parts.forker.start_foreign_child(child).await },
        )
        .await
    }

    /// Commits a sandbox's present disk without a name, so that another node can read it for a comparison. The
    /// repository keeps the disk only for as long as a node uses it.
    pub async fn lend(&self, id: &str) -> Result<Committed> {
        let sandbox = self.0.registry.get(id).await?;
        self.operate("lend", |parts| async move {
            let disk = parts.differ.disk_of_sandbox(&sandbox).await?;
            Ok(parts.store.transfers.share(&disk).await?)
        })
        .await
    }

    /// Releases all that this node keeps only for speed, so that a garbage collection on any node can free it. With
    /// `dry_run`, the cached steps of builds stay.
    pub async fn release(&self, dry_run: bool) -> Result<()> {
        self.operate("release", |parts| async move { parts.release_caches(dry_run).await }).await
    }
}
