//! The routes for a sandbox's log.

use api_types::{LogEntries, LogEntry, LogLevel, LogLine, Logs};
use axum::Json;
use axum::extract::State;
use orchestrator::Level;
use serde::Deserialize;
use serde_json::json;
use utoipa::{IntoParams, ToSchema};

use crate::error::ApiError;
use crate::extract::{Query, SandboxId};
use crate::{Api, Shared};

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    /// The time to start from, in milliseconds since the Unix epoch.
    cursor: Option<i64>,
    /// The most entries to give.
    limit: Option<usize>,
    /// Whether to go from older to newer, as by default, or the other way.
    #[param(inline)]
    direction: Option<Direction>,
    /// The lowest level to give.
    level: Option<LogLevel>,
    /// Text that the message or a field must hold.
    search: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Direction {
    Forward,
    Backward,
}

/// Gives a sandbox's log: what was done to it, the commands that it ran, and its kernel's errors.
#[utoipa::path(
    get, path = "/v2/sandboxes/{id}/logs", operation_id = "getSandboxLogs", params(SandboxId, Filter),
    responses((status = 200, description = "The entries", body = LogEntries)),
)]
pub(crate) async fn entries(
    State(api): Shared,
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
pub(crate) struct FilterV1 {
    /// The time to start from, in milliseconds since the Unix epoch.
    start: Option<i64>,
    /// The most entries to give.
    limit: Option<usize>,
}

/// Gives a sandbox's log, for E2B's command line.
#[utoipa::path(
    get, path = "/sandboxes/{id}/logs", operation_id = "getSandboxLogsV1", params(SandboxId, FilterV1),
    responses((status = 200, description = "The entries, in two forms", body = Logs)),
)]
pub(crate) async fn lines(
    State(api): Shared,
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
    (entry.timestamp, entry.message, entry.fields) = (stored.at, stored.message, stored.fields);
    entry.level = if stored.level == Level::Info { LogLevel::Info } else { LogLevel::Warn };
    entry.fields.insert("logger".into(), stored.source);
    entry
}

fn line(entry: &LogEntry) -> LogLine {
    let mut object = json!(entry.fields);
    (object["level"], object["message"]) = (json!(entry.level), json!(entry.message));
    let mut line = LogLine::default();
    (line.timestamp, line.line) = (entry.timestamp, object.to_string());
    line
}
