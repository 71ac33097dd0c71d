//! The state machine of a sandbox. It is pure: it touches no VM, clock or lock.
//!
//! ```text
//!               pause; the deadline, with OnTimeout::Pause
//!            ┌───────────────────────────────────────────┐
//!            │                                           ▼
//! create ─► Running ◄─── resume; connect; traffic ──── Paused
//!            │                                           │
//!            │ kill; the VM's exit;                      │ kill;
//!            │ the deadline, with OnTimeout::Kill        │ the end of its retention
//!            └───────────────► (ended) ◄─────────────────┘
//! ```
//!
//! A sandbox that has a maximum lifetime also ends when that runs out, in either state.
//!
//! The node may pause a sandbox without being asked: see [`AutoPause`]. The sandbox then behaves as if it
//! were running. Its deadline stands, and a request for its guest resumes it.
//!
//! There are no states in between, such as "pausing". A sandbox's actor finishes one step before it takes
//! the next event, and a step that fails leaves the sandbox where it was.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::options::{Pause, Resume};
use crate::reason::Reason;
use crate::scope::{OnTimeout, Scope};

/// Whether a sandbox has a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// The sandbox has a VM.
    Running,
    /// The sandbox is a snapshot, and costs only disk space.
    Paused,
}

/// Why the node paused a sandbox that its client wants to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AutoPause {
    /// The host was short of memory.
    MemoryPressure,
    /// The sandbox had nothing to do. It keeps its share of the node's capacity, so it can always be resumed.
    Idle,
}

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lifecycle {
    /// Whether it has a VM.
    pub state: State,
    /// When it will stop running. For a paused sandbox, when it was paused. An auto-pause leaves the deadline as it is.
    pub deadline: Timestamp,
    /// What happens at the deadline.
    pub on_timeout: OnTimeout,
    /// If traffic resumes it from a pause, for how long it then runs.
    pub auto_resume: Option<Duration>,
    /// For how long it is kept once paused. `None` means for ever.
    pub retention: Option<Duration>,
    /// What a pause at the deadline saves.
    #[serde(default)]
    pub timeout_scope: Scope,
    /// What its last pause saved.
    #[serde(default)]
    pub saved: Scope,
    /// When it will be deleted, whatever else happens.
    #[serde(default)]
    pub end_of_life: Option<Timestamp>,
    /// Why it is paused, if the node decided that and not the client. It is `None` for a pause at the deadline.
    #[serde(default, rename = "resting")]
    pub auto_paused: Option<AutoPause>,
    /// How long it may be idle before the node pauses it, if the node is to do that.
    #[serde(default)]
    pub idle_timeout: Option<Duration>,
}

/// Something that may change a sandbox's [`Lifecycle`].
///
/// To add an event, give it a rule in [`Lifecycle::after`]. The sandbox's actor compares the states before
/// and after an event, and pauses, resumes or ends the VM to match. "Where to add things" in
/// `docs/architecture.md` lists the other places that may have to know of the event.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A client pauses a running sandbox.
    Pause(Pause),
    /// A client resumes a paused sandbox.
    Resume(Resume),
    /// Like `Resume`, but for a sandbox that already runs it acts like `Extend`.
    Connect(Resume),
    /// A running sandbox is to run for at least this long from now.
    Extend(Duration),
    /// A running sandbox is to run for exactly this long from now.
    SetTimeout(Duration),
    /// A client changes how long the sandbox is kept, counting from its last pause.
    SetRetention(Option<Duration>),
    /// A request for the guest is waiting.
    Traffic,
    /// The node pauses the sandbox without being asked.
    AutoPause(AutoPause),
    /// The node ends a pause that it began itself.
    AutoResume,
    /// Time has passed, so a deadline may be due.
    Tick,
    /// A client kills the sandbox.
    Kill,
}

/// An event is not allowed while the sandbox is in this state.
#[derive(Debug, PartialEq)]
pub struct Refused(pub State);

impl Lifecycle {
    /// The state to show to clients. A sandbox that is paused only for being idle is shown as running.
    pub fn apparent_state(self) -> State {
        if self.is_idle() { State::Running } else { self.state }
    }

    /// When a paused sandbox will be deleted, if ever.
    pub fn expires_at(self) -> Option<Timestamp> {
        if self.state == State::Running {
            return None;
        }
        if self.auto_paused.is_some() {
            return self.end_of_life;
        }
        let retained_until = self.retention.and_then(|time| self.deadline.checked_add(time).ok());
        retained_until.into_iter().chain(self.end_of_life).min()
    }
}

/// For the node's own crates.
#[doc(hidden)]
impl Lifecycle {
    /// Whether the node has paused the sandbox for being idle.
    pub fn is_idle(self) -> bool {
        self.auto_paused == Some(AutoPause::Idle)
    }

    /// When the next [`Event::Tick`] will change something.
    pub fn next_change(self) -> Option<Timestamp> {
        let is_meant_to_run = self.state == State::Running || self.auto_paused.is_some();
        if is_meant_to_run { Some(self.deadline) } else { self.expires_at() }
    }

    /// The reason to record if `event` ends the sandbox. If its time ran out while the host had no memory
    /// for it, the host is to blame.
    pub fn end_reason(self, event: Event) -> Reason {
        match (event, self.auto_paused) {
            (Event::Kill, _) => Reason::Killed,
            (_, Some(AutoPause::MemoryPressure)) => Reason::HostOutOfMemory,
            (_, None | Some(AutoPause::Idle)) => Reason::TimedOut,
        }
    }

    /// The lifecycle of the sandbox if it runs for `timeout` from `now`, or until its end of life.
    pub fn run_for(self, timeout: Duration, now: Timestamp) -> Self {
        let deadline = now.checked_add(timeout).unwrap_or(Timestamp::MAX);
        let deadline = deadline.min(self.end_of_life.unwrap_or(Timestamp::MAX));
        Self { state: State::Running, deadline, auto_paused: None, ..self }
    }

    /// Returns the lifecycle that follows `event`, or `None` if the sandbox ends.
    pub fn after(self, event: Event, now: Timestamp) -> Result<Option<Self>, Refused> {
        use State::{Paused, Running};
        if self.auto_paused.is_some() {
            return self.after_auto_pause(event, now);
        }
        let is_due = self.next_change().is_some_and(|time| now >= time);
        let paused = |saved| Self { state: Paused, deadline: now, saved, ..self };
        Ok(Some(match (self.state, event) {
            (_, Event::Kill) => return Ok(None),
            (Running, Event::Pause(pause)) => paused(pause.scope),
            (_, Event::Tick) if !is_due => self,
            (_, Event::Tick) if self.end_of_life.is_some_and(|end| now >= end) => return Ok(None),
            (Running, Event::Tick) if self.on_timeout == OnTimeout::Pause => {
                paused(self.timeout_scope)
            }
            (_, Event::Tick) => return Ok(None),
            (_, Event::SetRetention(retention)) => Self { retention, ..self },
            (Running, Event::AutoPause(why)) => {
                Self { state: Paused, saved: Scope::Full, auto_paused: Some(why), ..self }
            }
            (Running, Event::Traffic) | (_, Event::AutoResume) => self,
            // A stray request must not reboot the sandbox, or start a deadline that kills it.
            (Paused, Event::Traffic)
                if self.saved != Scope::Full || self.on_timeout != OnTimeout::Pause =>
            {
                return Err(Refused(Paused));
            }
            (Paused, Event::Traffic) => self.run_for(self.auto_resume.ok_or(Refused(Paused))?, now),
            (Running, Event::Connect(Resume { timeout, .. }) | Event::Extend(timeout)) => {
                Self { deadline: self.run_for(timeout, now).deadline.max(self.deadline), ..self }
            }
            (Running, Event::SetTimeout(timeout)) => self.run_for(timeout, now),
            (Paused, Event::Resume(resume) | Event::Connect(resume)) => {
                Self { on_timeout: resume.on_timeout.unwrap_or(self.on_timeout), ..self }
                    .run_for(resume.timeout, now)
            }
            (Running, Event::Resume(_))
            | (
                Paused,
                Event::Pause(_) | Event::AutoPause(_) | Event::Extend(_) | Event::SetTimeout(_),
            ) => {
                return Err(Refused(self.state));
            }
        }))
    }

    /// An auto-paused sandbox follows the rules of a running one, but stays paused unless the event needs its guest.
    fn after_auto_pause(self, event: Event, now: Timestamp) -> Result<Option<Self>, Refused> {
        let running = Self { state: State::Running, auto_paused: None, ..self };
        let next = match event {
            Event::AutoPause(_) => return Err(Refused(State::Paused)),
            Event::Resume(_) if !self.is_idle() => {
                Self { auto_paused: None, ..self }.after(event, now)?
            }
            _ => running.after(event, now)?,
        };
        let resumes = match event {
            Event::Resume(_) | Event::Connect(_) => !self.is_idle(),
            other => matches!(other, Event::Traffic | Event::AutoResume),
        };
        Ok(next.map(|next| match next.state {
            State::Paused if self.is_idle() && next.saved == Scope::Filesystem => next,
            // The auto-pause has already saved the sandbox, so this pause saves nothing new.
            State::Paused => Self { saved: self.saved, ..next },
            State::Running if resumes => next,
            State::Running => Self { state: State::Paused, auto_paused: self.auto_paused, ..next },
        }))
    }
}

#[cfg(test)]
mod tests;
