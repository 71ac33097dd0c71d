//! The routes for named snapshots.

use api_types::{NewSnapshot, Snapshot};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::Name;
use serde::Deserialize;

use crate::error::ApiError;
use crate::extract::{Body, Query, Segment, refuse_unsupported};
use crate::paging::{Order, Page, Paging};
use crate::{Shared, present};

pub(crate) async fn create(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<Snapshot>), ApiError> {
    refuse_unsupported(&body.other)?;
    let name = body.name.map(|name| name.parse::<Name>()).transpose();
    let name = name.map_err(|error| ApiError::bad_request(error.to_string()))?;
    Ok((StatusCode::CREATED, Json(present::snapshot(api.node.snapshot(&id, name).await?))))
}

#[derive(Deserialize)]
pub(crate) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub(crate) async fn list(
    State(api): Shared,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<Snapshot>, ApiError> {
    let mut tags = api.node.tags().await?;
    // A template that was not taken of a sandbox is not a snapshot, as E2B uses the word.
    tags.retain(|tag| {
        tag.sandbox.is_some()
            && (filter.sandbox.is_none() || filter.sandbox == tag.sandbox)
            && filter.name.as_ref().is_none_or(|text| is_named(&tag.name, text))
    });
    let page = paging.cut(tags, Order::Desc, |tag| (tag.created_at, tag.name.to_string()))?;
    Ok(page.map(present::snapshot))
}

/// Whether `text` is `name`, with or without its tag.
pub(crate) fn is_named(name: &Name, text: &str) -> bool {
    text == name.template() || text == name.to_string()
}

pub(crate) async fn delete(
    State(api): Shared,
    Segment(name): Segment,
) -> Result<StatusCode, ApiError> {
    api.node.delete_snapshot(&name).await?;
    Ok(StatusCode::NO_CONTENT)
}
