//! What a guest tells its host about itself, when [asked](crate::control::REPORT).
//!
//! Like all control messages, these only ever gain optional fields.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The maximum number of events in one report. envd also keeps no more than this many.
pub const MAX_EVENTS: usize = 1000;

/// The maximum size of one report's JSON, in bytes. Events that do not fit are left for the next report.
pub const MAX_REPORT: usize = 256 << 10;

/// The maximum combined size of an event's message and fields, in bytes.
pub const MAX_EVENT_TEXT: usize = 4096;

/// A host's request for a [`Report`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Request {
    /// The number of the last event that the host has received. envd may discard that event and all earlier
    /// ones.
    pub after: u64,
}

/// The guest's resource usage and recent events.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The guest's current resource usage.
    pub usage: Usage,
    /// What has happened, oldest first.
    pub events: Vec<Event>,
    /// The number of the latest event, even if that event did not fit in this report.
    pub latest: u64,
}

/// How much of its machine a guest uses. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Usage {
    /// The percentage of all CPUs' time that was busy since an earlier report, from 0 to 100. It is 0 in a
    /// sandbox's first report.
    pub cpu_percent: f32,
    /// Memory that the kernel manages.
    pub memory_total: u64,
    /// The part of `memory_total` that cannot be reclaimed.
    pub memory_used: u64,
    /// The part of `memory_total` that caches files.
    pub memory_cached: u64,
    /// The root filesystem's size.
    pub disk_total: u64,
    /// The part of `disk_total` that is in use.
    pub disk_used: u64,
}

/// The signs of activity from which a host decides whether a guest is idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Activity {
    /// The number of commands that envd has started and that are still running, apart from the template's
    /// start command.
    pub commands: usize,
    /// The number of TCP connections to the outside world that are established or being opened.
    pub connections: usize,
    /// How long the guest's CPUs have been busy since boot, summed over all CPUs.
    pub busy: Duration,
    /// The guest's uptime minus its idle time, summed over all its CPUs. This always includes the time in which
    /// a CPU had work but the host did not run it, which `busy` may leave out.
    pub awake: Duration,
}

/// The background jobs in a guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Jobs {
    /// The number of processes that will go on by themselves, as when a timer fires. Servers are not counted.
    pub pending: usize,
    /// Whether it is certain that no process waits for a timer, not even a server.
    pub has_no_timers: bool,
}

/// Something that happened in a guest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// The event's sequence number. Numbering starts at 1 when the guest boots, and again when an init call
    /// gives the guest a different sandbox id. A gap means that events were lost.
    pub number: u64,
    /// When the event happened, as the time since the Unix epoch on the guest's clock.
    pub since_epoch: Duration,
    /// Whether the event reports a problem.
    pub warning: bool,
    /// Where the event comes from: `process` or `kernel`.
    pub source: String,
    /// What happened.
    pub message: String,
    /// Details, such as `pid`.
    pub fields: BTreeMap<String, String>,
}
