//! What is kept of a sandbox that has ended. [`Ending`] is a stored format: its fields are only ever
//! added to.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snapshot_repo::SnapshotId;
use vmm::Exit;

use crate::log::{Incident, LogEntry};
use crate::sandbox::{Durable, Record, Sandbox};

/// Why a sandbox ended. It displays as a clause, such as `its VMM crashed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// A client asked for it.
    Killed,
    /// Its deadline, its retention or its lifetime ran out.
    TimedOut,
    /// Its kernel panicked.
    GuestPanic,
    /// Its guest halted, powered off or rebooted.
    GuestShutdown,
    /// Its VMM crashed, or something on the host killed that.
    VmmCrash,
    /// The host's kernel killed its VMM, or its time ran out while it was paused to prevent that.
    HostOutOfMemory,
    /// Its disk or its memory could not be served.
    StorageFailure,
    /// Its host went down while it ran.
    NodeLost,
}

impl Reason {
    pub(crate) const ALL: [Self; 8] = [
        Self::Killed,
        Self::TimedOut,
        Self::GuestPanic,
        Self::GuestShutdown,
        Self::VmmCrash,
        Self::HostOutOfMemory,
        Self::StorageFailure,
        Self::NodeLost,
    ];

    /// Its name in the API and the metrics, such as `vmm_crash`.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// Whether the platform is to blame, and not the workload or its owner.
    pub fn is_infrastructure(self) -> bool {
        !matches!(self, Self::Killed | Self::TimedOut | Self::GuestPanic | Self::GuestShutdown)
    }

    /// Whether the guest's own kernel ended it, and so left a disk that a real machine would boot again.
    pub(crate) fn leaves_disk_to_boot(self) -> bool {
        matches!(self, Self::GuestPanic | Self::GuestShutdown)
    }

    /// Whether its owner asked for this end. Any other can be undone.
    fn was_ordered(self) -> bool {
        matches!(self, Self::Killed | Self::TimedOut)
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Killed => ("killed", "it was killed"),
            Self::TimedOut => ("timed_out", "its time was up"),
            Self::GuestPanic => ("guest_panic", "its kernel panicked"),
            Self::GuestShutdown => ("guest_shutdown", "its guest shut down"),
            Self::VmmCrash => ("vmm_crash", "its VMM crashed"),
            Self::HostOutOfMemory => ("host_out_of_memory", "its host ran out of memory"),
            Self::StorageFailure => ("storage_failure", "its storage failed"),
            Self::NodeLost => ("node_lost", "its node went down"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().1)
    }
}

/// A reason, and what else is known.
pub(crate) struct Cause(pub(crate) Reason, pub(crate) Option<String>);

impl Cause {
    pub(crate) fn storage_died() -> Self {
        Self(Reason::StorageFailure, Some("the storage process died".into()))
    }

    /// A guest that was given an I/O error is not blamed for what it then did.
    pub(crate) fn of_exit(exit: Exit, storage_fault: Option<String>) -> Self {
        match exit {
            Exit::OutOfMemory => Self(Reason::HostOutOfMemory, None),
            _ if storage_fault.is_some() => Self(Reason::StorageFailure, storage_fault),
            Exit::Panic => Self(Reason::GuestPanic, None),
            Exit::Shutdown => Self(Reason::GuestShutdown, None),
            Exit::Crash(detail) => Self(Reason::VmmCrash, Some(detail)),
            _ => Self(Reason::VmmCrash, None),
        }
    }
}

/// A sandbox that has ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ended {
    /// As it last was, without its tokens.
    pub sandbox: Sandbox,
    /// When it ended, or when the node found that out.
    pub at: Timestamp,
    /// Why.
    pub reason: Reason,
    /// What else is known of that.
    pub detail: Option<String>,
    /// The moment to which a [restore](crate::Orchestrator::restore) takes it back, if it can.
    pub restore_point: Option<Timestamp>,
    /// Whether its id names its last disk, as a snapshot's name would.
    pub has_final_disk: bool,
}

/// All that is known of how a sandbox came to end.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Account {
    /// The ending itself.
    pub ended: Ended,
    /// The last of what its guest's console and its VMM printed.
    pub console: String,
    /// Its log, oldest first.
    pub log: Vec<LogEntry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ending {
    /// It has a durable snapshot only if the sandbox can be restored.
    pub(crate) record: Record,
    pub(crate) at: Timestamp,
    pub(crate) reason: Reason,
    pub(crate) detail: Option<String>,
    /// The second of Unix time until which it is kept for the sake of a pause, whatever the node's history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kept_until: Option<i64>,
    /// It has a column of its own, since it expires sooner.
    #[serde(skip)]
    pub(crate) final_disk: Option<SnapshotId>,
}

impl Ending {
    /// Keeps no secret that a restore does not need.
    pub(crate) fn new(mut record: Record, Cause(reason, detail): Cause) -> Self {
        record.placement = None;
        if reason.was_ordered() {
            record.durable = None;
            record.env_vars.clear();
            record.sandbox.drop_tokens();
        }
        let lifecycle = record.sandbox.lifecycle;
        let kept_until = record.last_pause.filter(|_| record.durable.is_some()).map(|paused| {
            let retained = lifecycle.retention.and_then(|time| paused.checked_add(time).ok());
            retained
                .into_iter()
                .chain(lifecycle.end_of_life)
                .min()
                .unwrap_or(Timestamp::MAX)
                .as_second()
        });
        Self { record, at: Timestamp::now(), reason, detail, kept_until, final_disk: None }
    }

    /// The disk that its guest's reboot or panic left, which a restore prefers to an earlier state.
    pub(crate) fn disk_to_boot(&self) -> Option<Durable> {
        let disk = self.final_disk.filter(|_| self.reason.leaves_disk_to_boot());
        disk.map(|snapshot| Durable { snapshot, since: self.at })
    }

    /// The last entry of its log.
    pub(crate) fn entry(&self) -> LogEntry {
        let entry = match self.reason.is_infrastructure() {
            true => LogEntry::incident(Incident::Lost, "ended"),
            false => LogEntry::lifecycle("ended"),
        };
        let mut entry = entry.with("cause", self.reason.name());
        entry.fields.extend(self.detail.clone().map(|detail| ("error".into(), detail)));
        if self.reason.was_ordered() { entry } else { entry.warning() }
    }
}

impl From<Ending> for Ended {
    fn from(ending: Ending) -> Self {
        let restore_point = ending.disk_to_boot().or(ending.record.durable).map(|it| it.since);
        let Ending { mut record, at, reason, detail, final_disk, .. } = ending;
        record.sandbox.drop_tokens();
        Self {
            sandbox: record.sandbox,
            at,
            reason,
            detail,
            restore_point,
            has_final_disk: final_disk.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_is_stored_under_its_name() {
        for reason in Reason::ALL {
            assert_eq!(serde_json::to_value(reason).unwrap(), reason.name());
        }
    }

    #[test]
    fn a_panic_after_an_io_error_is_not_the_guests_fault() {
        let Cause(reason, _) = Cause::of_exit(Exit::Panic, Some("a damaged layer".into()));
        assert_eq!(reason, Reason::StorageFailure);
        assert!(!Cause::of_exit(Exit::Panic, None).0.is_infrastructure());
    }
}
