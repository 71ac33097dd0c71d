//! AgentENV's own routes for stored state: rollback, lineage, diffs and garbage collection.

use api_types::{Change, ChangeKind, Collect, Diff, Garbage, Relative, RelativeKind, Rollback};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::{Comparison, Role};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::ApiError;
use crate::extract::{Body, Query, SandboxId, refuse_unsupported};
use crate::{Shared, present};

/// Gives a sandbox the state of a snapshot. It keeps its id, tokens and deadline.
#[utoipa::path(
    post, path = "/sandboxes/{id}/rollback", operation_id = "rollBackSandbox",
    params(SandboxId), request_body = Rollback,
    responses((status = 204, description = "It has that state")),
)]
pub(crate) async fn roll_back(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<Rollback>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.roll_back(&id, &body.snapshot_id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lists snapshots, forks and sandboxes, each with its parent and its own size.
#[utoipa::path(
    get, path = "/lineage", operation_id = "getLineage",
    responses((status = 200, description = "All of them, oldest first", body = [Relative])),
)]
pub(crate) async fn lineage(State(api): Shared) -> Result<Json<Vec<Relative>>, ApiError> {
    let relative = |found: orchestrator::Relative| {
        let mut body = Relative::default();
        (body.id, body.parent) = (found.id, found.parent);
        (body.created_at, body.own_bytes) = (found.created_at, found.own_bytes);
        match found.role {
            Role::Snapshot(names) => body.names = names.into_iter().map(String::from).collect(),
            Role::Sandbox(state) => {
                (body.kind, body.state) = (RelativeKind::Sandbox, Some(present::state(state)))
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
pub(crate) struct Sides {
    /// A sandbox's id, or a snapshot as `name` or `name:tag`.
    from: String,
    /// Another.
    to: String,
    /// The folder to look in. By default it is the root.
    path: Option<String>,
    /// Whether to read every file. By default, two with the same size and times are the same.
    read_all: Option<bool>,
}

/// Lists the files that differ between two snapshots or sandboxes.
#[utoipa::path(
    get, path = "/diff", operation_id = "getDiff", params(Sides),
    responses(
        (status = 200, description = "What differs", body = Diff),
        (status = 404, description = "One of the two does not exist"),
    ),
)]
pub(crate) async fn diff(
    State(api): Shared,
    Query(sides): Query<Sides>,
) -> Result<Json<Diff>, ApiError> {
    let mut how = Comparison::default();
    (how.path, how.read_all) = (sides.path, sides.read_all == Some(true));
    let found = api.node.diff(&sides.from, &sides.to, how).await?;
    let change = |found: orchestrator::Change| {
        let mut body = Change::default();
        (body.path, body.size) = (found.path, found.size);
        body.kind = match found.kind {
            orchestrator::ChangeKind::Added => ChangeKind::Added,
            orchestrator::ChangeKind::Removed => ChangeKind::Removed,
            _ => ChangeKind::Modified,
        };
        body
    };
    let mut body = Diff::default();
    (body.truncated, body.changes) =
        (found.truncated, found.changes.into_iter().map(change).collect());
    Ok(Json(body))
}

/// Frees what no snapshot, sandbox or node of the repository uses.
#[utoipa::path(
    post, path = "/repository/gc", operation_id = "collectGarbage", request_body = Option<Collect>,
    responses((status = 200, description = "What was freed, or would be", body = Garbage)),
)]
pub(crate) async fn collect(
    State(api): Shared,
    Body(body): Body<Collect>,
) -> Result<Json<Garbage>, ApiError> {
    refuse_unsupported(&body.other)?;
    let dry_run = body.dry_run == Some(true);
    match body.forget_node {
        Some(_) if dry_run => return Err(ApiError::bad_request("forgetNode has no dry run")),
        Some(node) => api.node.forget_node(&node).await?,
        None => {}
    }
    let (found, mut body) = (api.node.collect_garbage(dry_run).await?, Garbage::default());
    (body.files, body.bytes) = (found.files, found.bytes);
    (body.kept_files, body.kept_bytes) = (found.kept_files, found.kept_bytes);
    body.other_nodes = api.node.holders().await?;
    body.other_nodes.retain(|node| node != api.node.id());
    Ok(Json(body))
}
