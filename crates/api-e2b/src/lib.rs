//! AgentENV's HTTP API: E2B's routes, and the proxy to each sandbox.
//!
//! One listener serves both. A request that names a sandbox, by its host, a header or a signature,
//! goes to that sandbox. Any other is for the API, and needs the key unless it is for `/health`,
//! `/metrics` or `/openapi.json`, or is a signed upload.
//!
//! Behind TLS, give each request the extension `Scheme::HTTPS` or the header `X-Forwarded-Proto`.
//! A route that refuses a request leaves its body unread. Unless the server reads the rest, as
//! `aenv-server` does, a client that is still uploading may get a reset in place of the refusal.
//!
//! ```no_run
//! # async fn example(node: orchestrator::Orchestrator) -> std::io::Result<()> {
//! let router = api_e2b::router(node, api_e2b::Options::new("e2b_0123abcd"));
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:8000").await?, router).await
//! # }
//! ```

mod auth;
mod builds;
mod cleanup;
mod endings;
mod error;
mod extract;
#[doc(hidden)]
pub mod gateway;
mod idempotency;
mod images;
mod interpret;
mod list;
mod logs;
mod network;
mod node;
mod nodes;
mod observe;
mod openapi;
mod paging;
mod present;
mod proxy;
mod recipe;
mod routes;
mod sandboxes;
mod snapshots;
mod state;
mod templates;
mod uploads;
mod usage;

use std::sync::Arc;
use std::time::Duration;

use api_types::Choice;
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::middleware::from_fn_with_state;
use orchestrator::{OnTimeout, Orchestrator};

pub use crate::openapi::openapi;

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
    /// After how long with nothing to do such a sandbox is paused until its next request, if ever.
    pub idle_timeout: Option<Duration>,
    /// The key of metadata under which a create that names no template may name a pulled image.
    pub image_key: Option<String>,
    /// The most requests that the proxy has open to one sandbox at a time.
    pub max_connections_per_sandbox: usize,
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
            idle_timeout: None,
            image_key: None,
            max_connections_per_sandbox: 2048,
            engine_reason: String::new(),
            disk_export: Choice::default(),
        }
    }
}

struct Api {
    node: Orchestrator,
    options: Options,
    proxy: proxy::Proxy,
    metrics: observe::Metrics,
}

type Shared = State<Arc<Api>>;

/// All routes, and the proxy.
pub fn router(node: Orchestrator, options: Options) -> Router {
    let api = Arc::new(Api {
        node,
        options,
        proxy: proxy::Proxy::new(),
        metrics: observe::Metrics::new(),
    });
    let keyed = Router::from(routes::keyed())
        .method_not_allowed_fallback(routes::wrong_method)
        .fallback(routes::unknown)
        .layer(from_fn_with_state(Arc::clone(&api), auth::require_key));
    Router::from(routes::open())
        .method_not_allowed_fallback(routes::wrong_method)
        .merge(keyed)
        .layer(DefaultBodyLimit::max(extract::MAX_BODY))
        .layer(from_fn_with_state(Arc::clone(&api), proxy::divert))
        .layer(from_fn_with_state(Arc::clone(&api), observe::observe))
        .with_state(api)
}
