//! The rules of a sandbox's life. They touch no VM, clock or lock.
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
//! The end of its lifetime, if it has one, ends it in either state.
//!
//! The node may also pause a sandbox of its own accord, for a [`Rest`]. To its owner, that one still
//! runs: its deadline stands, and any use of it wakes it.
//!
//! A step that fails leaves the sandbox where it was. There are no states in between, because a
//! sandbox's owner finishes one step before it looks at the next event.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ending::Reason;
use crate::options::{Pause, Resume};

/// Whether a sandbox has a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It has one.
    Running,
    /// It is a snapshot, and costs only disk space.
    Paused,
}

/// What happens to a running sandbox at its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnTimeout {
    /// It is paused.
    Pause,
    /// It ends.
    Kill,
}

/// What a pause or a snapshot saves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// The disk and the memory, so that processes go on where they were.
    #[default]
    Full,
    /// The disk alone, from which the machine boots afresh.
    Filesystem,
}

/// Why the node paused a sandbox that was meant to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rest {
    /// The host was short of memory.
    MemoryPressure,
    /// It had nothing to do. It keeps its share of the node's [`Capacity`](crate::Capacity).
    Idle,
}

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lifecycle {
    /// Whether it runs.
    pub state: State,
    /// When it will stop running, or when it did.
    pub deadline: Timestamp,
    /// What happens then.
    pub on_timeout: OnTimeout,
    /// For how long traffic wakes it from a pause, if it does.
    pub auto_resume: Option<Duration>,
    /// For how long it is kept once paused, if not for ever.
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
    /// Why it is paused, if that was the node's idea.
    #[serde(default)]
    pub resting: Option<Rest>,
    /// After how long with nothing to do it rests, if it does.
    #[serde(default)]
    pub idle_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Pause(Pause),
    /// Runs a paused sandbox.
    Resume(Resume),
    /// The same, but a running sandbox only has its deadline extended.
    Connect(Resume),
    /// Lets a running sandbox run for at least this long.
    Extend(Duration),
    /// Lets a running sandbox run for exactly this long.
    SetTimeout(Duration),
    /// Changes how long it is kept, counting from its last pause.
    SetRetention(Option<Duration>),
    /// A request for the guest is waiting.
    Traffic,
    /// The node wants it paused for a while.
    Rest(Rest),
    /// That while is over.
    Rouse,
    /// Time has passed.
    Tick,
    /// It was killed.
    End,
}

/// An event makes no sense in the state that this holds.
#[derive(Debug, PartialEq)]
pub(crate) struct Refused(pub(crate) State);

impl Lifecycle {
    /// The state that clients should be told. One that is paused only for being idle runs, to them.
    pub fn apparent_state(self) -> State {
        if self.is_idle() { State::Running } else { self.state }
    }

    pub(crate) fn is_idle(self) -> bool {
        self.resting == Some(Rest::Idle)
    }

    /// When a paused sandbox will be deleted, if ever.
    pub fn expires_at(self) -> Option<Timestamp> {
        let retention = self.retention.filter(|_| self.resting.is_none());
        let retained = retention.and_then(|time| self.deadline.checked_add(time).ok());
        retained.into_iter().chain(self.end_of_life).min().filter(|_| self.state == State::Paused)
    }

    /// When the passing of time will next change something.
    pub(crate) fn next_change(self) -> Option<Timestamp> {
        let is_meant_to_run = self.state == State::Running || self.resting.is_some();
        if is_meant_to_run { Some(self.deadline) } else { self.expires_at() }
    }

    /// Why it ends, if `event` ends it. Time that it was not allowed to use is not held against it.
    pub(crate) fn reason(self, event: Event) -> Reason {
        match (event, self.resting) {
            (Event::End, _) => Reason::Killed,
            (_, Some(Rest::MemoryPressure)) => Reason::HostOutOfMemory,
            (_, None | Some(Rest::Idle)) => Reason::TimedOut,
        }
    }

    pub(crate) fn run_for(self, timeout: Duration, now: Timestamp) -> Self {
        let deadline = now.checked_add(timeout).unwrap_or(Timestamp::MAX);
        let deadline = deadline.min(self.end_of_life.unwrap_or(Timestamp::MAX));
        Self { state: State::Running, deadline, resting: None, ..self }
    }

    /// What follows `event`; `None` is the end.
    pub(crate) fn after(self, event: Event, now: Timestamp) -> Result<Option<Self>, Refused> {
        use State::{Paused, Running};
        if self.resting.is_some() {
            return self.after_resting(event, now);
        }
        let is_due = self.next_change().is_some_and(|time| now >= time);
        let paused = |saved| Self { state: Paused, deadline: now, saved, ..self };
        Ok(Some(match (self.state, event) {
            (_, Event::End) => return Ok(None),
            (Running, Event::Pause(pause)) => paused(pause.scope),
            (_, Event::Tick) if !is_due => self,
            (_, Event::Tick) if self.end_of_life.is_some_and(|end| now >= end) => return Ok(None),
            (Running, Event::Tick) if self.on_timeout == OnTimeout::Pause => {
                paused(self.timeout_scope)
            }
            (_, Event::Tick) => return Ok(None),
            (_, Event::SetRetention(retention)) => Self { retention, ..self },
            (Running, Event::Rest(why)) => {
                Self { state: Paused, saved: Scope::Full, resting: Some(why), ..self }
            }
            (Running, Event::Traffic) | (_, Event::Rouse) => self,
            // A stray request should cause neither a reboot, nor a kill some time later.
            (Paused, Event::Traffic) => {
                let timeout = self
                    .auto_resume
                    .filter(|_| self.saved == Scope::Full && self.on_timeout == OnTimeout::Pause);
                self.run_for(timeout.ok_or(Refused(Paused))?, now)
            }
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
                Event::Pause(_) | Event::Rest(_) | Event::Extend(_) | Event::SetTimeout(_),
            ) => {
                return Err(Refused(self.state));
            }
        }))
    }

    /// As if it ran, except that only what needs its guest wakes it.
    fn after_resting(self, event: Event, now: Timestamp) -> Result<Option<Self>, Refused> {
        let awake = Self { state: State::Running, resting: None, ..self };
        let next = match event {
            Event::Rest(_) => return Err(Refused(State::Paused)),
            Event::Resume(_) if !self.is_idle() => {
                Self { resting: None, ..self }.after(event, now)?
            }
            _ => awake.after(event, now)?,
        };
        let wakes = match event {
            Event::Resume(_) | Event::Connect(_) => !self.is_idle(),
            other => matches!(other, Event::Traffic | Event::Rouse),
        };
        Ok(next.map(|next| match next.state {
            State::Paused if self.is_idle() && next.saved == Scope::Filesystem => next,
            // What it has is saved already, whatever this pause asks for.
            State::Paused => Self { saved: self.saved, ..next },
            State::Running if wakes => next,
            State::Running => Self { state: State::Paused, resting: self.resting, ..next },
        }))
    }
}

#[cfg(test)]
mod tests;
