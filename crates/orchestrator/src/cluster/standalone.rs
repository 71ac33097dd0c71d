//! Stand-ins for a cluster's services, for a node that is in no cluster.

use async_trait::async_trait;
use node_store::{LocalReceipts, Receipt};
use sandbox_model::{Sandbox, SandboxId, WhichCopy};
use snapshot_repo::Committed;

use super::{
    Child, Claim, ClaimStatus, ClaimStore, Holdings, Need, Offer, OtherNodes, ReceiptStore,
};
use crate::error::{Error, Result};

/// A cluster with no claims and no other nodes.
pub(crate) struct Standalone;

fn not_in_cluster() -> Error {
    Error::Invalid("this server is not in a cluster".into())
}

#[async_trait]
impl ClaimStore for Standalone {
    fn check_writable(&self) -> Result<()> {
        Err(not_in_cluster())
    }

    async fn read(&self, _: &str) -> Result<ClaimStatus> {
        Ok(ClaimStatus::default())
    }

    async fn write(&self, _: &str, _: &ClaimStatus, _: Option<&Claim>) -> Result<bool> {
        Err(not_in_cluster())
    }

    async fn acknowledge_revocation(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn holdings(&self) -> Result<Holdings> {
        Err(not_in_cluster())
    }

    async fn forget_node(&self, _: &str) -> Result<bool> {
        Ok(true)
    }
}

#[async_trait]
impl OtherNodes for Standalone {
    fn check_in_cluster(&self) -> Result<()> {
        Err(not_in_cluster())
    }

    async fn choose(&self, _: &Need, _: &[String]) -> Result<Option<String>> {
        Ok(None)
    }

    async fn offer(&self, _: &str, _: &Offer) -> Result<()> {
        Err(not_in_cluster())
    }

    async fn start_child(&self, _: &str, _: &Child) -> Result<Sandbox> {
        Err(not_in_cluster())
    }

    async fn borrow_disk(&self, _: &str, _: &str) -> Result<Committed> {
        Err(not_in_cluster())
    }

    async fn borrow_copy(&self, _: &str, _: &str, _: &WhichCopy) -> Result<Option<Committed>> {
        Err(not_in_cluster())
    }

    async fn has_living(&self, _: &str, _: &str) -> Result<bool> {
        Err(not_in_cluster())
    }

    async fn find_reader(&self, _: &str) -> Option<SandboxId> {
        None
    }
}

#[async_trait]
impl ReceiptStore for LocalReceipts {
    async fn get_or_insert(&self, key: &str, digest: &str) -> Result<Option<Receipt>> {
        Ok(Self::get_or_insert(self, key.to_owned(), digest.to_owned()).await?)
    }

    fn may_wait(&self) -> bool {
        false
    }

    async fn complete(&self, key: &str, outcome: Option<String>) -> Result<()> {
        Ok(Self::complete(self, key.to_owned(), outcome).await?)
    }
}
