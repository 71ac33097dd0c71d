//! AgentENV's own routes for sandboxes that have ended.

mod commands;

use api_types::{Blame, Connect, EndReason, EndedSandbox, EndedSandboxDetail, Sandbox};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use jiff::Timestamp;
use orchestrator::{Ended, Reason, is_named};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::Shared;
use crate::error::ApiError;
use crate::extract::{Body, Query, SandboxId};
use crate::interpret::connect_for;
use crate::list::decode_metadata;
use crate::paging::{Order, Page, Paging};

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    /// Labels that must all match, as a form: `key=value&key=value`.
    metadata: Option<String>,
    /// A template or snapshot, as `name` or `name:tag`.
    template: Option<String>,
    /// Why they ended.
    end_reason: Option<EndReason>,
    /// Whose doing that was.
    blame: Option<Blame>,
    /// The earliest time of ending.
    ended_after: Option<Timestamp>,
    /// How their ids start.
    id_prefix: Option<String>,
    /// The most items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
}

/// Lists the sandboxes that have ended lately, the latest first.
#[utoipa::path(
    get, path = "/ended-sandboxes", operation_id = "listEndedSandboxes", params(Filter),
    responses((
        status = 200, description = "One page", body = [EndedSandbox],
        headers(("X-Next-Token" = Option<String>, description = "The next page's token, if there is one")),
    )),
)]
pub(crate) async fn list(
    State(api): Shared,
    Query(filter): Query<Filter>,
) -> Result<Page<EndedSandbox>, ApiError> {
    if filter.end_reason == Some(EndReason::Unknown) {
        return Err(ApiError::bad_request("endReason must be one such as `killed` or `vmm_crash`"));
    }
    let metadata = decode_metadata(filter.metadata.as_deref().unwrap_or_default());
    let is_wanted = |Ended { sandbox, at, reason, .. }: &Ended| {
        metadata.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value))
            && filter.template.as_ref().is_none_or(|text| is_named(&sandbox.template, text))
            && filter.end_reason.is_none_or(|wanted| wanted == end_reason(*reason))
            && filter.blame.is_none_or(|wanted| wanted == blame(*reason))
            && filter.ended_after.is_none_or(|time| *at >= time)
            && filter.id_prefix.as_ref().is_none_or(|start| sandbox.id.starts_with(start))
    };
    let paging = Paging { limit: filter.limit, next_token: filter.next_token.clone() };
    let found = api.node.ended(paging.last()?, paging.limit()? + 1, is_wanted).await?;
    Ok(paging.cut(found, Order::Desc, |it| (it.at, it.sandbox.id.clone()))?.map(summary))
}

/// Tells why a sandbox ended, and what it did before.
#[utoipa::path(
    get, path = "/ended-sandboxes/{id}", operation_id = "getEndedSandbox", params(SandboxId),
    responses(
        (status = 200, description = "All that is known", body = EndedSandboxDetail),
        (status = 409, description = "It has not ended"),
    ),
)]
pub(crate) async fn get(
    State(api): Shared,
    SandboxId(id): SandboxId,
) -> Result<Json<EndedSandboxDetail>, ApiError> {
    let (account, mut body) = (api.node.account(&id).await?, EndedSandboxDetail::default());
    (body.commands, body.oom_kills) =
        (commands::runs(&account.log), commands::oom_kills(&account.log));
    body.incidents = commands::incidents(&account.log);
    (body.ended, body.console) = (summary(account.ended), account.console);
    Ok(Json(body))
}

/// Forgets a sandbox that has ended, with its log and all that was kept of its state.
#[utoipa::path(
    delete, path = "/ended-sandboxes/{id}", operation_id = "forgetEndedSandbox", params(SandboxId),
    responses(
        (status = 204, description = "Nothing is left of it"),
        (status = 409, description = "It has not ended"),
    ),
)]
pub(crate) async fn forget(
    State(api): Shared,
    SandboxId(id): SandboxId,
) -> Result<StatusCode, ApiError> {
    api.node.forget(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Runs a lost sandbox from its restore point, with its id and tokens. What it did after that is gone.
///
/// After a reboot or a panic that is the disk which the guest left, unless `memory` is true.
#[utoipa::path(
    post, path = "/sandboxes/{id}/restore", operation_id = "restoreSandbox",
    params(SandboxId), request_body = Option<Connect>,
    responses(
        (status = 201, description = "It runs", body = Sandbox),
        (status = 409, description = "It has not ended, or was killed or timed out"),
    ),
)]
pub(crate) async fn restore(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<Connect>,
) -> Result<(StatusCode, Json<Sandbox>), ApiError> {
    let sandbox = api.node.restore(&id, connect_for(&body)?).await?;
    Ok((StatusCode::CREATED, Json(api.summary(&sandbox))))
}

fn summary(ended: Ended) -> EndedSandbox {
    let (sandbox, mut body) = (ended.sandbox, EndedSandbox::default());
    (body.sandbox_id, body.template_id) = (sandbox.id, sandbox.template.to_string());
    (body.parent_id, body.metadata) = (sandbox.parent, sandbox.metadata);
    (body.started_at, body.ended_at) = (sandbox.created_at, ended.at);
    (body.end_reason, body.blame) = (end_reason(ended.reason), blame(ended.reason));
    (body.restores, body.restore_point) = (sandbox.restores, ended.restore_point);
    (body.detail, body.has_final_disk) = (ended.detail, ended.has_final_disk);
    body
}

pub(crate) fn end_reason(reason: Reason) -> EndReason {
    serde_json::from_value(reason.name().into()).unwrap_or(EndReason::Unknown)
}

pub(crate) fn blame(reason: Reason) -> Blame {
    if reason.is_infrastructure() { Blame::Infrastructure } else { Blame::Workload }
}
