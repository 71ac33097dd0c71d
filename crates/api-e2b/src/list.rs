//! The routes that list sandboxes.

use api_types::SandboxDetail;
use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use orchestrator::{Sandbox, is_named};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::error::ApiError;
use crate::extract::Query;
use crate::paging::{Order, Page, Paging};
use crate::{Shared, present};

#[derive(Default, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    /// Labels that must all match, as a form: `key=value&key=value`.
    metadata: Option<String>,
    /// `running`, `paused`, or both joined by a comma.
    state: Option<String>,
    /// The earliest time of creation.
    started_after: Option<Timestamp>,
    /// A template or snapshot, as `name` or `name:tag`.
    template: Option<String>,
    /// By time of creation; newest first by default.
    #[param(inline)]
    order: Option<Order>,
    /// The most items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
}

/// Lists sandboxes.
#[utoipa::path(
    get, path = "/v2/sandboxes", operation_id = "listSandboxes", params(Filter),
    responses((
        status = 200, description = "One page", body = [SandboxDetail],
        headers(("X-Next-Token" = Option<String>, description = "The next page's token, if there is one")),
    )),
)]
pub(crate) async fn page(
    State(api): Shared,
    Query(filter): Query<Filter>,
) -> Result<Page<SandboxDetail>, ApiError> {
    let sandboxes = filter.apply(api.node.list())?;
    let paging = Paging { limit: filter.limit, next_token: filter.next_token };
    let place = |sandbox: &Sandbox| (sandbox.created_at, sandbox.id.clone());
    let page = paging.cut(sandboxes, filter.order.unwrap_or_default(), place)?;
    Ok(page.map(|sandbox| api.listed(sandbox)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct FilterV1 {
    /// Labels that must all match, as a form: `key=value&key=value`.
    metadata: Option<String>,
}

/// Lists the running sandboxes, for the oldest SDKs.
#[utoipa::path(
    get, path = "/sandboxes", operation_id = "listSandboxesV1", params(FilterV1),
    responses((status = 200, description = "All of them, newest first", body = [SandboxDetail])),
)]
pub(crate) async fn running(
    State(api): Shared,
    Query(FilterV1 { metadata }): Query<FilterV1>,
) -> Result<Json<Vec<SandboxDetail>>, ApiError> {
    let filter = Filter { metadata, state: Some("running".into()), ..Filter::default() };
    let mut sandboxes = filter.apply(api.node.list())?;
    sandboxes.sort_by_key(|sandbox| std::cmp::Reverse(sandbox.created_at));
    Ok(Json(sandboxes.into_iter().map(|sandbox| api.listed(sandbox)).collect()))
}

impl Filter {
    fn apply(&self, mut sandboxes: Vec<Sandbox>) -> Result<Vec<Sandbox>, ApiError> {
        let metadata = decode_metadata(self.metadata.as_deref().unwrap_or_default());
        let states = self.state.as_deref().unwrap_or_default().split_terminator(',');
        let states = states.map(parse_state).collect::<Result<Vec<_>, _>>()?;
        sandboxes.retain(|sandbox| {
            metadata.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value))
                && (states.is_empty()
                    || states.contains(&present::state(sandbox.lifecycle.apparent_state())))
                && self.started_after.is_none_or(|time| sandbox.created_at >= time)
                && self.template.as_ref().is_none_or(|text| is_named(&sandbox.template, text))
        });
        Ok(sandboxes)
    }
}

fn parse_state(text: &str) -> Result<api_types::State, ApiError> {
    serde_json::from_value(text.into()).map_err(|_| {
        ApiError::bad_request(format!("state must be `running` or `paused`, not {text:?}"))
    })
}

/// SDKs percent-encode each key and value, and then put those in a form.
pub(crate) fn decode_metadata(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}
