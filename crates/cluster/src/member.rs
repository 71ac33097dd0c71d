//! A node's part in a cluster.
//!
//! It joins in three steps. It registers, after which no other node can take anything from it. It lets go
//! of what was taken before that. Only then does it say that it serves, and gateways send it requests.

mod entry;
mod front;
pub(crate) mod ledger;
mod receipts;
mod routes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::Router;
use orchestrator::{Cluster, Orchestrator, PeerSettings};
use tokio::time::{Instant, sleep, timeout};

use self::ledger::Ledger;
use crate::calls::QUICK;
use crate::error::{Error, Result};
use crate::etcd::Lease;
use crate::keys::{self, Registration};
use crate::options::Options;
use crate::{http, presence};

/// Mends what a failed write has left, such as the claim of a sandbox that never started.
const RECONCILE_INTERVAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

/// A node's part in a cluster. Clones are handles on the same.
#[derive(Clone)]
pub struct Member(Arc<Ledger>);

impl Member {
    /// Prepares to join, without asking anything of etcd. Every node and gateway must have the same `api_key`.
    pub fn new(options: &Options, api_key: &str) -> Result<Self> {
        Ok(Self(Arc::new(Ledger::new(options, api_key)?)))
    }

    /// What goes in the node's [`Config`](orchestrator::Config::cluster).
    pub fn cluster(&self) -> Arc<dyn Cluster> {
        self.0.clone()
    }

    /// What goes in its [`Config`](orchestrator::Config::peers), if it is to share its cache at `listen`.
    pub fn peers(&self, listen: SocketAddr) -> PeerSettings {
        PeerSettings::new(listen, self.0.calls.options.proof("peers"))
    }

    /// The node's `api`, which has `domain`, with the routes that the rest of the cluster calls. A request
    /// for a sandbox that is elsewhere is passed on.
    pub fn router(&self, node: &Orchestrator, api: Router, domain: &str) -> Router {
        front::router(Arc::clone(&self.0), node.clone(), api, domain.to_owned())
    }

    /// Keeps `node` in the cluster, and returns only if it can never be. Its router is reached at `url`.
    /// With none, it only looks after its claims, as while it stops.
    pub async fn run(&self, node: &Orchestrator, url: Option<&str>) -> Error {
        let url = match url.map(|url| http::base_url("a node's URL", url)).transpose() {
            Ok(url) => url,
            Err(error) => return error,
        };
        self.0.me.get_or_init(|| node.id().to_owned());
        let stay = async {
            loop {
                let lease = self.0.presence.begin().await;
                tokio::select! {
                    () = self.0.presence.hold(lease) => self.0.is_serving.store(false, Ordering::Relaxed),
                    error = self.attend(node, url.as_deref(), lease) => return error,
                }
            }
        };
        tokio::select! {
            never = self.0.calls.directory.follow(self.0.calls.options.lease) => match never {},
            error = stay => error,
        }
    }

    async fn attend(&self, node: &Orchestrator, url: Option<&str>, lease: Lease) -> Error {
        let mut registration = self.0.registration(url.unwrap_or_default());
        let mut logged = String::new();
        while let Err(error) = self.join(node, &registration, lease).await {
            match &error {
                Error::Settings(_) => return error,
                // It needs only its lease now, to let go of its claims.
                Error::Node(cause) if matches!(**cause, orchestrator::Error::ShuttingDown) => {
                    std::future::pending().await
                }
                _ => {}
            }
            if std::mem::replace(&mut logged, error.to_string()) != logged {
                tracing::warn!(%error, "cannot join the cluster yet");
            }
            sleep(RETRY).await;
        }
        if let Some(url) = url {
            tracing::info!(url, "joined the cluster as node {}", node.id());
        }
        let mut next_round = Instant::now() + RECONCILE_INTERVAL;
        loop {
            let is_serving = url.is_some();
            let is_ready = is_serving && node.is_ready();
            let takes_work = is_ready && !node.is_draining();
            let wanted = Registration { is_serving, is_ready, takes_work, ..registration.clone() };
            if wanted != registration && self.0.register(&wanted, lease).await.is_ok() {
                self.0.is_serving.store(true, Ordering::Relaxed);
                registration = wanted;
            }
            if Instant::now() >= next_round {
                if let Err(error) = node.reconcile().await {
                    tracing::warn!(error = error.with_causes(), "cannot go over the node's claims");
                }
                next_round = Instant::now() + RECONCILE_INTERVAL;
            }
            sleep(presence::RETRY).await;
        }
    }

    async fn join(
        &self,
        node: &Orchestrator,
        registration: &Registration,
        lease: Lease,
    ) -> Result<()> {
        let (ledger, repository) = (&self.0, node.repository_id().await?);
        // A node that has served is not put out by one that came in while it had no lease.
        let is_new = !registration.url.is_empty() && !ledger.has_joined.load(Ordering::Relaxed);
        let check = || async {
            ledger.check_format(&repository).await?;
            if is_new {
                ledger.check_credentials(node.id()).await?;
            }
            ledger.check_not_forgotten(node.id()).await
        };
        check().await?;
        ledger.register(registration, lease).await?;
        // What happened just before has been missed, and whatever happens from now on sees this node.
        check().await?;
        ledger.has_joined.store(true, Ordering::Relaxed);
        Ok(node.reconcile().await?)
    }

    /// Leaves, once [`run`](Self::run) has been dropped. If `node` is restarting, its sandboxes are left
    /// to it [for a while](Options::restart). Else other nodes take them now.
    pub async fn leave(&self, node: &Orchestrator, is_restarting: bool) {
        let (ledger, etcd, me) = (&self.0, &self.0.calls.etcd, node.id());
        let leave = async {
            let [owned, forfeit] = ledger.held_by(me).await?;
            let key = keys::node(me);
            let change = etcd.transaction().if_present(&key);
            let change = if owned.is_empty() && forfeit.is_empty() {
                change.delete(&key).delete(&keys::home(me))
            } else if is_restarting {
                let url =
                    ledger.calls.directory.members().homes.get(me).cloned().unwrap_or_default();
                let away = Registration { url, ..Registration::default() };
                change.put(&key, &away, Some(etcd.grant(ledger.calls.options.restart).await?))
            } else {
                change.delete(&key)
            };
            change.commit().await
        };
        if !matches!(timeout(QUICK, leave).await, Ok(Ok(_))) {
            tracing::warn!("cannot tell etcd that this node leaves; its lease will run out");
        }
    }
}
