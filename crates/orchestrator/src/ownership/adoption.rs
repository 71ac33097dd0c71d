//! Takes over, at an operator's request, the committed sandboxes of a node whose home is lost.
//!
//! A cluster does this by itself, for the sandboxes that it has claims for. Outside a cluster nobody can tell that a
//! node is gone, so the operator must say so. A node can also adopt from itself, to get back the sandboxes that a
//! repair of its database could not recover.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use sandbox_model::SandboxId;
use snapshot_repo::Paused;

use super::Ownership;
use super::arrival::EPOCH_LEAP;
use crate::cluster::IfRunning;
use crate::error::{Error, Result};
use crate::publisher::Published;

const ADOPTED_AT_ONCE: usize = 16;

/// The outcome of an [adoption](crate::Orchestrator::adopt).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Adopted {
    /// The ids of the sandboxes that were taken over.
    pub adopted: Vec<String>,
    /// The sandboxes that stay in the repository as they were, each with the cause.
    pub failed: BTreeMap<String, String>,
}

impl Ownership {
    pub(crate) async fn adopt_from(&self, node: &str) -> Result<Adopted> {
        self.admission.check_not_draining()?;
        let (theirs, others): (Vec<_>, Vec<_>) =
            self.unknown_commits().await?.into_iter().partition(|it| it.node == node);
        if theirs.is_empty() {
            let others = BTreeSet::from_iter(others.into_iter().map(|paused| paused.node));
            return Err(Error::NothingToAdopt {
                node: node.to_owned(),
                others: Vec::from_iter(others),
            });
        }
        let attempts = stream::iter(theirs).map(|paused| async move {
            let outcome = self.adopt_one(&paused).await;
            (paused.sandbox, outcome)
        });
        let outcomes: BTreeMap<_, _> = attempts.buffer_unordered(ADOPTED_AT_ONCE).collect().await;
        let mut report = Adopted::default();
        for (id, outcome) in outcomes {
            match outcome {
                Ok(()) => report.adopted.push(id),
                Err(error) => _ = report.failed.insert(id, error.with_causes()),
            }
        }
        Ok(report)
    }

    /// The paused sandboxes in the repository, without those that this node remembers committing. This node either
    /// still has those, or is about to delete them from the repository.
    async fn unknown_commits(&self) -> Result<Vec<Paused>> {
        let mut unknown = Vec::new();
        for paused in self.repository.fail_fast().await?.all_paused().await?.into_values() {
            let is_own = *paused.node == *self.node_id;
            if !is_own || self.records.epochs(&paused.sandbox.as_str().into()).await?.is_none() {
                unknown.push(paused);
            }
        }
        Ok(unknown)
    }

    async fn adopt_one(&self, paused: &Paused) -> Result<()> {
        let id = SandboxId::from(paused.sandbox.as_str());
        if self.store.read(&id).await?.claim.is_some() {
            return match self.resolve(&id, Some(IfRunning::End)).await? {
                Some(owner) if *owner != *self.node_id => Err(Error::NodeAlive(owner)),
                _ => Ok(()),
            };
        }
        let _listing = self.registry.lock_listing(&id).await;
        if self.registry.contains(&id) {
            return Ok(());
        }
        let head = self.transfers.import(&paused.snapshot).await?;
        let mut arrived = Published::read(paused)?;
        arrived.record.epoch = paused.epoch + EPOCH_LEAP;
        arrived.record.rolled_back = true;
        self.claims.renew(&mut arrived.record).await?;
        self.arrivals.list_as_paused(arrived, head, &paused.node).await
    }
}
