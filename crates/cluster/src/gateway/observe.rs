//! A gateway's request log and metrics. The details by route and by sandbox are in each node's own log and
//! metrics.

use std::sync::Arc;
use std::time::Instant;

use api_e2b::gateway::{Addressee, request_id};
use api_types::REQUEST_ID_HEADER;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

use super::GatewayState;
use crate::directory::Directory;

pub(super) struct Metrics {
    registry: Registry,
    requests: Family<[(&'static str, String); 2], Histogram>,
    /// The number of serving nodes, the number of schedulers, and whether etcd answers.
    gauges: [Gauge; 3],
}

impl Metrics {
    pub(super) fn new() -> Self {
        let latency: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let requests = Family::new_with_constructor(latency);
        let gauges = <[Gauge; 3]>::default();
        let mut registry = Registry::with_prefix("aenv_gateway");
        let help = "Time from a request to the head of its answer";
        registry.register_with_unit("request", help, Unit::Seconds, requests.clone());
        registry.register("nodes", "Nodes that serve", gauges[0].clone());
        registry.register("schedulers", "Schedulers in the cluster", gauges[1].clone());
        registry.register("etcd_up", "Whether etcd answers", gauges[2].clone());
        Self { registry, requests, gauges }
    }

    pub(super) fn expose(&self, directory: &Directory) -> Response {
        let members = directory.members();
        let counts =
            [members.serving().count(), members.schedulers.len(), directory.check().is_ok().into()];
        for (gauge, count) in self.gauges.iter().zip(counts) {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
        expose(&self.registry)
    }
}

pub(crate) fn expose(registry: &Registry) -> Response {
    let mut text = String::new();
    encode(&mut text, registry).expect("a string takes any text");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

pub(super) async fn observe(
    State(gateway): State<Arc<GatewayState>>,
    request: Request,
    next: Next,
) -> Response {
    let start = Instant::now();
    let own_id = request_id(&request);
    // The query is not logged, because it may contain a signature.
    let method = request.method().clone();
    let uri = request.uri().clone();
    let mut response = next.run(request).await;

    let elapsed = start.elapsed();
    let status = response.status().as_u16();
    let path = uri.path();
    let is_for_api =
        response.extensions().get::<Addressee>().is_none_or(|it| *it == Addressee::Api);
    let labels = [
        ("kind", if is_for_api { "api" } else { "proxy" }.into()),
        ("status", format!("{}xx", status / 100)),
    ];
    gateway.metrics.requests.get_or_create(&labels).observe(elapsed.as_secs_f64());

    // A response that already has a request id came from a node, and that node has logged it.
    if !response.headers().contains_key(REQUEST_ID_HEADER) {
        if status >= 400 && path != "/health" {
            tracing::info!(request_id = own_id, %method, path, status, ms = elapsed.as_millis(), "answered");
        }
        if let Ok(id) = HeaderValue::try_from(own_id) {
            response.headers_mut().insert(REQUEST_ID_HEADER, id);
        }
    }
    response
}
