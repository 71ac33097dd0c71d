//! The routes that list sandboxes.

use api_types::SandboxDetail;
use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use orchestrator::{Sandbox, is_named};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::convert::requests::decode_metadata;
use crate::convert::responses;
use crate::error::ApiError;
use crate::extract::Query;
use crate::paging::{Order, Page, Paging};
use crate::route::{Merge, Route, Routing, route};
use crate::state::ApiState;

#[derive(Default, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Return only sandboxes whose metadata has all of these pairs, form-encoded as `key=value&key=value`.
    metadata: Option<String>,
    /// Return only sandboxes in these states: `running`, `paused`, or both separated by a comma.
    state: Option<String>,
    /// Return only sandboxes that were created at or after this time.
    started_after: Option<Timestamp>,
    /// Return only sandboxes that were started from this template or snapshot, given as `name` or `name:tag`.
    template: Option<String>,
    /// The sort order, by creation time. The default is newest first.
    #[param(inline)]
    order: Option<Order>,
    /// The maximum number of items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The `X-Next-Token` header of the previous page.
    next_token: Option<String>,
}

pub(super) const PAGE: Route = route!(page, Access::Operator, Routing::FanOut(Merge::SandboxPages));

/// Lists sandboxes.
#[utoipa::path(
    get, path = "/v2/sandboxes", operation_id = "listSandboxes", params(Filter),
    responses((
        status = 200, description = "One page of sandboxes", body = [SandboxDetail],
        headers(("X-Next-Token" = Option<String>, description = "The `nextToken` for the next page. It is absent on the last page")),
    )),
)]
async fn page(
    State(api): ApiState,
    Query(filter): Query<Filter>,
) -> Result<Page<SandboxDetail>, ApiError> {
    let is_wanted = filter.predicate()?;
    let order = filter.order.unwrap_or_default();
    let paging = Paging { limit: filter.limit, next_token: filter.next_token.clone() };
    // Fetch one item more than the page holds, to learn whether there is a next page.
    let count = paging.limit()? + 1;
    let sandboxes = api.node.list_page(order.into(), paging.last_sandbox()?, count, is_wanted);
    let page = paging
        .paginate(sandboxes, order, |sandbox| (sandbox.created_at, sandbox.id.to_string()))?;
    Ok(page.map(|sandbox| api.listed(sandbox)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct FilterV1 {
    /// Return only sandboxes whose metadata has all of these pairs, form-encoded as `key=value&key=value`.
    metadata: Option<String>,
}

pub(super) const RUNNING: Route =
    route!(running, Access::Operator, Routing::FanOut(Merge::RunningSandboxes));

/// Lists the running sandboxes, for the oldest SDKs.
#[utoipa::path(
    get, path = "/sandboxes", operation_id = "listSandboxesV1", params(FilterV1),
    responses((status = 200, description = "All running sandboxes, newest first", body = [SandboxDetail])),
)]
async fn running(
    State(api): ApiState,
    Query(FilterV1 { metadata }): Query<FilterV1>,
) -> Result<Json<Vec<SandboxDetail>>, ApiError> {
    let filter = Filter { metadata, state: Some("running".into()), ..Filter::default() };
    let sandboxes = api.node.list_page(Order::Desc.into(), None, usize::MAX, filter.predicate()?);
    Ok(Json(sandboxes.into_iter().map(|sandbox| api.listed(sandbox)).collect()))
}

impl Filter {
    fn predicate(&self) -> Result<impl Fn(&Sandbox) -> bool, ApiError> {
        let metadata = decode_metadata(self.metadata.as_deref().unwrap_or_default());
        let states = self.state.as_deref().unwrap_or_default().split_terminator(',');
        let states = states.map(parse_state).collect::<Result<Vec<_>, _>>()?;
        Ok(move |sandbox: &Sandbox| {
            metadata.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value))
                && (states.is_empty()
                    || states.contains(&responses::state(sandbox.lifecycle.apparent_state())))
                && self.started_after.is_none_or(|time| sandbox.created_at >= time)
                && self.template.as_ref().is_none_or(|text| is_named(&sandbox.template, text))
        })
    }
}

fn parse_state(text: &str) -> Result<api_types::State, ApiError> {
    serde_json::from_value(text.into()).map_err(|_| {
        ApiError::bad_request(format!("state must be `running` or `paused`, not {text:?}"))
    })
}
