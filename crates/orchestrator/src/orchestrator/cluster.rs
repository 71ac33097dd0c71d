//! What can be asked of a node as one of a [cluster](crate::Cluster).

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use snapshot_repo::{Committed, Provenance};

use super::Orchestrator;
use crate::cluster::{Child, Drained, IfRunning, Load, Need, Offer};
use crate::cluster::{arrival, claims, drain, load, spill};
use crate::error::Result;
use crate::sandbox::Sandbox;
use crate::{diff, tidy};

impl Orchestrator {
    /// How full the node is.
    pub fn load(&self) -> Load {
        load::load(&self.node, self.is_ready())
    }

    /// The [keys](crate::Layer::key) of the layers that it has used lately.
    #[doc(hidden)]
    pub fn layers(&self) -> BTreeSet<u64> {
        load::layers(&self.node)
    }

    /// What decides which snapshots it can restore.
    #[doc(hidden)]
    pub fn provenance(&self) -> &Provenance {
        &self.node.provenance
    }

    /// The same with each of its [other engines](crate::Config::other_engines).
    #[doc(hidden)]
    pub fn other_provenances(&self) -> Vec<Provenance> {
        self.node.config.other_engines.iter().map(|it| self.node.provenance_with(it)).collect()
    }

    /// The id of its repository.
    #[doc(hidden)]
    pub async fn repository_id(&self) -> Result<String> {
        self.node.repository_id().await
    }

    /// Where other nodes can read its cache, if they can.
    #[doc(hidden)]
    pub async fn peer_address(&self) -> Result<Option<String>> {
        match self.node.config.peers {
            Some(_) => Ok(self.node.storage.status().await?.peer_address),
            None => Ok(None),
        }
    }

    /// What a sandbox of `template` asks of a node.
    #[doc(hidden)]
    pub async fn need_of(&self, template: &str) -> Result<Need> {
        load::need_of(&self.node, template).await
    }

    /// Whether it has this sandbox, or its ending.
    #[doc(hidden)]
    pub fn has(&self, id: &str) -> bool {
        let is_listed = self.node.sandboxes().contains_key(id);
        is_listed || matches!(self.node.store.database(|db| db.ending(id)), Ok(Some(_)))
    }

    /// The node that has a sandbox, if the cluster knows it. If that node is lost, this one takes over.
    #[doc(hidden)]
    pub async fn locate(&self, id: &str, if_running: IfRunning) -> Result<Option<String>> {
        let (node, id) = (Arc::clone(&self.node), id.to_owned());
        let settle = async move { claims::settle(&node, &id, Some(if_running)).await };
        self.node.uninterrupted(settle).await
    }

    /// Gives up the sandboxes that are other nodes' by now, and claims those that are nobody's. It is
    /// due whenever the node has joined its cluster, and before it is sent any request.
    #[doc(hidden)]
    pub async fn reconcile(&self) -> Result<()> {
        let node = Arc::clone(&self.node);
        self.node.uninterrupted(async move { claims::reconcile(&node).await }).await
    }

    /// Takes a sandbox that another node offers, if there is room.
    #[doc(hidden)]
    pub async fn accept(&self, offer: Offer) -> Result<()> {
        self.operate("accept", |node| async move { arrival::accept(&node, offer).await }).await
    }

    /// Starts a child of another node's fork.
    #[doc(hidden)]
    pub async fn receive(&self, child: Child) -> Result<Sandbox> {
        self.operate("receive", |node| async move { spill::receive(&node, child).await }).await
    }

    /// Puts a sandbox's present state in the repository for a moment, for another node to compare.
    #[doc(hidden)]
    pub async fn lend(&self, id: &str) -> Result<Committed> {
        let sandbox = self.node.handle(id)?;
        self.operate("lend", |node| async move {
            spill::share(&node, &diff::disk_of_sandbox(&node, &sandbox).await?).await
        })
        .await
    }

    /// Takes no more sandboxes, and moves those that it has to other nodes. Each goes on there as it
    /// was. Requests for one wait meanwhile, and those that stay open for half a minute are broken.
    pub async fn drain(&self) -> Result<Drained> {
        self.operate("drain", drain::drain).await
    }

    /// Takes sandboxes again.
    pub fn undrain(&self) {
        self.node.is_draining.store(false, Ordering::Relaxed);
    }

    /// Whether it refuses sandboxes, since a [drain](Self::drain).
    pub fn is_draining(&self) -> bool {
        self.node.check_not_draining().is_err()
    }

    /// Lets go of all that it keeps only for speed, so that a collection on any node can free that.
    #[doc(hidden)]
    pub async fn release(&self, dry_run: bool) -> Result<()> {
        self.operate("release", |node| async move { tidy::release(&node, dry_run).await }).await
    }
}
