//! The routes for the CPU, memory and disk usage of sandboxes.

use api_types::{LatestMetrics, Metric};
use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use orchestrator::{Error, Sample};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::error::ApiError;
use crate::extract::{Query, SandboxId};
use crate::route::{Merge, Route, Routing, route};
use crate::state::ApiState;

const MAX_SANDBOXES: usize = 100;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Period {
    /// The start of the period, in seconds since the Unix epoch.
    start: Option<i64>,
    /// The end of the period, in seconds since the Unix epoch.
    end: Option<i64>,
}

pub(super) const SERIES: Route = route!(series, Access::Operator, Routing::BySandbox);

/// Returns samples of a sandbox's CPU, memory and disk usage up to now, oldest first.
#[utoipa::path(
    get, path = "/sandboxes/{id}/metrics", operation_id = "getSandboxMetrics", params(SandboxId, Period),
    responses((status = 200, description = "The samples", body = [Metric])),
)]
async fn series(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Query(Period { start, end }): Query<Period>,
) -> Result<Json<Vec<Metric>>, ApiError> {
    let period = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
    if period.is_empty() {
        return Err(ApiError::bad_request("start is after end"));
    }
    let series = api.node.usage(&id).await?.into_iter().map(metric);
    Ok(Json(series.filter(|metric| period.contains(&metric.timestamp_unix)).collect()))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Selection {
    /// The ids of up to 100 sandboxes, separated by commas.
    sandbox_ids: String,
}

pub(super) const LATEST: Route =
    route!(latest, Access::Operator, Routing::FanOut(Merge::LatestMetrics));

/// Returns the current CPU, memory and disk usage of several sandboxes.
///
/// Sandboxes that do not exist are left out.
#[utoipa::path(
    get, path = "/sandboxes/metrics", operation_id = "getLatestMetrics", params(Selection),
    responses((status = 200, description = "The latest sample of each sandbox", body = LatestMetrics)),
)]
async fn latest(
    State(api): ApiState,
    Query(selection): Query<Selection>,
) -> Result<Json<LatestMetrics>, ApiError> {
    let ids: Vec<_> = selection.sandbox_ids.split_terminator(',').collect();
    if ids.len() > MAX_SANDBOXES {
        let count = ids.len();
        return Err(ApiError::bad_request(format!(
            "{count} sandbox_ids are more than the limit of {MAX_SANDBOXES}"
        )));
    }
    let mut body = LatestMetrics::default();
    for (id, series) in ids.iter().zip(join_all(ids.iter().map(|id| api.node.usage(id))).await) {
        match series {
            Err(Error::NoSuchSandbox(_) | Error::Ended { .. } | Error::Moved(_)) => {}
            series => body.sandboxes.extend(series?.pop().map(|it| (id.to_string(), metric(it)))),
        }
    }
    Ok(Json(body))
}

fn metric(sample: Sample) -> Metric {
    let mut metric = Metric::default();
    metric.timestamp = sample.at;
    metric.timestamp_unix = sample.at.as_second();
    metric.cpu_count = sample.cpus;
    metric.cpu_used_pct = sample.cpu_percent;
    metric.mem_used = sample.memory_used;
    metric.mem_total = sample.memory_total;
    metric.disk_used = sample.disk_used;
    metric.disk_total = sample.disk_total;
    metric.mem_cache = sample.memory_cached;
    metric
}
