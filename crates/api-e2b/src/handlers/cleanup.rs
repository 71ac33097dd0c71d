//! AgentENV's own routes for acting on all sandboxes or snapshots that match a filter.

use std::collections::BTreeMap;
use std::time::Duration;

use api_types::{CleanSandboxes, CleanSnapshots, Cleaned, CleanupAction, Selection};
use axum::Json;
use axum::extract::State;
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use orchestrator::{Ended, Error, Name, Orchestrator, Pause, Sandbox, TemplateError, is_named};
use serde_json::{Map, Value};
use tracing::Instrument;

use crate::auth::Access;
use crate::convert::responses;
use crate::error::ApiError;
use crate::extract::Body;
use crate::route::{Merge, Route, Routing, route};
use crate::state::ApiState;

/// How many pauses run at once. Each holds a copy of the memory that its guest has changed, so the number has
/// to be small.
const PAUSES: usize = 8;
const DELETIONS: usize = 64;

pub(super) const SANDBOXES: Route =
    route!(sandboxes, Access::Operator, Routing::FanOut(Merge::Cleanups));

/// Kills, pauses or forgets every sandbox that matches a filter.
#[utoipa::path(
    post, path = "/cleanup/sandboxes", operation_id = "cleanUpSandboxes", request_body = CleanSandboxes,
    responses((status = 200, description = "The sandboxes that were acted on or, in a dry run, would be", body = Cleaned)),
)]
async fn sandboxes(
    State(api): ApiState,
    Body(CleanSandboxes { action, state, selection, other, .. }): Body<CleanSandboxes>,
) -> Result<Json<Cleaned>, ApiError> {
    check(&selection, state.is_some(), &other)?;
    if action == CleanupAction::Forget {
        return forget(api.node.clone(), state, &selection).await;
    }
    let kills = action == CleanupAction::Kill;
    let mut found = api.node.list();
    found.retain(|it| {
        let is_paused = it.lifecycle.state == orchestrator::State::Paused;
        state.is_none_or(|state| state == responses::state(it.lifecycle.apparent_state()))
            && (kills || !is_paused || it.lifecycle.auto_paused.is_some())
            && matches(&selection, &it.metadata, Some(&it.template), aged_since(it))
    });
    let act = move |id: String| {
        let node = api.node.clone();
        async move { if kills { node.kill(&id).await } else { node.pause(&id, Pause::default()).await } }
    };
    let targets = found.into_iter().map(|it| (it.created_at, it.id.into())).collect();
    apply_to_all(targets, &selection, if kills { DELETIONS } else { PAUSES }, act).await
}

/// Returns the time from which a sandbox's age is counted: its pause if it is paused, and otherwise its
/// creation. The deadline of a paused sandbox holds the time of the pause.
fn aged_since(sandbox: &Sandbox) -> Timestamp {
    let is_paused = sandbox.lifecycle.apparent_state() == orchestrator::State::Paused;
    if is_paused { sandbox.lifecycle.deadline } else { sandbox.created_at }
}

async fn forget(
    node: Orchestrator,
    state: Option<api_types::State>,
    selection: &Selection,
) -> Result<Json<Cleaned>, ApiError> {
    if state.is_some() {
        return Err(ApiError::bad_request("a sandbox that has ended has no state to filter by"));
    }
    let chosen = selection.clone();
    let wanted = move |Ended { sandbox: it, at, .. }: &Ended| {
        matches(&chosen, &it.metadata, Some(&it.template), *at)
    };
    let found = node.ended(None, usize::MAX, wanted).await?;
    let targets =
        found.into_iter().map(|it| (it.sandbox.created_at, it.sandbox.id.into())).collect();
    let act = move |id: String| {
        let node = node.clone();
        async move { node.forget(&id).await }
    };
    apply_to_all(targets, selection, DELETIONS, act).await
}

pub(super) const SNAPSHOTS: Route = route!(snapshots, Access::Operator, Routing::AnyNode);

/// Deletes every snapshot that matches a filter.
///
/// Sandboxes that were started from those snapshots are not affected.
#[utoipa::path(
    post, path = "/cleanup/snapshots", operation_id = "cleanUpSnapshots", request_body = CleanSnapshots,
    responses((status = 200, description = "The snapshots that were deleted or, in a dry run, would be", body = Cleaned)),
)]
async fn snapshots(
    State(api): ApiState,
    Body(CleanSnapshots { selection, other, .. }): Body<CleanSnapshots>,
) -> Result<Json<Cleaned>, ApiError> {
    check(&selection, false, &other)?;
    let mut found = api.node.tags().await?;
    found.retain(|it| {
        it.sandbox.is_some()
            && matches(&selection, &it.metadata, it.template.as_ref(), it.created_at)
    });
    let act = move |name: String| {
        let node = api.node.clone();
        async move { node.delete_snapshot(&name).await }
    };
    let targets = found.into_iter().map(|it| (it.created_at, it.name.to_string())).collect();
    apply_to_all(targets, &selection, DELETIONS, act).await
}

/// Refuses unknown fields and an empty filter, since either could select more than the caller meant. `has_more`
/// says that the request also filters by something outside `selection`, so the filter is not empty.
fn check(
    selection: &Selection,
    has_more: bool,
    other: &Map<String, Value>,
) -> Result<(), ApiError> {
    if let Some(name) = other.keys().next() {
        return Err(ApiError::bad_request(format!("a clean-up has no field {name:?}")));
    }
    let Selection { metadata, template, older_than_seconds, all, .. } = selection;
    let narrows = !metadata.is_empty() || template.is_some() || older_than_seconds.is_some();
    let message = "the filter is empty: to act on everything, set `all` to true";
    (narrows || has_more || *all).then_some(()).ok_or_else(|| ApiError::bad_request(message))
}

fn matches(
    selection: &Selection,
    metadata: &BTreeMap<String, String>,
    template: Option<&Name>,
    since: Timestamp,
) -> bool {
    let age = Duration::try_from(Timestamp::now().duration_since(since)).unwrap_or_default();
    selection.metadata.iter().all(|(key, value)| metadata.get(key) == Some(value))
        && selection
            .template
            .as_ref()
            .is_none_or(|text| template.is_some_and(|it| is_named(it, text)))
        && selection.older_than_seconds.is_none_or(|least| age.as_secs() >= least.into())
}

/// Runs `act` on every target, oldest first and `at_a_time` at once. A dry run only lists the targets. The work
/// continues after a failure, and finishes even if the client disconnects.
async fn apply_to_all<F: Future<Output = orchestrator::Result<()>> + Send + 'static>(
    mut targets: Vec<(Timestamp, String)>,
    selection: &Selection,
    at_a_time: usize,
    act: impl Fn(String) -> F + Send + 'static,
) -> Result<Json<Cleaned>, ApiError> {
    targets.sort();
    let mut body = Cleaned::default();
    body.done = targets.into_iter().map(|(_, name)| name).collect();
    body.dry_run = selection.dry_run;
    if body.dry_run {
        return Ok(Json(body));
    }
    let attempt = move |name: String| {
        let outcome = act(name.clone());
        async move { failure(outcome.await).map(|cause| (name, cause)) }
    };
    let work = stream::iter(body.done.clone()).map(attempt).buffer_unordered(at_a_time);
    let failures = tokio::spawn(work.collect::<Vec<_>>().in_current_span()).await;
    body.failed = failures.map_err(|_| Error::ShuttingDown)?.into_iter().flatten().collect();
    body.done.retain(|name| !body.failed.contains_key(name));
    Ok(Json(body))
}

/// Returns the error message if `outcome` is a failure. A target that another request has already killed,
/// paused or deleted counts as a success.
fn failure(outcome: orchestrator::Result<()>) -> Option<String> {
    match outcome.err()? {
        Error::Ended { .. }
        | Error::NoSuchSandbox(_)
        | Error::Template(TemplateError::NoSuchTemplate(_))
        | Error::Paused(_) => None,
        error => Some(error.with_causes()),
    }
}
