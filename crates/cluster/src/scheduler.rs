//! Says on which node a sandbox should start, and has the sandboxes of lost nodes taken over.
//!
//! Replicas do not know of each other, and none leads. Each asks every node for its load, and all that
//! one does may as well be done twice.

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
use crate::calls::{Calls, QUICK};
use crate::directory::Node;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::placement::Placer;
use crate::presence::{self, Presence};
use crate::protocol::{FindPeers, Place, Survey, path};
use crate::{gateway, http, keys};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

/// One replica of the scheduler. Clones are handles on the same.
#[derive(Clone)]
pub struct Scheduler(Arc<Shared>);

struct Shared {
    calls: Calls,
    presence: Presence,
    key: String,
    placer: Mutex<Placer>,
    needs: Needs,
    registry: Registry,
    placements: Counter,
    nodes: Gauge,
}

impl Scheduler {
    /// Prepares one, without asking anything of etcd.
    pub fn new(options: &Options) -> Result<Self> {
        let (calls, mut registry) = (Calls::new(options)?, Registry::with_prefix("aenv_scheduler"));
        let (placements, nodes) = (Counter::default(), Gauge::default());
        registry.register("placements", "Nodes that were chosen", placements.clone());
        registry.register("nodes", "Nodes that take work, and have reported", nodes.clone());
        Ok(Self(Arc::new(Shared {
            presence: Presence::new(calls.etcd.clone(), options.lease),
            key: format!("{}{:016x}", keys::SCHEDULERS, fastrand::u64(..)),
            placer: Placer::new(fastrand::Rng::new()).into(),
            needs: Needs::default(),
            calls,
            registry,
            placements,
            nodes,
        })))
    }

    /// `/health`, `/metrics`, and the routes that the rest of the cluster calls.
    pub fn router(&self) -> Router {
        Router::new()
            .route(&path::<Place>(), post(place))
            .route(&path::<FindPeers>(), post(find_peers))
            .route_layer(from_fn_with_state(Arc::clone(&self.0), require_token))
            .route("/health", get(health))
            .route("/metrics", get(metrics))
            .fallback(async || {
                Error::refused(StatusCode::NOT_FOUND, "this is a scheduler: clients use a gateway")
            })
            .with_state(Arc::clone(&self.0))
    }

    /// Does its work, and returns only if it never can. Its router is reached at `url`.
    pub async fn run(&self, url: &str) -> Error {
        let (shared, url) = match http::base_url("a scheduler's URL", url) {
            Ok(url) => (&self.0, url),
            Err(error) => return error,
        };
        let never = tokio::select! {
            never = shared.calls.directory.follow(SURVEY_INTERVAL) => never,
            never = shared.stay(&url) => never,
            never = shared.survey() => never,
            never = sweep::sweep(&shared.calls) => never,
        };
        match never {}
    }

    /// Has nobody ask it any more, once [`run`](Self::run) has been dropped.
    pub async fn leave(&self) {
        // Else its lease runs out.
        let _ = timeout(QUICK, self.0.calls.etcd.transaction().delete(&self.0.key).commit()).await;
    }
}

impl Shared {
    fn placer(&self) -> MutexGuard<'_, Placer> {
        self.placer.lock().expect("not poisoned")
    }

    async fn stay(&self, url: &str) -> Infallible {
        loop {
            let lease = self.presence.begin().await;
            match self.calls.etcd.transaction().put(&self.key, &url, Some(lease)).commit().await {
                Ok(_) => self.presence.hold(lease).await,
                Err(_) => sleep(presence::RETRY).await,
            }
        }
    }

    async fn survey(&self) -> Infallible {
        // The digest of each node's inventory. A node is here exactly while the placer has it.
        let mut known: HashMap<String, u64> = HashMap::new();
        let mut changes = self.calls.directory.changes();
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
            let _ = timeout(SURVEY_INTERVAL, changes.changed()).await;
        }
    }

    /// Gives the node's id and its digest, if it answers.
    async fn ask(&self, node: &Node, known: Option<u64>) -> Option<(String, u64)> {
        let mark = self.placer().mark();
        match self.calls.ask_quickly(node.url(), &Survey { known }).await {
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
    shared.calls.require_token(request.headers_mut())?;
    Ok(next.run(request).await)
}

async fn place(State(shared): Scheduling, Json(call): Json<Place>) -> Json<Option<String>> {
    let need = shared.needs.of(&shared.calls, call.wanted).await;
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
    shared.calls.directory.check()?;
    let is_listed = shared
        .calls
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
