//! Middleware that gives each request an id and a tracing span, logs it, and records it in the metrics.

use std::sync::Arc;
use std::time::Instant;

use api_types::REQUEST_ID_HEADER;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use tracing::Instrument;
use uuid::Uuid;

use crate::proxy::{Connections, Target};

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<[(&'static str, String); 3], Histogram>,
    proxy_connections: Gauge,
    open_connections: Connections,
}

impl Metrics {
    pub(crate) fn new(open_connections: Connections) -> Self {
        let latency: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let requests = Family::new_with_constructor(latency);
        let proxy_connections = Gauge::default();
        let mut registry = Registry::with_prefix("aenv");
        let help = "Time from a request to the head of its answer";
        registry.register_with_unit("http_request", help, Unit::Seconds, requests.clone());
        let help = "Connections that the proxy has open to sandboxes";
        registry.register("proxy_connections", help, proxy_connections.clone());
        Self { registry, requests, proxy_connections, open_connections }
    }

    /// Appends the API's metrics to `out`, followed by the end marker of the OpenMetrics format.
    pub(crate) fn finish(&self, out: &mut String) {
        self.proxy_connections.set(self.open_connections.total().try_into().unwrap_or(i64::MAX));
        encode(out, &self.registry).expect("a string takes any text");
    }
}

pub(crate) async fn observe(
    State(metrics): State<Arc<Metrics>>,
    request: Request,
    next: Next,
) -> Response {
    let start = Instant::now();
    let id = request_id(&request);
    let route = request.extensions().get::<MatchedPath>().cloned();
    // The query is not logged, because it may contain a signature.
    let method = request.method().clone();
    let uri = request.uri().clone();
    let span = tracing::error_span!("request", request_id = id);
    let mut response = next.run(request).instrument(span.clone()).await;

    let elapsed = start.elapsed();
    let status = response.status().as_u16();
    let path = uri.path();
    let ms = u64::try_from(elapsed.as_millis()).unwrap_or(u64::MAX);
    let proxied = response.extensions().get::<Target>();
    let in_path = || {
        let names = route.as_ref()?.as_str().split('/');
        names.zip(path.split('/')).find_map(|(name, part)| (name == "{id}").then_some(part))
    };
    let span = match proxied.map(|target| target.id.as_str()).or_else(in_path) {
        Some(sandbox_id) => tracing::error_span!(parent: &span, "sandbox", sandbox_id),
        None => span,
    };
    span.in_scope(|| match proxied {
        Some(Target { port, .. }) => {
            tracing::debug!(port, %method, path, status, ms, "proxied");
        }
        None if method == Method::GET && (status < 400 || path == "/health") => {
            tracing::debug!(%method, path, status, ms, "answered");
        }
        None => tracing::info!(%method, path, status, ms, "answered"),
    });

    // Unauthenticated callers and guests can choose methods and statuses freely. Their requests get coarse
    // labels, so that they cannot create an unbounded number of time series.
    let labels = match (proxied, route) {
        (None, Some(route)) if status != 401 && status != 405 => {
            [method.to_string(), route.as_str().to_owned(), status.to_string()]
        }
        (None, _) => ["any".into(), "refused".into(), status.to_string()],
        (Some(_), _) => ["any".into(), "proxy".into(), format!("{}xx", status / 100)],
    };
    let [method, route, status] = labels;
    let labels = [("method", method), ("route", route), ("status", status)];
    metrics.requests.get_or_create(&labels).observe(elapsed.as_secs_f64());

    if let Ok(id) = HeaderValue::try_from(id) {
        response.headers_mut().entry(REQUEST_ID_HEADER).or_insert(id);
    }
    response
}

/// Returns the id under which a request is logged: the client's own if it is safe to log, or else a new one.
pub fn request_id(request: &Request) -> String {
    let given = request.headers().get(REQUEST_ID_HEADER).and_then(|id| id.to_str().ok());
    let is_fit =
        |id: &&str| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    given.filter(is_fit).map_or_else(|| Uuid::new_v4().simple().to_string(), str::to_owned)
}
