//! Chooses the node on which a sandbox starts, and has other nodes take over the sandboxes of lost nodes.
//!
//! Replicas of the scheduler do not know of each other, and there is no leader. Each replica polls every node
//! for its load, and everything that a replica does is safe to do twice.

mod needs;
mod sweep;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::join_all;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::time::{sleep, timeout};

use self::needs::Needs;
use crate::client::{ClusterClient, QUICK_CALL_TIMEOUT};
use crate::directory::Node;
use crate::error::{Error, Result};
use crate::lease_keeper::{self, LeaseKeeper};
use crate::options::Options;
use crate::placement::Placer;
use crate::protocol::{AskForReport, ChooseNode, FindPeers, path};
use crate::{gateway, http, keys};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// One replica of the scheduler. Clones share the same state.
#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    client: ClusterClient,
    lease_keeper: LeaseKeeper,
    key: String,
    placer: Mutex<Placer>,
    needs: Needs,
    registry: Registry,
    placements: Counter,
    nodes: Gauge,
}

impl Scheduler {
    /// Creates a scheduler, without contacting etcd.
    pub fn new(options: &Options) -> Result<Self> {
        let client = ClusterClient::new(options)?;
        let mut registry = Registry::with_prefix("aenv_scheduler");
        let placements = Counter::default();
        let nodes = Gauge::default();
        registry.register("placements", "Nodes that were chosen", placements.clone());
        registry.register("nodes", "Nodes that take work, and have reported", nodes.clone());
        Ok(Self(Arc::new(Shared {
            lease_keeper: LeaseKeeper::new(client.etcd.clone(), options.lease),
            key: format!("{}{:016x}", keys::SCHEDULERS, fastrand::u64(..)),
            placer: Placer::new(fastrand::Rng::new()).into(),
            needs: Needs::default(),
            client,
            registry,
            placements,
            nodes,
        })))
    }

    /// Returns a router for `/health`, `/metrics`, and the routes that the rest of the cluster calls.
    pub fn router(&self) -> Router {
        Router::new()
            .route(&path::<ChooseNode>(), post(place))
            .route(&path::<FindPeers>(), post(find_peers))
            .route_layer(from_fn_with_state(Arc::clone(&self.0), require_token))
            .route("/health", get(health))
            .route("/metrics", get(metrics))
            .fallback(async || {
                Error::refused(StatusCode::NOT_FOUND, "this is a scheduler: clients use a gateway")
            })
            .with_state(Arc::clone(&self.0))
    }

    /// Runs the scheduler. `url` is where the others reach its router. Returns only if that URL is invalid.
    pub async fn run(&self, url: &str) -> Error {
        let (shared, url) = match http::base_url("a scheduler's URL", url) {
            Ok(url) => (&self.0, url),
            Err(error) => return error,
        };
        let never = tokio::select! {
            never = shared.client.directory.follow(POLL_INTERVAL) => never,
            never = shared.keep_registered(&url) => never,
            never = shared.poll_nodes() => never,
            never = sweep::sweep(&shared.client) => never,
        };
        match never {}
    }

    /// Removes the scheduler from the cluster, so that nobody calls it any more. Call it after dropping the
    /// future of [`run`](Self::run).
    pub async fn leave(&self) {
        // If this fails, the key is deleted anyway when its lease expires.
        let _ = timeout(
            QUICK_CALL_TIMEOUT,
            self.0.client.etcd.transaction().delete(&self.0.key).commit(),
        )
        .await;
    }
}

impl Shared {
    fn placer(&self) -> MutexGuard<'_, Placer> {
        self.placer.lock().expect("not poisoned")
    }

    async fn keep_registered(&self, url: &str) -> Infallible {
        loop {
            let lease = self.lease_keeper.begin().await;
            match self.client.etcd.transaction().put(&self.key, &url, Some(lease)).commit().await {
                Ok(_) => self.lease_keeper.hold(lease).await,
                Err(_) => sleep(lease_keeper::RETRY).await,
            }
        }
    }

    async fn poll_nodes(&self) -> Infallible {
        // The digest of each node's inventory. This map always has the same nodes as the placer.
        let mut known: HashMap<String, u64> = HashMap::new();
        let mut changes = self.client.directory.changes();
        loop {
            let members = changes.borrow_and_update().clone();
            let nodes =
                Vec::from_iter(members.serving().filter(|node| node.registration.takes_work));
            let reports = Vec::from_iter(
                nodes.iter().map(|node| self.ask(node, known.get(&node.id).copied())),
            );
            let reported: HashMap<_, _> = join_all(reports).await.into_iter().flatten().collect();
            for id in known.keys().filter(|id| !reported.contains_key(*id)) {
                self.placer().remove(id);
            }
            known = reported;
            let _ = timeout(POLL_INTERVAL, changes.changed()).await;
        }
    }

    /// Asks a node for its report, and passes that to the placer. Returns the node's id and the digest of its
    /// inventory, or `None` if the call fails.
    async fn ask(&self, node: &Node, known: Option<u64>) -> Option<(String, u64)> {
        let mark = self.placer().mark();
        match self.client.ask_quickly(node.url(), &AskForReport { known }).await {
            Ok(report) => {
                self.placer().report(&node.id, mark, report.load, report.inventory);
                Some((node.id.clone(), report.digest))
            }
            Err(error) => {
                if known.is_some() || matches!(error, Error::Refused(_)) {
                    tracing::warn!(node = node.id, %error, "a node does not report");
                }
                None
            }
        }
    }
}

type Scheduling = State<Arc<Shared>>;

async fn require_token(
    State(shared): Scheduling,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    shared.client.require_token(request.headers_mut())?;
    Ok(next.run(request).await)
}

async fn place(State(shared): Scheduling, Json(call): Json<ChooseNode>) -> Json<Option<String>> {
    let need = shared.needs.of(&shared.client, call.wanted).await;
    let chosen = shared.placer().place(&need, &call.tried);
    shared.placements.inc_by(chosen.is_some().into());
    Json(chosen)
}

async fn find_peers(
    State(shared): Scheduling,
    Json(call): Json<FindPeers>,
) -> Json<Vec<Vec<String>>> {
    let mut placer = shared.placer();
    Json(call.layers.into_iter().map(|key| placer.peers(key, &call.except)).collect())
}

async fn health(State(shared): Scheduling) -> Result<StatusCode> {
    shared.client.directory.check()?;
    let is_listed = shared
        .client
        .directory
        .members()
        .schedulers
        .contains_key(&shared.key[keys::SCHEDULERS.len()..]);
    is_listed
        .then_some(StatusCode::NO_CONTENT)
        .ok_or_else(|| Error::Unavailable("it is joining its cluster".into()))
}

async fn metrics(State(shared): Scheduling) -> Response {
    shared.nodes.set(shared.placer().len().try_into().unwrap_or(i64::MAX));
    gateway::observe::expose(&shared.registry)
}
