//! The entries of a sandbox's log: what the node did to the sandbox, and what its guest reported.

use std::collections::BTreeMap;

use envd_proto::report::Event;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const NODE_SOURCE: &str = "lifecycle";
const NETWORK_SOURCE: &str = "network";

/// How much an entry matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// All is well.
    Info,
    /// Something went wrong.
    Warn,
}

/// One entry of a sandbox's log. This is a stored format: fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogEntry {
    /// When it happened.
    pub at: Timestamp,
    /// How much it matters.
    pub level: Level,
    /// `lifecycle` for the node's own entries, and `network` for what it has refused the guest. Entries from `process` and `kernel` come from the guest,
    /// so the workload can forge them.
    pub source: String,
    /// What happened.
    pub message: String,
    /// Details, by name.
    pub fields: BTreeMap<String, String>,
}

impl LogEntry {
    /// Whether the guest's kernel says in this entry that it killed a process for lack of memory.
    pub fn is_oom_kill(&self) -> bool {
        self.source == "kernel" && self.message.contains("Killed process")
    }
}

/// For the node's own crates.
#[doc(hidden)]
impl LogEntry {
    /// An entry of the node's own, dated now.
    pub fn lifecycle(message: &str) -> Self {
        Self {
            at: Timestamp::now(),
            level: Level::Info,
            source: NODE_SOURCE.into(),
            message: message.into(),
            fields: BTreeMap::new(),
        }
    }

    /// A warning that the sandbox's network has refused something, dated now.
    pub fn refusal(message: String) -> Self {
        Self { source: NETWORK_SOURCE.into(), message, ..Self::lifecycle("") }.warning()
    }

    /// Whether it is such a warning.
    pub fn is_refusal(&self) -> bool {
        self.source == NETWORK_SOURCE
    }

    /// Converts an event that a guest reported. The guest is not trusted, so it can neither pose as the
    /// node nor date an event outside its sandbox's life.
    pub fn of_guest(event: Event, sandbox_created_at: Timestamp) -> Self {
        let now = Timestamp::now();
        let at = Timestamp::UNIX_EPOCH.checked_add(event.since_epoch).unwrap_or(now);
        Self {
            at: at.max(sandbox_created_at).min(now),
            level: if event.warning { Level::Warn } else { Level::Info },
            source: if event.source == "kernel" { "kernel" } else { "process" }.into(),
            message: event.message,
            fields: event.fields,
        }
    }

    /// Adds a field.
    pub fn with(mut self, field: &str, value: impl ToString) -> Self {
        self.fields.insert(field.to_owned(), value.to_string());
        self
    }

    /// Raises the level to [`Level::Warn`].
    pub fn warning(self) -> Self {
        Self { level: Level::Warn, ..self }
    }

    /// Whether the guest wrote it, and not the node.
    pub fn is_from_guest(&self) -> bool {
        self.source != NODE_SOURCE && !self.is_refusal()
    }
}
