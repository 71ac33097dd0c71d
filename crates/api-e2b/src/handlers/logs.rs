//! The routes for a sandbox's log.

use api_types::{LogEntries, LogEntry, LogLevel, LogLine, Logs};
use axum::Json;
use axum::extract::State;
use orchestrator::Level;
use serde::Deserialize;
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use crate::auth::Access;
use crate::error::ApiError;
use crate::extract::{Query, SandboxId};
use crate::route::{Route, Routing, route};
use crate::state::{Api, ApiState};

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// The time to start from, in milliseconds since the Unix epoch.
    cursor: Option<i64>,
    /// The maximum number of entries to return. By default there is no limit.
    limit: Option<usize>,
    /// `forward`, the default, returns the oldest entries first. `backward` returns the newest first.
    #[param(inline)]
    direction: Option<Direction>,
    /// Return only entries of this level or higher.
    level: Option<LogLevel>,
    /// Return only entries that contain this text in their message or in a field.
    search: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

pub(super) const ENTRIES: Route = route!(entries, Access::Operator, Routing::BySandbox);

/// Returns a sandbox's log: the operations on it, the commands that it ran, and its kernel's errors.
#[utoipa::path(
    get, path = "/v2/sandboxes/{id}/logs", operation_id = "getSandboxLogs", params(SandboxId, Filter),
    responses((status = 200, description = "The log entries", body = LogEntries)),
)]
async fn entries(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Query(filter): Query<Filter>,
) -> Result<Json<LogEntries>, ApiError> {
    let mut body = LogEntries::default();
    body.logs = filter.read(&api, &id).await?;
    Ok(Json(body))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct FilterV1 {
    /// The time to start from, in milliseconds since the Unix epoch.
    start: Option<i64>,
    /// The maximum number of entries to return. By default there is no limit.
    limit: Option<usize>,
}

pub(super) const LINES: Route = route!(lines, Access::Operator, Routing::BySandbox);

/// Returns a sandbox's log in the format that E2B's CLI reads.
#[utoipa::path(
    get, path = "/sandboxes/{id}/logs", operation_id = "getSandboxLogsV1", params(SandboxId, FilterV1),
    responses((status = 200, description = "The log entries, both as objects and as lines of JSON text", body = Logs)),
)]
async fn lines(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Query(FilterV1 { start, limit }): Query<FilterV1>,
) -> Result<Json<Logs>, ApiError> {
    let mut body = Logs::default();
    body.log_entries = Filter { cursor: start, limit, ..Filter::default() }.read(&api, &id).await?;
    body.logs = body.log_entries.iter().map(line).collect();
    Ok(Json(body))
}

impl Filter {
    async fn read(&self, api: &Api, id: &str) -> Result<Vec<LogEntry>, ApiError> {
        let mut entries: Vec<_> = api.node.log(id).await?.into_iter().map(entry).collect();
        let backward = self.direction == Some(Direction::Backward);
        if backward {
            entries.reverse();
        }
        entries.retain(|entry| {
            let time = entry.timestamp.as_millisecond();
            let mut texts = entry.fields.values().chain([&entry.message]);
            self.cursor.is_none_or(|cursor| if backward { time <= cursor } else { time >= cursor })
                && self.level.is_none_or(|level| entry.level >= level)
                && self.search.as_ref().is_none_or(|wanted| texts.any(|it| it.contains(wanted)))
        });
        entries.truncate(self.limit.unwrap_or(usize::MAX));
        Ok(entries)
    }
}

fn entry(stored: orchestrator::LogEntry) -> LogEntry {
    let mut entry = LogEntry::default();
    entry.timestamp = stored.at;
    entry.message = stored.message;
    entry.fields = stored.fields;
    entry.level = if stored.level == Level::Info { LogLevel::Info } else { LogLevel::Warn };
    entry.fields.insert("logger".into(), stored.source);
    entry
}

fn line(entry: &LogEntry) -> LogLine {
    let mut object = json!(entry.fields);
    object["level"] = json!(entry.level);
    object["message"] = json!(entry.message);
    let mut line = LogLine::default();
    line.timestamp = entry.timestamp;
    line.line = object.to_string();
    line
}
