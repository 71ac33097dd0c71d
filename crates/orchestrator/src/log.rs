//! A sandbox's log: what the node did to it, and what its guest told of itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use envd_proto::report::Event;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::warn_if_failed;
use crate::node::Node;

/// How many of the node's latest entries are kept for a sandbox, and how many of its guest's.
pub(crate) const MAX_ENTRIES: u32 = 1000;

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

/// One entry of a sandbox's log. It is a stored format: its fields are only ever added to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogEntry {
    /// When it happened.
    pub at: Timestamp,
    /// How much it matters.
    pub level: Level,
    /// `lifecycle` for the node's own entries. `process` and `kernel` are the guest's word, which
    /// its workload can forge.
    pub source: String,
    /// What happened.
    pub message: String,
    /// Details.
    pub fields: BTreeMap<String, String>,
}

/// A way in which the platform can disturb a sandbox, and so its rollout.
#[derive(Clone, Copy)]
pub(crate) enum Incident {
    DiskFull,
    Drain,
    IoError,
    Lost,
    MemoryPressure,
    RepositoryStall,
    ServerDown,
    VmmHung,
}

const INCIDENT: &str = "incident";

impl LogEntry {
    /// If it tells of a way in which the platform disturbed the sandbox, that way's name.
    pub fn incident_kind(&self) -> Option<&str> {
        self.fields.get(INCIDENT).filter(|_| self.source == "lifecycle").map(String::as_str)
    }

    pub(crate) fn incident(kind: Incident, message: &str) -> Self {
        let name = match kind {
            Incident::DiskFull => "disk_full",
            Incident::Drain => "drain",
            Incident::IoError => "io_error",
            Incident::Lost => "lost",
            Incident::MemoryPressure => "memory_pressure",
            Incident::RepositoryStall => "repository_stall",
            Incident::ServerDown => "server_down",
            Incident::VmmHung => "vmm_hung",
        };
        Self::lifecycle(message).with(INCIDENT, name).warning()
    }

    pub(crate) fn lifecycle(message: &str) -> Self {
        let (source, message) = ("lifecycle".into(), message.into());
        Self { at: Timestamp::now(), level: Level::Info, source, message, fields: BTreeMap::new() }
    }

    pub(crate) fn with(mut self, field: &str, value: impl ToString) -> Self {
        self.fields.insert(field.to_owned(), value.to_string());
        self
    }

    pub(crate) fn warning(self) -> Self {
        Self { level: Level::Warn, ..self }
    }

    /// A guest can neither speak for the node, nor date an event outside of its sandbox's life.
    pub(crate) fn of_guest(event: Event, created_at: Timestamp) -> Self {
        let now = Timestamp::now();
        let at = Timestamp::UNIX_EPOCH.checked_add(event.since_epoch).unwrap_or(now);
        Self {
            at: at.max(created_at).min(now),
            level: if event.warning { Level::Warn } else { Level::Info },
            source: if event.source == "kernel" { "kernel" } else { "process" }.into(),
            message: event.message,
            fields: event.fields,
        }
    }
}

/// Adds the node's own entry to a sandbox's log, and to the server's.
pub(crate) async fn note(node: &Arc<Node>, id: &str, entry: LogEntry) {
    announce(&entry);
    let id = id.to_owned();
    let added =
        node.blocking(move |node| node.store.database(|db| db.add_to_log(&id, &[entry], None)));
    warn_if_failed("add to a sandbox's log", added.await);
}

/// Adds it to the server's alone.
pub(crate) fn announce(entry: &LogEntry) {
    // The server's log takes only fields whose names are known when it is compiled.
    let field = |name| entry.fields.get(name).map(String::as_str);
    let [template, parent, snapshot, mode, cause, agent, error] =
        ["template", "parent", "snapshot", "mode", "cause", "agent", "error"].map(field);
    match entry.level {
        Level::Info => tracing::info!(template, parent, snapshot, mode, cause, "{}", entry.message),
        Level::Warn => tracing::warn!(mode, cause, agent, error, "{}", entry.message),
    }
}
