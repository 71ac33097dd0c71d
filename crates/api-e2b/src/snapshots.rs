//! The routes for named snapshots.

use api_types::{NewSnapshot, Snapshot};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use orchestrator::{Tag, is_named};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::ApiError;
use crate::extract::{Body, Query, SandboxId, TemplateName, parse, refuse_unsupported};
use crate::idempotency::IdempotencyKey;
use crate::interpret::scope;
use crate::paging::{Order, Page, Paging};
use crate::{Shared, present};

/// Saves a sandbox's state under a name, from which others can start. The sandbox goes on.
#[utoipa::path(
    post, path = "/sandboxes/{id}/snapshots", operation_id = "createSnapshot",
    params(SandboxId, IdempotencyKey), request_body = Option<NewSnapshot>,
    responses(
        (status = 201, description = "It is committed", body = Snapshot),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
pub(crate) async fn create(
    State(api): Shared,
    SandboxId(id): SandboxId,
    key: IdempotencyKey,
    Body(body): Body<NewSnapshot>,
) -> Result<Response, ApiError> {
    refuse_unsupported(&body.other)?;
    let name = body.name.as_deref().map(parse).transpose()?;
    let (node, source, scope) = (api.node.clone(), id.clone(), scope(body.memory));
    let work = async move { node.snapshot(&source, name, scope).await.map(present::snapshot) };
    key.create(&api, ("snapshot", id, body), work).await
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    /// The sandbox that they were taken of.
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    /// `name` or `name:tag`.
    name: Option<String>,
    /// The most items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
}

/// Lists snapshots, newest first.
#[utoipa::path(
    get, path = "/snapshots", operation_id = "listSnapshots", params(Filter),
    responses((
        status = 200, description = "One page", body = [Snapshot],
        headers(("X-Next-Token" = Option<String>, description = "The next page's token, if there is one")),
    )),
)]
pub(crate) async fn list(
    State(api): Shared,
    Query(filter): Query<Filter>,
) -> Result<Page<Snapshot>, ApiError> {
    // A template that was not taken of a sandbox is not a snapshot, as E2B uses the word.
    let wanted = |tag: &Tag| {
        tag.sandbox.is_some()
            && (filter.sandbox.is_none() || filter.sandbox == tag.sandbox)
            && filter.name.as_ref().is_none_or(|text| is_named(&tag.name, text))
    };
    let paging = Paging { limit: filter.limit, next_token: filter.next_token };
    // One more than fits tells that there is a next page.
    let tags = api.node.tags_before(paging.last()?, paging.limit()? + 1, wanted).await?;
    let page = paging.cut(tags, Order::Desc, |tag| (tag.created_at, tag.name.to_string()))?;
    Ok(page.map(present::snapshot))
}

/// Deletes a template, a snapshot or a pulled image, or without a tag, all of that name. Sandboxes started from it go on.
#[utoipa::path(
    delete, path = "/templates/{name}", operation_id = "deleteTemplate", params(TemplateName),
    responses((status = 204, description = "It is gone")),
)]
pub(crate) async fn delete(
    State(api): Shared,
    TemplateName(name): TemplateName,
) -> Result<StatusCode, ApiError> {
    api.node.delete_snapshot(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
