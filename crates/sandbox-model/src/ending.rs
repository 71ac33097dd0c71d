//! What is kept of a sandbox that has ended.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use snapshot_repo::SnapshotId;

use crate::incident::{Incident, IncidentKind};
use crate::log::LogEntry;
use crate::reason::{Cause, Reason};
use crate::record::{Record, RestorePoint};
use crate::sandbox::Sandbox;
use crate::volume::WriteBack;

/// A sandbox that has ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ended {
    /// The sandbox as it last was, without its tokens.
    pub sandbox: Sandbox,
    /// When it ended, or when the node found out.
    pub at: Timestamp,
    /// Why it ended.
    pub reason: Reason,
    /// What else is known about the reason.
    pub detail: Option<String>,
    /// The moment to which a restore would take it back, if it can be restored.
    pub restore_point: Option<Timestamp>,
    /// Whether its last disk was kept. If so, the sandbox's id can be given in place of a snapshot's
    /// name, to use that disk.
    pub has_final_disk: bool,
}

impl Ended {
    /// Whether the platform neither ended nor disturbed the sandbox, so that its rollout can be scored.
    pub fn is_sound(&self) -> bool {
        !self.reason.is_infrastructure()
            && self.sandbox.incidents.is_empty()
            && !self.sandbox.has_unsaved_writes()
    }
}

/// All that is known about how a sandbox ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExitReport {
    /// The sandbox, and why it ended.
    pub ended: Ended,
    /// The last output of its guest's console and of its VMM.
    pub console: String,
    /// Its log, oldest first.
    pub log: Vec<LogEntry>,
}

impl ExitReport {
    #[doc(hidden)]
    pub fn new(ended: Ended, console: String, log: Vec<LogEntry>) -> Self {
        Self { ended, console, log }
    }
}

/// What a node stores about a sandbox that has ended. This is a stored format: fields are only ever added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    /// The sandbox's last record. It has a restore point only if the sandbox can be restored.
    pub record: Record,
    /// When the sandbox ended, or when the node found out.
    pub at: Timestamp,
    /// Why it ended.
    pub reason: Reason,
    /// What else is known about the reason.
    pub detail: Option<String>,
    /// If the sandbox can be restored and was once paused: when that pause would have expired, in seconds since the
    /// Unix epoch. The node keeps this ending until then, even if it forgets other endings sooner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_until: Option<i64>,
    /// The sandbox's last disk, if it was kept. The database has it in a separate column, because it
    /// expires before the ending does.
    #[serde(skip)]
    pub final_disk: Option<SnapshotId>,
}

impl Ending {
    /// Makes the ending of `record`. It keeps the sandbox's secrets only if a restore may need them.
    pub fn new(mut record: Record, cause: Cause) -> Self {
        let Cause { reason, detail } = cause;
        record.placement = None;
        record.sandbox.note_write_back(WriteBack::Lost);
        if reason.was_requested() {
            record.restore_point = None;
            record.env_vars.clear();
            record.sandbox.drop_tokens();
        }
        let kept_until = end_of_retention(&record).map(Timestamp::as_second);
        let mut ending =
            Self { record, at: Timestamp::now(), reason, detail, kept_until, final_disk: None };
        if let Some(loss) = Incident::of_entry(&ending.log_entry()) {
            loss.add_to(&mut ending.record.sandbox.incidents);
        }
        ending
    }

    /// The disk that the guest's reboot or panic left. A restore prefers it to an earlier state.
    pub fn disk_to_boot(&self) -> Option<RestorePoint> {
        if !self.reason.leaves_disk_to_boot() {
            return None;
        }
        self.final_disk.map(|snapshot| RestorePoint { snapshot, as_of: self.at })
    }

    /// The last entry of the sandbox's log.
    pub fn log_entry(&self) -> LogEntry {
        let mut entry = if self.reason.is_infrastructure() {
            LogEntry::incident(IncidentKind::Lost, "ended")
        } else {
            LogEntry::lifecycle("ended")
        };
        entry = entry.with("cause", self.reason.name());
        if let Some(detail) = &self.detail {
            entry = entry.with("error", detail);
        }
        if self.reason.was_requested() { entry } else { entry.warning() }
    }
}

/// When the sandbox's last pause would have expired, or `Timestamp::MAX` if never. Returns `None` if the sandbox has
/// had no pause, or cannot be restored.
fn end_of_retention(record: &Record) -> Option<Timestamp> {
    record.restore_point?;
    let paused_at = record.last_pause?;
    let lifecycle = record.sandbox.lifecycle;
    let retained_until = lifecycle.retention.and_then(|time| paused_at.checked_add(time).ok());
    Some(retained_until.into_iter().chain(lifecycle.end_of_life).min().unwrap_or(Timestamp::MAX))
}

impl From<Ending> for Ended {
    fn from(ending: Ending) -> Self {
        let restore_point = ending.disk_to_boot().or(ending.record.restore_point);
        let mut sandbox = ending.record.sandbox;
        sandbox.drop_tokens();
        Self {
            sandbox,
            at: ending.at,
            reason: ending.reason,
            detail: ending.detail,
            restore_point: restore_point.map(|point| point.as_of),
            has_final_disk: ending.final_disk.is_some(),
        }
    }
}
