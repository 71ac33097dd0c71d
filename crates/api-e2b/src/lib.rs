//! AgentENV's HTTP API: E2B's routes, and the proxy to each sandbox.
//!
//! One listener serves both. A request that identifies a sandbox, by its host name, a header or a signature,
//! is proxied to that sandbox. Any other request is for the API. It needs the API key, unless it is for
//! `/health`, `/metrics` or `/openapi.json`, is a signed upload, or has a volume's token.
//!
//! When serving behind TLS, give each request the extension `Scheme::HTTPS` or the header `X-Forwarded-Proto`.
//! Otherwise the upload URLs that the API returns begin with `http://`.
//!
//! A route that refuses a request leaves the request's body unread. Unless the server reads the rest, as
//! `aenv-server` does, a client that is still uploading may get a connection reset instead of the refusal.
//!
//! ```no_run
//! # async fn example(node: orchestrator::Orchestrator) -> std::io::Result<()> {
//! let router = api_e2b::router(node, api_e2b::Options::new("e2b_0123abcd"));
//! axum::serve(tokio::net::TcpListener::bind("127.0.0.1:8000").await?, router).await
//! # }
//! ```

// The routes. Each handler has a description beside it. The router, the OpenAPI document and a gateway's
// routing are all derived from those descriptions.
mod handlers;
mod openapi;
mod route;

// Conversions between the API's types and the node's.
mod convert;

// The proxy for requests to a sandbox's own ports.
mod proxy;

// What every route uses.
mod auth;
mod error;
mod extract;
mod idempotency;
mod observe;
mod options;
mod paging;
mod state;

#[doc(hidden)]
pub mod gateway;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use orchestrator::Orchestrator;

use crate::auth::Access;
use crate::observe::Metrics;
pub use crate::openapi::openapi;
pub use crate::options::Options;
use crate::proxy::Proxy;
use crate::state::Api;

/// Returns a router with all routes, and the proxy.
pub fn router(node: Orchestrator, options: Options) -> Router {
    let options = Arc::new(options);
    let proxy = Arc::new(Proxy::new(node.clone(), Arc::clone(&options)));
    let metrics = Arc::new(Metrics::new(proxy.connections()));

    // A request that matches no route needs the API key too, so that an unauthenticated caller learns nothing
    // from the response.
    let with_key = Router::from(handlers::router(Access::needs_key))
        .method_not_allowed_fallback(handlers::wrong_method)
        .fallback(handlers::unknown_route)
        .layer(from_fn_with_state(Arc::clone(&options), auth::require_key));
    let domain = options.domain.clone();
    let router = Router::from(handlers::router(|access| !access.needs_key()))
        .method_not_allowed_fallback(handlers::wrong_method)
        .merge(with_key)
        .layer(DefaultBodyLimit::max(extract::MAX_BODY))
        .layer(from_fn_with_state(proxy, proxy::intercept))
        .layer(from_fn_with_state(Arc::clone(&metrics), observe::observe))
        .with_state(Arc::new(Api { node, options, metrics }));
    proxy::resume::resuming(router, &domain)
}
