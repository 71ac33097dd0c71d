//! The cluster as the orchestrator sees it: claims in etcd, which say which node owns each sandbox, and calls to
//! the other nodes.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use futures_util::future::join_all;
use orchestrator::{
    Child, Claim, ClaimStatus, ClaimStore, Committed, Holdings, Layer, Need, Offer, OtherNodes,
    PeerLocator, Receipt, ReceiptStore, Sandbox, SandboxId,
};

use super::receipts::Receipts;
use crate::client::ClusterClient;
use crate::error::{Error, Result};
use crate::etcd::Lease;
use crate::keys::{self, Registration};
use crate::lease_keeper::LeaseKeeper;
use crate::options::Options;
use crate::protocol::{Call, ChooseNode, FindPeers, FindReader, HasLiving, Lend, LendCopy, Wanted};

pub(crate) struct EtcdCluster {
    pub(crate) client: ClusterClient,
    pub(crate) lease_keeper: LeaseKeeper,
    /// The node's id. It is set when `Member::run` starts.
    pub(crate) me: OnceLock<String>,
    /// Whether the node has dropped every sandbox that was revoked from it before its present lease.
    pub(super) is_serving: AtomicBool,
    pub(super) has_joined: AtomicBool,
    pub(super) credentials: String,
    incarnation: u64,
    receipts: Receipts,
}

impl EtcdCluster {
    pub(crate) fn new(options: &Options, api_key: &str) -> Result<Self> {
        let client = ClusterClient::new(options)?;
        Ok(Self {
            lease_keeper: LeaseKeeper::new(client.etcd.clone(), options.lease),
            me: OnceLock::new(),
            is_serving: AtomicBool::new(false),
            has_joined: AtomicBool::new(false),
            credentials: options.credentials(api_key),
            incarnation: fastrand::u64(1..),
            receipts: Receipts::new(client.etcd.clone(), options.keep_receipts),
            client,
        })
    }

    fn me(&self) -> Result<&str> {
        let early = || Error::Unavailable("this node has not joined its cluster yet".into());
        self.me.get().map(String::as_str).ok_or_else(early)
    }

    /// Returns this node's initial registration, which marks it as not serving yet.
    pub(crate) fn registration(&self, url: &str) -> Registration {
        Registration {
            url: url.to_owned(),
            incarnation: self.incarnation,
            credentials: (!url.is_empty()).then(|| self.credentials.clone()),
            image_key: self.client.options.image_key.clone(),
            ..Registration::default()
        }
    }

    pub(crate) async fn register(&self, registration: &Registration, lease: Lease) -> Result<()> {
        let me = self.me()?;
        let change = self.client.etcd.transaction();
        let mut change = change.put(&keys::node(me), registration, Some(lease));
        if !registration.url.is_empty() {
            change = change.put(&keys::home(me), &registration.url, None);
        }
        change.commit().await.map(drop)
    }

    /// Lists the sandboxes that `node` owns, and those that were revoked from it.
    pub(super) async fn held_by(&self, node: &str) -> Result<Holdings> {
        let etcd = &self.client.etcd;
        Ok(Holdings {
            owned: etcd.names(&keys::owned(node, "")).await?,
            revoked: etcd.names(&keys::revoked(node, "")).await?,
        })
    }

    async fn ask<C: Call>(&self, node: &str, call: &C) -> orchestrator::Result<C::Answer> {
        let node = self.client.node(node)?;
        Ok(self.client.ask(&node, call).await?)
    }
}

impl std::fmt::Debug for EtcdCluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EtcdCluster")
            .field("etcd", &self.client.options.etcd)
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl ClaimStore for EtcdCluster {
    fn check_writable(&self) -> orchestrator::Result<()> {
        Ok(self.lease_keeper.check()?)
    }

    async fn read(&self, sandbox: &str) -> orchestrator::Result<ClaimStatus> {
        let etcd = &self.client.etcd;
        let me = self.me()?;
        let mut seen = ClaimStatus::default();
        let [claim, revocation] =
            etcd.get_both([&keys::claim(sandbox), &keys::revoked(me, sandbox)]).await?;
        seen.is_revoked = revocation.is_some();
        if let Some(entry) = claim {
            let claim: Claim = entry.parse()?;
            seen.is_orphan =
                claim.node() != me && etcd.get(&keys::node(claim.node())).await?.is_none();
            seen.claim = Some(claim);
            seen.revision = entry.revision;
        }
        Ok(seen)
    }

    async fn write(
        &self,
        sandbox: &str,
        seen: &ClaimStatus,
        claim: Option<&Claim>,
    ) -> orchestrator::Result<bool> {
        let me = self.me()?;
        let key = keys::claim(sandbox);
        let mut change = self.client.etcd.transaction().if_revision(&key, seen.revision);
        if let Some(other) = seen.claim.as_ref().map(Claim::node).filter(|node| *node != me) {
            change = change.delete(&keys::owned(other, sandbox)).put(
                &keys::revoked(other, sandbox),
                &(),
                None,
            );
            if seen.is_orphan {
                self.lease_keeper.await_steady().await?;
                change = change.if_absent(&keys::node(other));
            }
        }
        let change = match claim {
            Some(claim) => change
                .if_present(&keys::node(me))
                .if_absent(&keys::revoked(me, sandbox))
                .put(&key, claim, None)
                .put(&keys::owned(me, sandbox), &(), None),
            None => change.delete(&key).delete(&keys::owned(me, sandbox)),
        };
        Ok(change.commit().await?)
    }

    async fn acknowledge_revocation(&self, sandbox: &str) -> orchestrator::Result<()> {
        let change = self.client.etcd.transaction().delete(&keys::revoked(self.me()?, sandbox));
        Ok(change.commit().await.map(drop)?)
    }

    async fn holdings(&self) -> orchestrator::Result<Holdings> {
        Ok(self.held_by(self.me()?).await?)
    }

    async fn forget_node(&self, node: &str) -> orchestrator::Result<bool> {
        let change = self.client.etcd.transaction();
        let change = change.if_absent(&keys::node(node)).if_none(&keys::owned(node, ""));
        let change = change.put(&keys::forgotten(node), &(), None).delete(&keys::home(node));
        Ok(change.delete_all(&keys::revoked(node, "")).commit().await?)
    }
}

#[async_trait]
impl OtherNodes for EtcdCluster {
    fn check_in_cluster(&self) -> orchestrator::Result<()> {
        Ok(())
    }

    async fn choose(&self, need: &Need, tried: &[String]) -> orchestrator::Result<Option<String>> {
        let tried = [tried, &[self.me()?.to_owned()]].concat();
        let place = ChooseNode { wanted: Wanted::Known(need.clone()), tried };
        Ok(self.client.place(&place).await.map(|node| node.id.clone()))
    }

    async fn offer(&self, node: &str, offer: &Offer) -> orchestrator::Result<()> {
        self.ask(node, offer).await
    }

    async fn start_child(&self, node: &str, child: &Child) -> orchestrator::Result<Sandbox> {
        match self.client.ask(&*self.client.node(node)?, child).await {
            Err(error @ Error::Broken { .. }) => {
                Err(orchestrator::Error::Unanswered(error.to_string()))
            }
            outcome => Ok(outcome?),
        }
    }

    async fn borrow_disk(&self, node: &str, sandbox: &str) -> orchestrator::Result<Committed> {
        self.ask(node, &Lend { sandbox: sandbox.to_owned() }).await
    }

    async fn borrow_copy(
        &self,
        node: &str,
        sandbox: &str,
        which: &orchestrator::WhichCopy,
    ) -> orchestrator::Result<Option<Committed>> {
        self.ask(node, &LendCopy { sandbox: sandbox.to_owned(), which: which.clone() }).await
    }

    async fn has_living(&self, node: &str, sandbox: &str) -> orchestrator::Result<bool> {
        if self.client.etcd.get(&keys::node(node)).await?.is_none() {
            return Ok(false);
        }
        self.ask(node, &HasLiving { sandbox: sandbox.to_owned() }).await
    }

    async fn find_reader(&self, volume: &str) -> Option<SandboxId> {
        let me = self.me().ok()?;
        let call = FindReader { volume: volume.to_owned() };
        let members = self.client.directory.members();
        let others = Vec::from_iter(members.serving().filter(|node| node.id != me));
        let asked =
            Vec::from_iter(others.iter().map(|it| self.client.ask_quickly(it.url(), &call)));
        join_all(asked).await.into_iter().find_map(|answer| answer.ok()?)
    }
}

#[async_trait]
impl PeerLocator for EtcdCluster {
    async fn peers(&self, layers: &[Layer]) -> Vec<Vec<String>> {
        let Ok(me) = self.me() else { return Vec::new() };
        let call = FindPeers {
            layers: layers.iter().map(|layer| layer.key).collect(),
            except: me.to_owned(),
        };
        // Without a scheduler's answer, the layers are read from the repository.
        self.client.ask_a_scheduler(&call).await.unwrap_or_default()
    }
}

#[async_trait]
impl ReceiptStore for EtcdCluster {
    async fn get_or_insert(
        &self,
        key: &str,
        digest: &str,
    ) -> orchestrator::Result<Option<Receipt>> {
        self.lease_keeper.check()?;
        Ok(self.receipts.claim(key, digest, self.me()?, self.incarnation).await?)
    }

    fn may_wait(&self) -> bool {
        true
    }

    async fn complete(&self, key: &str, outcome: Option<String>) -> orchestrator::Result<()> {
        Ok(self.receipts.complete(key, outcome).await?)
    }
}
