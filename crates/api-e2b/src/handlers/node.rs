//! The routes about the node itself.

use api_types::Node;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;

use crate::auth::Access;
use crate::error::ApiError;
use crate::route::{Local, Route, Routing, route};
use crate::state::ApiState;

pub(super) const DESCRIBE: Route = route!(describe, Access::Operator, Routing::AnyNode);

/// Describes the node: its version, its VM engine, and how it exports disks.
#[utoipa::path(get, path = "/node", operation_id = "getNode", responses((status = 200, description = "The node's description", body = Node)))]
async fn describe(State(api): ApiState) -> Json<Node> {
    Json(api.describe_node())
}

pub(super) const HEALTH: Route = route!(health, Access::Public, Routing::Local(Local::Health));

/// Reports whether the server is ready to start sandboxes.
#[utoipa::path(get, path = "/health", operation_id = "getHealth", responses((status = 204, description = "The server is ready")))]
async fn health(State(api): ApiState) -> Result<StatusCode, ApiError> {
    if !api.node.is_ready() {
        let message = "the node is starting or stopping";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    api.node.check_repository().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const METRICS: Route = route!(metrics, Access::Public, Routing::Local(Local::Metrics));

/// Returns the server's metrics, for Prometheus.
#[utoipa::path(get, path = "/metrics", operation_id = "getServerMetrics", responses(
    (status = 200, description = "The metrics", body = String, content_type = "application/openmetrics-text"),
))]
async fn metrics(State(api): ApiState) -> impl IntoResponse {
    let mut text = String::new();
    api.node.write_metrics(&mut text);
    api.metrics.finish(&mut text);
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

pub(super) const OPENAPI: Route = route!(openapi, Access::Public, Routing::Local(Local::OpenApi));

/// Returns this OpenAPI document.
#[utoipa::path(get, path = "/openapi.json", operation_id = "getOpenApi", responses((status = 200, description = "The OpenAPI document", body = Object)))]
async fn openapi() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], crate::openapi::openapi())
}
