//! AgentENV's HTTP API: E2B's routes, and the proxy to each sandbox.
//!
//! One listener serves both. A request with an `E2b-Sandbox-Id` header goes to that sandbox, whose
//! envd checks its own token. Any other is for the API, and needs the key unless it is `/health`.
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
mod paging;
mod present;
mod proxy;
mod sandboxes;
mod snapshots;

use std::sync::Arc;

use api_types::Choice;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use orchestrator::Orchestrator;

use crate::error::ApiError;

/// How the API presents itself.
#[non_exhaustive]
pub struct Options {
    /// What clients must send in `X-API-Key`.
    pub api_key: String,
    /// The domain of each sandbox. An SDK that is given none would send its traffic to E2B's cloud.
    pub domain: String,
    /// Why the node has its engine, for `GET /node`.
    pub engine_reason: String,
    /// How the node exports disks and why, for `GET /node`.
    pub disk_export: Choice,
}

impl Options {
    /// Options with the domain `localhost`.
    pub fn new(api_key: impl Into<String>) -> Self {
        let (engine_reason, disk_export) = Default::default();
        Self { api_key: api_key.into(), domain: "localhost".into(), engine_reason, disk_export }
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
