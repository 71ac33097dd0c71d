//! What the server tells of a sandbox's past: its usage, and its log.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a sandbox used at one moment. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Metric {
    /// That moment.
    pub timestamp: Timestamp,
    /// The same, in seconds since the Unix epoch.
    pub timestamp_unix: i64,
    /// Its number of vCPUs.
    pub cpu_count: u32,
    /// The share of them all that was busy since the metric before, from 0 to 100.
    pub cpu_used_pct: f32,
    /// Memory that cannot be reclaimed.
    pub mem_used: u64,
    /// Memory that its kernel manages.
    pub mem_total: u64,
    /// Memory that caches files.
    pub mem_cache: u64,
    /// The part of its root filesystem that is in use.
    pub disk_used: u64,
    /// That filesystem's size.
    pub disk_total: u64,
}

/// `GET /sandboxes/metrics`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LatestMetrics {
    /// The latest metric of each sandbox that has one, by its id.
    pub sandboxes: BTreeMap<String, Metric>,
}

/// How much an entry of a log matters.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LogLevel {
    /// It is detail.
    Debug,
    /// All is well.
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
    /// When it happened.
    pub timestamp: Timestamp,
    /// How much it matters.
    pub level: LogLevel,
    /// What happened.
    pub message: String,
    /// Details. `logger` says who tells it: `lifecycle`, `process` or `kernel`.
    pub fields: BTreeMap<String, String>,
}

/// An entry, in the form that E2B's command line reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogLine {
    /// When it happened.
    pub timestamp: Timestamp,
    /// A JSON object of its level, message and fields.
    pub line: String,
}

/// `GET /sandboxes/{id}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Logs {
    /// The entries as lines, oldest first.
    pub logs: Vec<LogLine>,
    /// The same entries.
    pub log_entries: Vec<LogEntry>,
}

/// `GET /v2/sandboxes/{id}/logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct LogEntries {
    /// The entries, in the direction that was asked for.
    pub logs: Vec<LogEntry>,
}
