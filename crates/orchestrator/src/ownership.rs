//! Makes this node and its cluster agree on which sandboxes are this node's.
//!
//! [`claims`](crate::claims) has the rules that a sandbox's actor follows. This module acts when the node's list and
//! the cluster's claims differ: it drops what another node has taken, deletes the claims of what has ended, and
//! takes over the sandboxes of a lost node.

mod adoption;
mod arrival;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use node_store::{Facts, Records, RepositoryClient, Transfers};
use node_tasks::{Tasks, warn_if_failed};
use sandbox_model::{Ending, Event, SandboxId, is_id};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::adoption::Adopted;
pub(crate) use self::arrival::Arrivals;
use self::arrival::{Memory, Takeover};
use crate::admission::Admission;
use crate::claims::{Claims, WRITE_ATTEMPTS, contended};
use crate::cluster::{ClaimStatus, ClaimStore, IfRunning, Offer};
use crate::error::{Error, Result};
use crate::registry::Registry;

const RECONCILED_AT_ONCE: usize = 16;
const WITHDRAWAL_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The name under which the database notes whether this home's sandboxes have claims in a cluster.
const IN_CLUSTER_FACT: &str = "in a cluster";

pub(crate) struct Ownership {
    pub(crate) node_id: Arc<str>,
    /// Cancelled once the cluster has let this node in.
    pub(crate) joined: CancellationToken,
    pub(crate) store: Arc<dyn ClaimStore>,
    pub(crate) claims: Arc<dyn Claims>,
    pub(crate) arrivals: Arrivals,
    pub(crate) registry: Arc<Registry>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) records: Records,
    pub(crate) facts: Facts,
    pub(crate) repository: RepositoryClient,
    pub(crate) transfers: Transfers,
    pub(crate) tasks: Tasks,
}

impl Ownership {
    /// Returns the node that has the sandbox `id`, if that is another one.
    pub(crate) async fn other_owner_of(&self, id: &str) -> Result<Option<String>> {
        if self.registry.contains(id) {
            return Ok(None);
        }
        let owner = self.resolve(&id.into(), Some(IfRunning::End)).await?;
        Ok(owner.filter(|owner| **owner != *self.node_id))
    }

    /// Makes this node and the cluster agree on one sandbox, and returns the node that owns it, if any does.
    ///
    /// If `if_orphan` is given and the owner is lost, this node takes the sandbox over. The value says what to do with
    /// a sandbox that was not paused and committed.
    pub(crate) async fn resolve(
        &self,
        id: &SandboxId,
        if_orphan: Option<IfRunning>,
    ) -> Result<Option<String>> {
        if !is_id(id) {
            return Ok(None);
        }
        let _listing = self.registry.lock_listing(id).await;
        for _ in 0..WRITE_ATTEMPTS {
            let seen = self.drop_if_foreign(id).await?;
            let Some(claim) = &seen.claim else { return Ok(None) };
            let owner = Some(claim.node.clone());
            let if_running = if seen.is_foreign_to(&self.node_id) {
                match if_orphan {
                    Some(if_running) if seen.is_orphan => if_running,
                    _ => return Ok(owner),
                }
            } else {
                // An actor saves its ending before it leaves the registry. So looking in this order cannot miss both.
                if self.registry.contains(id) {
                    return Ok(owner);
                }
                let ending = self.records.ending(id).await?;
                if ending.as_ref().is_some_and(keeps_its_claim) {
                    return Ok(owner);
                }
                if ending.is_some() || !claim.is_arriving {
                    if self.store.write(id, &seen, None).await? {
                        return Ok(None);
                    }
                    continue;
                }
                // A crash cut this node's own takeover short, so it is done again.
                IfRunning::End
            };
            match Box::pin(self.arrivals.take_over(id, &seen, if_running, Memory::MayBeUnusable))
                .await?
            {
                Takeover::Done => return Ok(Some(self.node_id.to_string())),
                Takeover::LeftRunning => return Ok(owner),
                Takeover::ClaimChanged => {}
            }
        }
        Err(contended(id))
    }

    /// Takes a sandbox that another node offers. If this fails, the sandbox is still that node's, unless the claim had
    /// already changed hands. In that case the sandbox is this node's.
    pub(crate) async fn accept(&self, offer: Offer) -> Result<()> {
        let id = &offer.sandbox;
        let lapsed = || Error::Invalid(format!("the offer of sandbox {id} has lapsed"));
        let listing = self.registry.lock_listing(id).await;
        let seen = self.drop_if_foreign(id).await?;
        let machine = match &seen.claim {
            Some(claim) if seen.revision == offer.revision => claim.record.sandbox.machine,
            _ => return Err(lapsed()),
        };
        self.admission.check_not_draining()?;
        // This holds the room during the takeover. The sandbox's actor then makes a reservation of its own.
        let reservation =
            if offer.needs_room { Some(self.admission.admit(machine).await?) } else { None };
        if self.arrivals.take_over(id, &seen, IfRunning::Leave, Memory::MustBeRestorable).await?
            != Takeover::Done
        {
            return Err(lapsed());
        }
        drop(reservation);
        drop(listing);
        if offer.runs_on {
            // If this fails, the sandbox's next request resumes it.
            warn_if_failed(
                "run a moved sandbox",
                self.registry.get(id).await?.apply(Event::AutoResume).await,
            );
        }
        Ok(())
    }

    /// Makes this node and the cluster agree on every sandbox. A sandbox that the cluster has never heard of, as after
    /// the loss of etcd's data, is claimed and not given up.
    pub(crate) async fn reconcile(self: &Arc<Self>) -> Result<()> {
        if !self.claims.can_be_revoked() {
            return Ok(());
        }
        self.joined.cancel();
        // This is noted only after the join, so that a node which the cluster turns away can still run without it.
        if !self.was_in_cluster().await? {
            self.facts.set(IN_CLUSTER_FACT, "true").await?;
        }
        let listed: HashSet<_> =
            self.registry.all().iter().map(|sandbox| sandbox.id.clone()).collect();
        let holdings = self.store.holdings().await?;
        let to_id = |text: &String| SandboxId::from(text.as_str());
        let owned: HashSet<_> = holdings.owned.iter().map(to_id).collect();
        let doubtful: HashSet<_> = listed
            .symmetric_difference(&owned)
            .cloned()
            .chain(holdings.revoked.iter().map(to_id))
            .collect();
        let attempts = stream::iter(doubtful).map(|id| Arc::clone(self).reconcile_one(id));
        attempts
            .buffer_unordered(RECONCILED_AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect()
    }

    /// Refuses to serve a cluster's sandboxes outside that cluster. Only the cluster knows whether they are still this node's.
    pub(crate) async fn check_membership(&self, sandbox_count: usize) -> Result<()> {
        if self.claims.can_be_revoked() || !self.was_in_cluster().await? {
            return Ok(());
        }
        if sandbox_count > 0 {
            return Err(Error::Invalid(format!(
                "this home has {sandbox_count} sandboxes of a cluster, which may be on other nodes by now: serve it with --etcd, and drain it first if it is to leave"
            )));
        }
        Ok(self.facts.set(IN_CLUSTER_FACT, "false").await?)
    }

    /// Has the cluster and the repository keep nothing more for another node, which must be gone for good.
    pub(crate) async fn forget_node(&self, id: &str) -> Result<()> {
        let is_this_node = *id == *self.node_id;
        // A gateway may send this to the very node that it names, and that node must answer as the others would.
        if is_this_node && self.claims.can_be_revoked() {
            return Err(Error::NodeInUse(id.to_owned()));
        }
        if is_this_node || !is_id(id) {
            return Err(Error::Invalid(format!("{id:?} is not another node's id")));
        }
        if !self.store.forget_node(id).await? {
            return Err(Error::NodeInUse(id.to_owned()));
        }
        Ok(self.repository.fail_fast().await?.forget_node(id).await?)
    }

    /// Removes each `departed` sandbox from the cluster and the repository. Never returns while the node is open.
    pub(crate) async fn keep_withdrawing(
        self: Arc<Self>,
        mut departed: mpsc::UnboundedReceiver<SandboxId>,
    ) {
        while let Some(id) = departed.recv().await {
            self.withdraw_in_background(id);
        }
    }

    fn withdraw_in_background(self: &Arc<Self>, id: SandboxId) {
        let ownership = Arc::clone(self);
        self.tasks.spawn_until_closing(async move {
            while let Err(error) = ownership.withdraw(&id).await {
                tracing::warn!(
                    sandbox_id = id.as_str(),
                    error = error.with_causes(),
                    "cannot withdraw an ended sandbox yet"
                );
                sleep(WITHDRAWAL_RETRY_INTERVAL).await;
            }
        });
    }

    async fn withdraw(&self, id: &SandboxId) -> Result<()> {
        let owner = self.resolve(id, None).await?;
        // The sandbox may have been restored since, or may keep its claim for a later restore.
        if owner.as_deref() == Some(&self.node_id) {
            return Ok(());
        }
        let Some(epochs) = self.records.epochs_if_gone(id).await? else { return Ok(()) };
        // If another node owns the sandbox now, that node deletes this node's commits of it when they are obsolete.
        if owner.is_none() {
            self.transfers.delete_paused(id, epochs.begun).await?;
        }
        Ok(self.records.forget_uploads(id, epochs.begun).await?)
    }

    async fn reconcile_one(self: Arc<Self>, id: SandboxId) -> Result<()> {
        if self.resolve(&id, None).await?.is_some() {
            return Ok(());
        }
        let Some(sandbox) = self.registry.find(&id) else {
            self.withdraw_in_background(id);
            return Ok(());
        };
        match sandbox.renew_claim().await {
            Err(Error::Moved(_) | Error::Ended { .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Drops a sandbox from this node if another node has taken it. Returns what the cluster knows of the sandbox,
    /// after clearing any mark that it was revoked from this node. The caller holds the sandbox's
    /// [listing lock](Registry::lock_listing).
    async fn drop_if_foreign(&self, id: &SandboxId) -> Result<ClaimStatus> {
        let mut seen = self.store.read(id).await?;
        if seen.is_foreign_to(&self.node_id)
            && let Some(sandbox) = self.registry.find(id)
            && let Err(error) = sandbox.give_up().await
            && !error.is_gone()
        {
            return Err(error);
        }
        if seen.is_revoked {
            // The deletion is durable before the cluster's mark goes, so that no power cut brings the sandbox back.
            self.records.delete_moved(id).await?;
            self.store.acknowledge_revocation(id).await?;
            seen.is_revoked = false;
        }
        Ok(seen)
    }

    async fn was_in_cluster(&self) -> Result<bool> {
        Ok(self.facts.get(IN_CLUSTER_FACT).await?.is_some_and(|value| value == "true"))
    }
}

/// Whether an ended sandbox stays claimed by this node. It does if the platform lost it and it has a restore point, so
/// that it can be restored even if this node is lost too.
fn keeps_its_claim(ending: &Ending) -> bool {
    ending.reason.is_infrastructure() && ending.record.restore_point.is_some()
}
