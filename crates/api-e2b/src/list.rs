//! The routes that list sandboxes.

use api_types::SandboxDetail;
use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use orchestrator::Sandbox;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::error::ApiError;
use crate::extract::Query;
use crate::paging::{Order, Page, Paging};
use crate::snapshots::is_named;
use crate::{Shared, present};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Filter {
    metadata: Option<String>,
    /// States, joined by commas.
    state: Option<String>,
    started_after: Option<Timestamp>,
    template: Option<String>,
    #[serde(default)]
    order: Order,
}

/// `GET /sandboxes`, which has no pages and no paused sandboxes.
pub(crate) async fn running(
    State(api): Shared,
    Query(mut filter): Query<Filter>,
) -> Result<Json<Vec<SandboxDetail>>, ApiError> {
    filter.state = Some("running".into());
    let mut sandboxes = filter.apply(api.node.list())?;
    sandboxes.sort_by_key(|sandbox| std::cmp::Reverse(sandbox.created_at));
    Ok(Json(sandboxes.into_iter().map(|sandbox| api.listed(sandbox)).collect()))
}

pub(crate) async fn page(
    State(api): Shared,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Page<SandboxDetail>, ApiError> {
    let sandboxes = filter.apply(api.node.list())?;
    let page =
        paging.cut(sandboxes, filter.order, |sandbox| (sandbox.created_at, sandbox.id.clone()))?;
    Ok(page.map(|sandbox| api.listed(sandbox)))
}

impl Filter {
    fn apply(&self, mut sandboxes: Vec<Sandbox>) -> Result<Vec<Sandbox>, ApiError> {
        let metadata = decode_metadata(self.metadata.as_deref().unwrap_or_default());
        let states = self.state.as_deref().unwrap_or_default().split_terminator(',');
        let states = states.map(parse_state).collect::<Result<Vec<_>, _>>()?;
        sandboxes.retain(|sandbox| {
            metadata.iter().all(|(key, value)| sandbox.metadata.get(key) == Some(value))
                && (states.is_empty() || states.contains(&present::state_of(sandbox)))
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
fn decode_metadata(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}
