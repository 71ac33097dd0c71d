//! The routes for named snapshots.

use api_types::{NewSnapshot, Snapshot};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use orchestrator::{Tag, is_named};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::convert::requests::scope;
use crate::convert::responses;
use crate::error::ApiError;
use crate::extract::{Body, Query, SandboxId, TemplateName, parse, refuse_unsupported};
use crate::idempotency::IdempotencyKey;
use crate::paging::{Order, Page, Paging};
use crate::route::{NameSource, Route, Routing, route};
use crate::state::ApiState;

pub(super) const CREATE: Route = route!(create, Access::Operator, Routing::BySandbox);

/// Saves a sandbox's state as a named snapshot, from which new sandboxes can start.
///
/// The sandbox itself carries on as before.
#[utoipa::path(
    post, path = "/sandboxes/{id}/snapshots", operation_id = "createSnapshot",
    params(SandboxId, IdempotencyKey), request_body = Option<NewSnapshot>,
    responses(
        (status = 201, description = "The snapshot is committed to the repository", body = Snapshot),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
async fn create(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    key: IdempotencyKey,
    Body(body): Body<NewSnapshot>,
) -> Result<Response, ApiError> {
    refuse_unsupported(&body.other)?;
    let name = body.name.as_deref().map(parse).transpose()?;
    let node = api.node.clone();
    let source = id.clone();
    let scope = scope(body.memory);
    let work = async move { node.snapshot(&source, name, scope).await.map(responses::snapshot) };
    key.create(&api, ("snapshot", id, body), work).await
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Return only snapshots of the sandbox with this id.
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    /// Return only snapshots with this name, given as `name` or `name:tag`.
    name: Option<String>,
    /// The maximum number of items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The `X-Next-Token` header of the previous page.
    next_token: Option<String>,
}

pub(super) const LIST: Route = route!(list, Access::Operator, Routing::AnyNode);

/// Lists snapshots, newest first.
#[utoipa::path(
    get, path = "/snapshots", operation_id = "listSnapshots", params(Filter),
    responses((
        status = 200, description = "One page of snapshots", body = [Snapshot],
        headers(("X-Next-Token" = Option<String>, description = "The `nextToken` for the next page. It is absent on the last page")),
    )),
)]
async fn list(
    State(api): ApiState,
    Query(filter): Query<Filter>,
) -> Result<Page<Snapshot>, ApiError> {
    // In E2B's terms, a snapshot is always taken of a sandbox. So built and pulled templates are left out.
    let wanted = |tag: &Tag| {
        tag.sandbox.is_some()
            && (filter.sandbox.is_none() || filter.sandbox == tag.sandbox)
            && filter.name.as_ref().is_none_or(|text| is_named(&tag.name, text))
    };
    let paging = Paging { limit: filter.limit, next_token: filter.next_token };
    // Fetch one item more than the page holds, to learn whether there is a next page.
    let tags = api.node.tags_before(paging.last()?, paging.limit()? + 1, wanted).await?;
    let page = paging.paginate(tags, Order::Desc, |tag| (tag.created_at, tag.name.to_string()))?;
    Ok(page.map(responses::snapshot))
}

pub(super) const DELETE: Route =
    route!(delete, Access::Operator, Routing::ByTemplate(NameSource::Path));

/// Deletes a template, a snapshot or a pulled image.
///
/// A name without a tag deletes every tag and build of that name. Sandboxes that were started from them are
/// not affected.
#[utoipa::path(
    delete, path = "/templates/{name}", operation_id = "deleteTemplate", params(TemplateName),
    responses((status = 204, description = "The template, snapshot or image is deleted")),
)]
async fn delete(
    State(api): ApiState,
    TemplateName(name): TemplateName,
) -> Result<StatusCode, ApiError> {
    api.node.delete_snapshot(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
