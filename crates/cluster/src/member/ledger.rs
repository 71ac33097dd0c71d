//! The cluster as the orchestrator sees it: claims in etcd, and calls to the other nodes.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use orchestrator::{
    Child, Claim, Cluster, Committed, Layer, Need, Offer, Receipt, Sandbox, Standing,
};

use super::receipts::Receipts;
use crate::calls::Calls;
use crate::error::{Error, Result};
use crate::etcd::Lease;
use crate::keys::{self, Registration};
use crate::options::Options;
use crate::presence::Presence;
use crate::protocol::{Call, FindPeers, Lend, Place, Wanted};

pub(crate) struct Ledger {
    pub(crate) calls: Calls,
    pub(crate) presence: Presence,
    /// The node's id, once it is open.
    pub(crate) me: OnceLock<String>,
    /// Whether it has let go of all that was taken from it before its present lease.
    pub(super) is_serving: AtomicBool,
    pub(super) has_joined: AtomicBool,
    pub(super) credentials: String,
    incarnation: u64,
    receipts: Receipts,
}

impl Ledger {
    pub(crate) fn new(options: &Options, api_key: &str) -> Result<Self> {
        let calls = Calls::new(options)?;
        Ok(Self {
            presence: Presence::new(calls.etcd.clone(), options.lease),
            me: OnceLock::new(),
            is_serving: AtomicBool::new(false),
            has_joined: AtomicBool::new(false),
            credentials: options.credentials(api_key),
            incarnation: fastrand::u64(1..),
            receipts: Receipts::new(calls.etcd.clone(), options.keep_receipts),
            calls,
        })
    }

    fn me(&self) -> Result<&str> {
        let early = || Error::Unavailable("this node has not joined its cluster yet".into());
        self.me.get().map(String::as_str).ok_or_else(early)
    }

    /// Of a node that does not serve yet.
    pub(crate) fn registration(&self, url: &str) -> Registration {
        Registration {
            url: url.to_owned(),
            incarnation: self.incarnation,
            credentials: (!url.is_empty()).then(|| self.credentials.clone()),
            ..Registration::default()
        }
    }

    pub(crate) async fn register(&self, registration: &Registration, lease: Lease) -> Result<()> {
        let (me, change) = (self.me()?, self.calls.etcd.transaction());
        let mut change = change.put(&keys::node(me), registration, Some(lease));
        if !registration.url.is_empty() {
            change = change.put(&keys::home(me), &registration.url, None);
        }
        change.commit().await.map(drop)
    }

    /// What a node owns, and what is forfeit for it.
    pub(super) async fn held_by(&self, node: &str) -> Result<[Vec<String>; 2]> {
        let etcd = &self.calls.etcd;
        Ok([etcd.names(&keys::owned(node, "")).await?, etcd.names(&keys::forfeit(node, "")).await?])
    }

    async fn ask<C: Call>(&self, node: &str, call: &C) -> orchestrator::Result<C::Answer> {
        let node = self.calls.node(node)?;
        Ok(self.calls.ask(&node, call).await?)
    }
}

impl std::fmt::Debug for Ledger {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ledger").field("etcd", &self.calls.options.etcd).finish_non_exhaustive()
    }
}

#[async_trait]
impl Cluster for Ledger {
    fn check(&self) -> orchestrator::Result<()> {
        Ok(self.presence.check()?)
    }

    async fn read(&self, sandbox: &str) -> orchestrator::Result<Standing> {
        let (etcd, me, mut seen) = (&self.calls.etcd, self.me()?, Standing::default());
        let [claim, forfeit] =
            etcd.get_both([&keys::claim(sandbox), &keys::forfeit(me, sandbox)]).await?;
        seen.is_forfeit = forfeit.is_some();
        if let Some(entry) = claim {
            let claim: Claim = entry.parse()?;
            seen.is_orphan =
                claim.node() != me && etcd.get(&keys::node(claim.node())).await?.is_none();
            (seen.claim, seen.revision) = (Some(claim), entry.revision);
        }
        Ok(seen)
    }

    async fn write(
        &self,
        sandbox: &str,
        seen: &Standing,
        claim: Option<&Claim>,
    ) -> orchestrator::Result<bool> {
        let (me, key) = (self.me()?, keys::claim(sandbox));
        let mut change = self.calls.etcd.transaction().if_revision(&key, seen.revision);
        if let Some(other) = seen.claim.as_ref().map(Claim::node).filter(|node| *node != me) {
            change = change.delete(&keys::owned(other, sandbox)).put(
                &keys::forfeit(other, sandbox),
                &(),
                None,
            );
            if seen.is_orphan {
                self.presence.await_steady().await?;
                change = change.if_absent(&keys::node(other));
            }
        }
        let change = match claim {
            Some(claim) => change
                .if_present(&keys::node(me))
                .if_absent(&keys::forfeit(me, sandbox))
                .put(&key, claim, None)
                .put(&keys::owned(me, sandbox), &(), None),
            None => change.delete(&key).delete(&keys::owned(me, sandbox)),
        };
        Ok(change.commit().await?)
    }

    async fn acknowledge(&self, sandbox: &str) -> orchestrator::Result<()> {
        let change = self.calls.etcd.transaction().delete(&keys::forfeit(self.me()?, sandbox));
        Ok(change.commit().await.map(drop)?)
    }

    async fn holdings(&self) -> orchestrator::Result<[Vec<String>; 2]> {
        Ok(self.held_by(self.me()?).await?)
    }

    async fn forget(&self, node: &str) -> orchestrator::Result<bool> {
        let change = self.calls.etcd.transaction();
        let change = change.if_absent(&keys::node(node)).if_none(&keys::owned(node, ""));
        let change = change.put(&keys::forgotten(node), &(), None).delete(&keys::home(node));
        Ok(change.delete_all(&keys::forfeit(node, "")).commit().await?)
    }

    async fn place(&self, need: &Need, tried: &[String]) -> orchestrator::Result<Option<String>> {
        let tried = [tried, &[self.me()?.to_owned()]].concat();
        let place = Place { wanted: Wanted::Known(need.clone()), tried };
        Ok(self.calls.place(&place).await.map(|node| node.id.clone()))
    }

    async fn offer(&self, node: &str, offer: &Offer) -> orchestrator::Result<()> {
        self.ask(node, offer).await
    }

    async fn send(&self, node: &str, child: &Child) -> orchestrator::Result<Sandbox> {
        match self.calls.ask(&*self.calls.node(node)?, child).await {
            Err(error @ Error::Broken { .. }) => {
                Err(orchestrator::Error::Unanswered(error.to_string()))
            }
            outcome => Ok(outcome?),
        }
    }

    async fn borrow(&self, node: &str, sandbox: &str) -> orchestrator::Result<Committed> {
        self.ask(node, &Lend { sandbox: sandbox.to_owned() }).await
    }

    async fn peers(&self, layers: &[Layer]) -> orchestrator::Result<Vec<Vec<String>>> {
        let layers = layers.iter().map(|layer| layer.key).collect();
        let call = FindPeers { layers, except: self.me()?.to_owned() };
        Ok(self.calls.ask_a_scheduler(&call).await?)
    }

    async fn claim_key(&self, key: &str, digest: &str) -> orchestrator::Result<Option<Receipt>> {
        self.presence.check()?;
        Ok(self.receipts.claim(key, digest, self.me()?, self.incarnation).await?)
    }

    async fn settle_key(&self, key: &str, outcome: Option<String>) -> orchestrator::Result<()> {
        Ok(self.receipts.settle(key, outcome).await?)
    }
}
