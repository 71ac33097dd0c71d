//! AgentENV's HTTP API: E2B's routes, and the proxy to each sandbox.
//!
//! One listener serves both. A request that names a sandbox, by its host, a header or a signature,
//! goes to that sandbox. Any other is for the API, and needs the key unless it is `/health`.
//!
//! ```no_run
//! # async fn example(node: orchestrator::Orchestrator) -> std::io::Result<()> {
//! let router = api_e2b::router(node, api_e2b::Options::new("e2b_0123abcd"));
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:8000").await?, router).await
//! # }
//! ```

mod auth;
mod error;
mod extract;
mod list;
mod network;
mod paging;
mod present;
mod proxy;
mod sandboxes;
mod snapshots;

use std::sync::Arc;
use std::time::Duration;

use api_types::Choice;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use orchestrator::{OnTimeout, Orchestrator};

use crate::error::ApiError;

/// How the API presents itself.
#[non_exhaustive]
pub struct Options {
    /// What clients must send in `X-API-Key`.
    pub api_key: String,
    /// Under which a sandbox's port is `<port>-<id>.<domain>`. It may end in the API's own port.
    pub domain: String,
    /// What happens at the timeout of a sandbox whose creator did not say.
    pub on_timeout: OnTimeout,
    /// For how long such a sandbox is kept once paused, if not for ever.
    pub retention: Option<Duration>,
    /// Why the node has its engine, for `GET /node`.
    pub engine_reason: String,
    /// How the node exports disks and why, for `GET /node`.
    pub disk_export: Choice,
}

impl Options {
    /// Options with the domain `localhost`, under which sandboxes pause and are kept.
    pub fn new(api_key: impl Into<String>) -> Self {
        Self {
            api_key: api_key.into(),
            domain: "localhost".into(),
            on_timeout: OnTimeout::Pause,
            retention: None,
            engine_reason: String::new(),
            disk_export: Choice::default(),
        }
    }
}

struct Api {
    node: Orchestrator,
    options: Options,
}

type Shared = State<Arc<Api>>;

/// All routes, and the proxy.
pub fn router(node: Orchestrator, options: Options) -> Router {
    let api = Arc::new(Api { node, options });
    Router::new()
        .route("/sandboxes", post(sandboxes::create).get(list::running))
        .route("/v2/sandboxes", post(sandboxes::create).get(list::page))
        .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/resume", post(sandboxes::resume))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", put(network::replace))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{name}", delete(snapshots::delete))
        .route("/node", get(async |State(api): Shared| Json(api.describe_node())))
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(from_fn_with_state(Arc::clone(&api), auth::require_key))
        .route("/health", get(health).fallback(wrong_method))
        .layer(DefaultBodyLimit::max(extract::MAX_BODY))
        .layer(from_fn_with_state(Arc::clone(&api), proxy::divert))
        .with_state(api)
}

async fn health(State(api): Shared) -> Result<StatusCode, ApiError> {
    match api.node.is_ready() {
        true => Ok(StatusCode::NO_CONTENT),
        false => {
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the node is starting or stopping"))
        }
    }
}

async fn no_route(method: Method, uri: Uri) -> ApiError {
    ApiError::new(
        StatusCode::NOT_FOUND,
        format!("this server has no route {method} {}", uri.path()),
    )
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
