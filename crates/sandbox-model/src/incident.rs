//! The ways in which the platform can disturb a sandbox, and so spoil its rollout.
//!
//! An incident is a loss, a request that the platform broke, or a long stall on the host's side while a request
//! was open. The host decides that from what it observes itself, and never from what a guest says.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::log::LogEntry;

/// The field that marks the log entry of an incident, and that gives its kind.
const KIND_FIELD: &str = "incident";
/// How many incidents a sandbox keeps. Past that, only one of a new kind is added.
const MAX_INCIDENTS: usize = 16;

/// One disturbance of a sandbox. This is a stored format: fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Incident {
    /// When the node noticed.
    pub at: Timestamp,
    /// Its kind, such as `lost`. A later release may have stored a kind that this one does not know.
    pub kind: String,
    /// What happened.
    pub message: String,
}

/// The kinds of [`Incident`] that this release records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IncidentKind {
    /// A write waited for space on the host's disk.
    DiskFull,
    /// A drain broke one of the sandbox's requests or connections.
    Drain,
    /// Storage gave the guest an I/O error. Only this kind can leave damage in the guest's state.
    IoError,
    /// The sandbox ended through the platform's fault.
    Lost,
    /// The node paused the sandbox because the host was short of memory.
    MemoryPressure,
    /// The process that relays some of the sandbox's outbound connections died, or could not be started.
    RelayCrash,
    /// A read waited for the repository.
    RepositoryStall,
    /// A server or a gateway died while it carried a request for the sandbox.
    ServerCrash,
    /// The sandbox's deadline passed while no server ran, or its node was stopped while a request was open.
    ServerDown,
    /// A server or a gateway stood still while it carried a request for the sandbox.
    ServerStall,
    /// The storage process did not answer, or a write waited for the host's disk.
    StorageStall,
    /// The sandbox's VMM was frozen, or blocked in the host's kernel.
    VmmHung,
    /// The sandbox's VMM got next to no CPU time.
    VmmStarved,
    /// A request waited for the sandbox to be moved or woken.
    WakeStall,
}

impl IncidentKind {
    /// Its name in the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::DiskFull => "disk_full",
            Self::Drain => "drain",
            Self::IoError => "io_error",
            Self::Lost => "lost",
            Self::MemoryPressure => "memory_pressure",
            Self::RelayCrash => "relay_crash",
            Self::RepositoryStall => "repository_stall",
            Self::ServerCrash => "server_crash",
            Self::ServerDown => "server_down",
            Self::ServerStall => "server_stall",
            Self::StorageStall => "storage_stall",
            Self::VmmHung => "vmm_hung",
            Self::VmmStarved => "vmm_starved",
            Self::WakeStall => "wake_stall",
        }
    }
}

/// For the node's own crates.
#[doc(hidden)]
impl Incident {
    pub fn now(kind: IncidentKind, message: impl Into<String>) -> Self {
        Self { at: Timestamp::now(), kind: kind.name().into(), message: message.into() }
    }

    pub fn is(&self, kind: IncidentKind) -> bool {
        self.kind == kind.name()
    }

    /// Adds this to a sandbox's incidents, unless there are many already, and one of them is of this kind.
    pub fn add_to(self, incidents: &mut Vec<Self>) {
        if incidents.len() < MAX_INCIDENTS || incidents.iter().all(|it| it.kind != self.kind) {
            incidents.push(self);
        }
    }

    /// Reads an incident from the log entry that tells of it.
    pub fn of_entry(entry: &LogEntry) -> Option<Self> {
        let kind = entry.incident_kind()?.to_owned();
        let details = ["cause", "error"].into_iter().filter_map(|name| entry.fields.get(name));
        let message = details.fold(entry.message.clone(), |all, it| format!("{all}: {it}"));
        Some(Self { at: entry.at, kind, message })
    }
}

impl LogEntry {
    /// The name of the incident, if this entry says that the platform disturbed the sandbox.
    pub fn incident_kind(&self) -> Option<&str> {
        if self.is_from_guest() {
            return None;
        }
        self.fields.get(KIND_FIELD).map(String::as_str)
    }

    /// A warning that the platform disturbed the sandbox.
    #[doc(hidden)]
    pub fn incident(kind: IncidentKind, message: &str) -> Self {
        Self::lifecycle(message).with(KIND_FIELD, kind.name()).warning()
    }
}
