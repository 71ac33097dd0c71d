//! The routes about the node itself.

use api_types::Node;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;

use crate::Shared;
use crate::error::ApiError;

/// Tells how this node runs sandboxes.
#[utoipa::path(get, path = "/node", operation_id = "getNode", responses((status = 200, description = "The node", body = Node)))]
pub(crate) async fn describe(State(api): Shared) -> Json<Node> {
    Json(api.describe_node())
}

/// Says whether sandboxes can be started.
#[utoipa::path(get, path = "/health", operation_id = "getHealth", responses((status = 204, description = "They can")))]
pub(crate) async fn health(State(api): Shared) -> Result<StatusCode, ApiError> {
    if !api.node.is_ready() {
        let message = "the node is starting or stopping";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    api.node.check_repository().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Gives the server's metrics, for Prometheus.
#[utoipa::path(get, path = "/metrics", operation_id = "getServerMetrics", responses(
    (status = 200, description = "The metrics", body = String, content_type = "application/openmetrics-text"),
))]
pub(crate) async fn metrics(State(api): Shared) -> impl IntoResponse {
    let mut text = String::new();
    api.node.write_metrics(&mut text);
    api.metrics.finish(&mut text, api.proxy.open_connections());
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
