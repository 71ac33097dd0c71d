//! Keeps two nodes from acting on the same sandbox.
//!
//! A cluster stores a [`Claim`] for each sandbox, which names the node that owns it. An *epoch* is a version number
//! of the sandbox's record.
//!
//! | Before a node | It must |
//! |---|---|
//! | lists a new sandbox, or runs, changes or ends a paused one | [renew](Claims::renew) the claim, with a new epoch |
//! | writes a sandbox's state to the repository | [confirm](Claims::confirm) that the claim is still its own |
//! | takes a sandbox from another node | replace the claim, with an epoch that the other node can never reach |
//!
//! A pause writes no claim. It only gives the sandbox's record the next epoch. So a record in the repository is the
//! sandbox's present state exactly if the claim has not been renewed with a higher epoch than that record's.

use std::sync::Arc;

use async_trait::async_trait;
use sandbox_model::{Record, SandboxId, limits};

use crate::cluster::{Claim, ClaimStatus, ClaimStore};
use crate::error::{Error, Result};

/// How many times a write to a claim is tried while other writes keep coming in between.
pub(crate) const WRITE_ATTEMPTS: usize = 3;
/// If a sandbox's environment variables take more bytes than this in total, its claim has none of them.
const MAX_VARIABLE_BYTES: usize = 32 << 10;

/// This node's side of the rules above. Each async method fails with [`Error::Moved`] if another node owns the sandbox.
#[async_trait]
pub(crate) trait Claims: Send + Sync {
    /// Whether another node can take a sandbox from this one.
    fn can_be_revoked(&self) -> bool;

    /// Fails at once if a renewal is sure to fail.
    fn check_renewable(&self) -> Result<()>;

    /// Claims a sandbox that is about to be listed.
    async fn claim_new(&self, record: &mut Record) -> Result<()>;

    /// Writes the claim with a new epoch, and gives `record` that epoch. After this, nothing in the repository counts
    /// as the sandbox's present state. Outside a cluster, this does nothing.
    async fn renew(&self, record: &mut Record) -> Result<()>;

    /// Returns what the cluster knows of the sandbox, or fails if another node has taken it. A
    /// missing claim is no error.
    async fn confirm(&self, id: &SandboxId) -> Result<ClaimStatus>;
}

/// For a node that is in no cluster, and so owns whatever it has.
pub(crate) struct SoleOwner;

#[async_trait]
impl Claims for SoleOwner {
    fn can_be_revoked(&self) -> bool {
        false
    }

    fn check_renewable(&self) -> Result<()> {
        Ok(())
    }

    async fn claim_new(&self, _: &mut Record) -> Result<()> {
        Ok(())
    }

    async fn renew(&self, _: &mut Record) -> Result<()> {
        Ok(())
    }

    async fn confirm(&self, _: &SandboxId) -> Result<ClaimStatus> {
        Ok(ClaimStatus::default())
    }
}

/// For a node in a cluster.
pub(crate) struct ClusterClaims {
    pub(crate) node_id: Arc<str>,
    pub(crate) store: Arc<dyn ClaimStore>,
}

impl ClusterClaims {
    /// Writes a claim with `epoch`, and if that succeeds, gives `record` the same epoch. Returns whether it did.
    async fn try_write(&self, record: &mut Record, seen: &ClaimStatus, epoch: u64) -> Result<bool> {
        let mut copy = Record { epoch, placement: None, ..record.clone() };
        if limits::bytes_in(&copy.env_vars) > MAX_VARIABLE_BYTES {
            // Without its variables, the sandbox must not be restored from this copy.
            copy.env_vars.clear();
            copy.restore_point = None;
            copy.named_restore_point = None;
        }
        let claim = Claim {
            node: self.node_id.to_string(),
            epoch,
            current_from: epoch,
            is_arriving: false,
            record: copy,
        };
        let is_written = self.store.write(record.id(), seen, Some(&claim)).await?;
        if is_written {
            record.epoch = epoch;
        }
        Ok(is_written)
    }
}

#[async_trait]
impl Claims for ClusterClaims {
    fn can_be_revoked(&self) -> bool {
        true
    }

    fn check_renewable(&self) -> Result<()> {
        self.store.check_writable()
    }

    async fn claim_new(&self, record: &mut Record) -> Result<()> {
        // A sandbox that was never lost has no claim yet, so one write without a read is enough.
        if record.sandbox.restores == 0
            && self.try_write(record, &ClaimStatus::default(), record.epoch + 1).await?
        {
            return Ok(());
        }
        self.renew(record).await
    }

    async fn renew(&self, record: &mut Record) -> Result<()> {
        self.check_renewable()?;
        for _ in 0..WRITE_ATTEMPTS {
            let seen = self.confirm(record.id()).await?;
            let claimed_epoch = seen.claim.as_ref().map_or(0, |claim| claim.epoch);
            if self.try_write(record, &seen, record.epoch.max(claimed_epoch) + 1).await? {
                return Ok(());
            }
        }
        Err(contended(record.id()))
    }

    async fn confirm(&self, id: &SandboxId) -> Result<ClaimStatus> {
        let seen = self.store.read(id).await?;
        if seen.is_foreign_to(&self.node_id) { Err(Error::Moved(id.clone())) } else { Ok(seen) }
    }
}

pub(crate) fn contended(id: &SandboxId) -> Error {
    Error::ClusterUnavailable(format!("the claim on sandbox {id} keeps changing"))
}
