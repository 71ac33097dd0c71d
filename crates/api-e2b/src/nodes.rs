//! AgentENV's own routes for the nodes of a cluster. A node answers for itself, and a gateway for all.

use api_types::{Adopted, Drained, NodeLoad, NodeState, NodeStatus};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;

use crate::error::ApiError;
use crate::extract::Path;
use crate::{Api, Shared};

/// Lists the nodes, each with its load.
#[utoipa::path(
    get, path = "/nodes", operation_id = "listNodes",
    responses((status = 200, description = "All of them, by id", body = [NodeStatus])),
)]
pub(crate) async fn list(State(api): Shared) -> Json<[NodeStatus; 1]> {
    let (found, mut load, mut body) = (api.node.load(), NodeLoad::default(), NodeStatus::default());
    (load.running, load.paused) = (found.running, found.paused);
    (load.promised_memory_mb, load.free_memory_mb) =
        (found.promised_memory >> 20, found.free_memory >> 20);
    (load.memory_mb, load.cpu_count) = (found.memory >> 20, found.cpus);
    load.cpu_used_pct = found.busy * 100.0;
    (body.node_id, body.load) = (api.node.id().to_owned(), Some(load));
    body.state = match (api.node.is_draining(), api.node.is_ready()) {
        (true, _) => NodeState::Draining,
        (false, true) => NodeState::Ready,
        (false, false) => NodeState::Starting,
    };
    Json([body])
}

/// Has a node take no more sandboxes, and move those that it has to others.
#[utoipa::path(
    post, path = "/nodes/{node}/drain", operation_id = "drainNode",
    params(("node" = String, Path, description = "The node.")),
    responses((status = 200, description = "Each has been moved, or has failed to be", body = Drained)),
)]
pub(crate) async fn drain(
    State(api): Shared,
    Path(node): Path<String>,
) -> Result<Json<Drained>, ApiError> {
    api.check_is(&node)?;
    let (drained, mut body) = (api.node.drain().await?, Drained::default());
    (body.moved, body.failed) = (drained.moved, drained.failed);
    Ok(Json(body))
}

/// Takes over the committed sandboxes of a node that is gone for good.
#[utoipa::path(
    post, path = "/nodes/{node}/adopt", operation_id = "adoptNode",
    params(("node" = String, Path, description = "The node that is gone.")),
    responses(
        (status = 200, description = "Each has been adopted, or has failed to be", body = Adopted),
        (status = 409, description = "That node is alive"),
    ),
)]
pub(crate) async fn adopt(
    State(api): Shared,
    Path(node): Path<String>,
) -> Result<Json<Adopted>, ApiError> {
    let outcome = api.node.adopt(&node).await?;
    let mut body = Adopted::default();
    body.adopted = outcome.adopted;
    body.failed = outcome.failed;
    Ok(Json(body))
}

/// Has a node take sandboxes again.
#[utoipa::path(
    delete, path = "/nodes/{node}/drain", operation_id = "undrainNode",
    params(("node" = String, Path, description = "The node.")),
    responses((status = 204, description = "It does")),
)]
pub(crate) async fn undrain(
    State(api): Shared,
    Path(node): Path<String>,
) -> Result<StatusCode, ApiError> {
    api.check_is(&node)?;
    api.node.undrain();
    Ok(StatusCode::NO_CONTENT)
}

impl Api {
    fn check_is(&self, node: &str) -> Result<(), ApiError> {
        let unknown =
            || ApiError::new(StatusCode::NOT_FOUND, format!("node {node:?} was not found"));
        (node == self.node.id()).then_some(()).ok_or_else(unknown)
    }
}
