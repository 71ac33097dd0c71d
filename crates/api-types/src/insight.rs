//! A sandbox's resource metrics and its log.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A sample of a sandbox's resource usage. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Metric {
    /// When the sample was taken.
    pub timestamp: Timestamp,
    /// The same time, in seconds since the Unix epoch.
    pub timestamp_unix: i64,
    /// The sandbox's number of vCPUs.
    pub cpu_count: u32,
    /// The CPU usage since the previous sample, as a percentage of all vCPUs, from 0 to 100.
    pub cpu_used_pct: f32,
    /// The memory that is in use and cannot be reclaimed.
    pub mem_used: u64,
    /// The total memory that the guest's kernel manages.
    pub mem_total: u64,
    /// The memory in the guest's page cache.
    pub mem_cache: u64,
    /// The space in use on the root filesystem.
    pub disk_used: u64,
    /// The size of the root filesystem.
    pub disk_total: u64,
}

/// The response to `GET /sandboxes/metrics`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LatestMetrics {
    /// The latest sample of each sandbox that has one, by sandbox id.
    pub sandboxes: BTreeMap<String, Metric>,
}

/// The severity of a log entry.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogLevel {
    /// Detail for debugging.
    Debug,
    /// A normal event.
    #[default]
    Info,
    /// Something went wrong.
    Warn,
    /// Something went badly wrong.
    Error,
}

/// One entry of a sandbox's log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogEntry {
    /// When the event happened.
    pub timestamp: Timestamp,
    /// The entry's severity.
    pub level: LogLevel,
    /// What happened.
    pub message: String,
    /// Details of the event. `logger` names the source: `lifecycle`, `process` or `kernel`.
    pub fields: BTreeMap<String, String>,
}

/// A log entry, in the format that E2B's command line reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogLine {
    /// When the event happened.
    pub timestamp: Timestamp,
    /// The entry's level, message and fields, encoded as a JSON object.
    pub line: String,
}

/// The response to `GET /sandboxes/{id}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Logs {
    /// The entries as lines, oldest first.
    pub logs: Vec<LogLine>,
    /// The same entries, in structured form.
    pub log_entries: Vec<LogEntry>,
}

/// The response to `GET /v2/sandboxes/{id}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogEntries {
    /// The entries, in the direction that was asked for.
    pub logs: Vec<LogEntry>,
}
