//! AgentENV's own routes for the nodes of a cluster. A node lists and drains only itself. A gateway lists all
//! nodes, and can drain any of them.

use api_types::{Adopted, Drained, NodeLoad, NodeState, NodeStatus};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;

use crate::auth::Access;
use crate::error::ApiError;
use crate::extract::Path;
use crate::route::{Merge, Route, Routing, route};
use crate::state::{Api, ApiState};

pub(super) const LIST: Route = route!(list, Access::Operator, Routing::FanOut(Merge::NodeStatuses));

/// Lists the nodes, each with its load.
#[utoipa::path(
    get, path = "/nodes", operation_id = "listNodes",
    responses((status = 200, description = "All nodes, ordered by id", body = [NodeStatus])),
)]
async fn list(State(api): ApiState) -> Json<[NodeStatus; 1]> {
    let found = api.node.load();
    let mut load = NodeLoad::default();
    let mut body = NodeStatus::default();
    load.running = found.running;
    load.paused = found.paused;
    load.promised_memory_mb = found.promised_memory >> 20;
    load.free_memory_mb = found.free_memory >> 20;
    load.memory_mb = found.memory >> 20;
    load.cpu_count = found.cpus;
    load.cpu_used_pct = found.busy * 100.0;
    body.node_id = api.node.id().to_owned();
    body.load = Some(load);
    body.state = match (api.node.is_draining(), api.node.is_ready()) {
        (true, _) => NodeState::Draining,
        (false, true) => NodeState::Ready,
        (false, false) => NodeState::Starting,
    };
    Json([body])
}

pub(super) const DRAIN: Route = route!(drain, Access::Operator, Routing::ByNode);

/// Stops a node from accepting sandboxes, and moves its sandboxes to other nodes.
#[utoipa::path(
    post, path = "/nodes/{node}/drain", operation_id = "drainNode",
    params(("node" = String, Path, description = "The node's id.")),
    responses((status = 200, description = "The sandboxes that were moved, and those that could not be", body = Drained)),
)]
async fn drain(State(api): ApiState, Path(node): Path<String>) -> Result<Json<Drained>, ApiError> {
    api.check_is(&node)?;
    let drained = api.node.drain().await?;
    let mut body = Drained::default();
    body.moved = drained.moved;
    body.failed = drained.failed;
    Ok(Json(body))
}

pub(super) const ADOPT: Route = route!(adopt, Access::Operator, Routing::AnyNode);

/// Takes over the sandboxes of a node that is permanently gone.
///
/// Each sandbox is recovered as it was at the last pause that the node committed to the repository.
#[utoipa::path(
    post, path = "/nodes/{node}/adopt", operation_id = "adoptNode",
    params(("node" = String, Path, description = "The id of the node that is gone.")),
    responses(
        (status = 200, description = "The sandboxes that were adopted, and those that could not be", body = Adopted),
        (status = 409, description = "That node is still alive"),
    ),
)]
async fn adopt(State(api): ApiState, Path(node): Path<String>) -> Result<Json<Adopted>, ApiError> {
    let outcome = api.node.adopt(&node).await?;
    let mut body = Adopted::default();
    body.adopted = outcome.adopted;
    body.failed = outcome.failed;
    Ok(Json(body))
}

pub(super) const UNDRAIN: Route = route!(undrain, Access::Operator, Routing::ByNode);

/// Lets a drained node accept sandboxes again.
#[utoipa::path(
    delete, path = "/nodes/{node}/drain", operation_id = "undrainNode",
    params(("node" = String, Path, description = "The node's id.")),
    responses((status = 204, description = "The node accepts sandboxes again")),
)]
async fn undrain(State(api): ApiState, Path(node): Path<String>) -> Result<StatusCode, ApiError> {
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
