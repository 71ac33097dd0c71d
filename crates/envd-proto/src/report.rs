//! What a guest tells its host about itself, when [asked](crate::control::REPORT).
//!
//! Like all control messages, these only ever gain optional fields.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The most events in one report, which is also the most that envd keeps.
pub const MAX_EVENTS: usize = 1000;

/// The most bytes in one report, as JSON. The events that do not fit are left for the next.
pub const MAX_REPORT: usize = 256 << 10;

/// The most bytes in an event's message and fields together.
pub const MAX_EVENT_TEXT: usize = 4096;

/// The question.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Request {
    /// The number of the last event that the host has. envd may forget it, and all before it.
    pub after: u64,
}

/// The answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// What the machine uses now.
    pub usage: Usage,
    /// What has happened, oldest first.
    pub events: Vec<Event>,
    /// The number of the latest event, which may not have fitted.
    pub latest: u64,
}

/// How much of its machine a guest uses. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Usage {
    /// The share of all CPUs that was busy since the last report or init, from 0 to 100.
    pub cpu_percent: f32,
    /// Memory that the kernel manages.
    pub memory_total: u64,
    /// The part of that which cannot be reclaimed.
    pub memory_used: u64,
    /// The part that caches files.
    pub memory_cached: u64,
    /// The root filesystem's size.
    pub disk_total: u64,
    /// The part of that which is in use.
    pub disk_used: u64,
}

/// What keeps a guest from being idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Activity {
    /// The commands that envd has started, and that still run.
    pub commands: usize,
    /// Its TCP connections with the world outside, open or opening.
    pub connections: usize,
    /// How long its CPUs have been busy since it booted, in all.
    pub busy: Duration,
    /// How long they have had work, by the clock. Unlike `busy`, which counts ticks, it includes the
    /// time for which the host did not run them.
    pub awake: Duration,
}

/// Something that happened in a guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// Counts from 1, since the guest booted or became another sandbox. A gap means lost events.
    pub number: u64,
    /// When, as the time since the Unix epoch on the guest's clock.
    pub since_epoch: Duration,
    /// Whether it tells of trouble.
    pub warning: bool,
    /// What tells it: `process` or `kernel`.
    pub source: String,
    /// What happened.
    pub message: String,
    /// Details, such as `pid`.
    pub fields: BTreeMap<String, String>,
}
