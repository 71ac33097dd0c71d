//! AgentENV's own routes for stored state: rollback, lineage, diffs and garbage collection.

use api_types::{Change, ChangeKind, Collect, Diff, Garbage, Relative, RelativeKind, Rollback};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::{Comparison, Role};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::convert::responses;
use crate::error::ApiError;
use crate::extract::{Body, Query, SandboxId, refuse_unsupported};
use crate::route::{Merge, Route, Routing, route};
use crate::state::ApiState;

pub(super) const ROLL_BACK: Route = route!(roll_back, Access::Operator, Routing::BySandbox);

/// Rolls a sandbox back to the state of a snapshot.
///
/// The sandbox keeps its id, its tokens and its deadline.
#[utoipa::path(
    post, path = "/sandboxes/{id}/rollback", operation_id = "rollBackSandbox",
    params(SandboxId), request_body = Rollback,
    responses((status = 204, description = "The sandbox has the snapshot's state")),
)]
async fn roll_back(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<Rollback>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.roll_back(&id, &body.snapshot_id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const LINEAGE: Route =
    route!(lineage, Access::Operator, Routing::FanOut(Merge::Lineages));

/// Lists snapshots, forks and sandboxes, each with its parent and its own size.
#[utoipa::path(
    get, path = "/lineage", operation_id = "getLineage",
    responses((status = 200, description = "All snapshots, forks and sandboxes, oldest first", body = [Relative])),
)]
async fn lineage(State(api): ApiState) -> Result<Json<Vec<Relative>>, ApiError> {
    let relative = |found: orchestrator::Relative| {
        let mut body = Relative::default();
        body.id = found.id;
        body.parent = found.parent;
        body.created_at = found.created_at;
        body.own_bytes = found.own_bytes;
        match found.role {
            Role::Snapshot(names) => body.names = names.into_iter().map(String::from).collect(),
            Role::Sandbox(state) => {
                body.kind = RelativeKind::Sandbox;
                body.state = Some(responses::state(state));
            }
            _ => body.kind = RelativeKind::Fork,
        }
        body
    };
    Ok(Json(api.node.lineage().await?.into_iter().map(relative).collect()))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Sides {
    /// The old side of the comparison: a sandbox's id, or a snapshot as `name` or `name:tag`.
    from: String,
    /// The new side of the comparison, in the same form as `from`.
    to: String,
    /// The directory to compare. The default is the root directory.
    path: Option<String>,
    /// Whether to compare the contents of every file. By default, files with the same size and times count as
    /// equal.
    read_all: Option<bool>,
}

pub(super) const DIFF: Route = route!(diff, Access::Operator, Routing::ByComparedSandbox);

/// Lists the files that differ between two snapshots or sandboxes.
#[utoipa::path(
    get, path = "/diff", operation_id = "getDiff", params(Sides),
    responses(
        (status = 200, description = "The files that differ", body = Diff),
        (status = 404, description = "`from` or `to` does not exist"),
    ),
)]
async fn diff(State(api): ApiState, Query(sides): Query<Sides>) -> Result<Json<Diff>, ApiError> {
    let mut how = Comparison::default();
    how.path = sides.path;
    how.read_all = sides.read_all == Some(true);
    let found = api.node.diff(&sides.from, &sides.to, how).await?;
    let change = |found: orchestrator::Change| {
        let mut body = Change::default();
        body.path = found.path;
        body.size = found.size;
        body.kind = match found.kind {
            orchestrator::ChangeKind::Added => ChangeKind::Added,
            orchestrator::ChangeKind::Removed => ChangeKind::Removed,
            _ => ChangeKind::Modified,
        };
        body
    };
    let mut body = Diff::default();
    body.truncated = found.truncated;
    body.changes = found.changes.into_iter().map(change).collect();
    Ok(Json(body))
}

pub(super) const COLLECT: Route = route!(collect, Access::Operator, Routing::AfterRelease);

/// Deletes the files in the repository that no snapshot, sandbox or node uses.
#[utoipa::path(
    post, path = "/repository/gc", operation_id = "collectGarbage", request_body = Option<Collect>,
    responses((status = 200, description = "What was freed or, in a dry run, would be", body = Garbage)),
)]
async fn collect(
    State(api): ApiState,
    Body(body): Body<Collect>,
) -> Result<Json<Garbage>, ApiError> {
    refuse_unsupported(&body.other)?;
    let dry_run = body.dry_run == Some(true);
    match body.forget_node {
        Some(_) if dry_run => return Err(ApiError::bad_request("forgetNode has no dry run")),
        Some(node) => api.node.forget_node(&node).await?,
        None => {}
    }
    let found = api.node.collect_garbage(dry_run).await?;
    let mut body = Garbage::default();
    body.files = found.files;
    body.bytes = found.bytes;
    body.kept_files = found.kept_files;
    body.kept_bytes = found.kept_bytes;
    body.other_nodes = api.node.holders().await?;
    body.other_nodes.retain(|node| node != api.node.id());
    Ok(Json(body))
}
