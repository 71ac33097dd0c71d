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
//! A step that fails leaves the sandbox where it was. There are no states in between, because a
//! sandbox's owner finishes one step before it looks at the next event.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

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
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Pause,
    /// Runs a paused sandbox for this long, and may change what happens then.
    Resume(Duration, Option<OnTimeout>),
    /// Makes sure that it runs for at least this long.
    Connect(Duration),
    /// Lets a running sandbox run for exactly this long.
    SetTimeout(Duration),
    /// Changes how long it is kept, counting from its last pause.
    SetRetention(Option<Duration>),
    /// A request for the guest is waiting.
    Traffic,
    /// Time has passed.
    Tick,
    /// It was killed, or its VM exited.
    End,
}

/// An event makes no sense in the state that this holds.
#[derive(Debug, PartialEq)]
pub(crate) struct Refused(pub(crate) State);

impl Lifecycle {
    /// When a paused sandbox will be deleted, if ever.
    pub fn expires_at(self) -> Option<Timestamp> {
        let retention = self.retention.filter(|_| self.state == State::Paused)?;
        self.deadline.checked_add(retention).ok()
    }

    /// When the passing of time will next change something.
    pub(crate) fn next_change(self) -> Option<Timestamp> {
        if self.state == State::Running { Some(self.deadline) } else { self.expires_at() }
    }

    pub(crate) fn run_for(self, timeout: Duration, now: Timestamp) -> Self {
        let deadline = now.checked_add(timeout).unwrap_or(Timestamp::MAX);
        Self { state: State::Running, deadline, ..self }
    }

    /// What follows `event`; `None` is the end.
    pub(crate) fn after(self, event: Event, now: Timestamp) -> Result<Option<Self>, Refused> {
        use State::{Paused, Running};
        let is_due = self.next_change().is_some_and(|time| now >= time);
        let paused = Self { state: Paused, deadline: now, ..self };
        Ok(Some(match (self.state, event) {
            (_, Event::End) => return Ok(None),
            (Running, Event::Pause) => paused,
            (_, Event::Tick) if !is_due => self,
            (Running, Event::Tick) if self.on_timeout == OnTimeout::Pause => paused,
            (_, Event::Tick) => return Ok(None),
            (_, Event::SetRetention(retention)) => Self { retention, ..self },
            (Running, Event::Traffic) => self,
            (Paused, Event::Traffic) => self.run_for(self.auto_resume.ok_or(Refused(Paused))?, now),
            (Running, Event::Connect(timeout)) => {
                Self { deadline: self.run_for(timeout, now).deadline.max(self.deadline), ..self }
            }
            (Running, Event::SetTimeout(timeout)) | (Paused, Event::Connect(timeout)) => {
                self.run_for(timeout, now)
            }
            (Paused, Event::Resume(timeout, on_timeout)) => {
                Self { on_timeout: on_timeout.unwrap_or(self.on_timeout), ..self }
                    .run_for(timeout, now)
            }
            (Running, Event::Resume(..)) | (Paused, Event::Pause | Event::SetTimeout(_)) => {
                return Err(Refused(self.state));
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const START: Timestamp = Timestamp::UNIX_EPOCH;
    const MINUTE: Duration = Duration::from_secs(60);

    fn running(on_timeout: OnTimeout) -> Lifecycle {
        let deadline = START + MINUTE;
        Lifecycle {
            state: State::Running,
            deadline,
            on_timeout,
            auto_resume: None,
            retention: None,
        }
    }

    fn step(lifecycle: Lifecycle, event: Event, now: Timestamp) -> Lifecycle {
        lifecycle.after(event, now).unwrap().unwrap()
    }

    #[test]
    fn the_deadline_pauses_or_ends_as_was_asked() {
        let end = START + MINUTE;
        assert_eq!(step(running(OnTimeout::Pause), Event::Tick, end).state, State::Paused);
        assert_eq!(running(OnTimeout::Kill).after(Event::Tick, end), Ok(None));
    }

    #[test]
    fn connect_only_extends_the_deadline_and_set_timeout_also_shortens_it() {
        let (sandbox, second) = (running(OnTimeout::Pause), Duration::from_secs(1));
        assert_eq!(step(sandbox, Event::Connect(second), START), sandbox);
        assert_eq!(step(sandbox, Event::Connect(2 * MINUTE), START).deadline, START + 2 * MINUTE);
        assert_eq!(step(sandbox, Event::SetTimeout(second), START).deadline, START + second);
    }

    #[test]
    fn pausing_or_resuming_twice_is_refused() {
        let sandbox = running(OnTimeout::Pause);
        assert_eq!(sandbox.after(Event::Resume(MINUTE, None), START), Err(Refused(State::Running)));
        let paused = step(sandbox, Event::Pause, START);
        assert_eq!(paused.after(Event::Pause, START), Err(Refused(State::Paused)));
    }

    #[test]
    fn an_endless_timeout_does_not_overflow() {
        assert_eq!(running(OnTimeout::Kill).run_for(Duration::MAX, START).deadline, Timestamp::MAX);
    }

    #[test]
    fn retention_counts_from_the_last_pause_and_never_ends_a_running_sandbox() {
        let second = Duration::from_secs(1);
        let sandbox = step(running(OnTimeout::Pause), Event::SetRetention(Some(second)), START);
        let later = START + 2 * second;
        assert_eq!((step(sandbox, Event::Tick, later), sandbox.expires_at()), (sandbox, None));

        let paused = step(sandbox, Event::Pause, later);
        assert_eq!(step(paused, Event::Tick, later).expires_at(), Some(later + second));
        assert_eq!(paused.after(Event::Tick, later + second), Ok(None));
        let kept = step(paused, Event::SetRetention(None), later);
        assert_eq!(step(kept, Event::Tick, Timestamp::MAX), kept);
    }

    #[test]
    fn traffic_wakes_only_a_sandbox_that_asked_for_it() {
        let paused = step(running(OnTimeout::Pause), Event::Pause, START);
        assert_eq!(paused.after(Event::Traffic, START), Err(Refused(State::Paused)));
        let woken = step(Lifecycle { auto_resume: Some(MINUTE), ..paused }, Event::Traffic, START);
        assert_eq!((woken.state, woken.deadline), (State::Running, START + MINUTE));
    }

    fn event() -> impl Strategy<Value = Event> {
        let timeout = || (0..200_u64).prop_map(Duration::from_secs);
        prop_oneof![
            Just(Event::Pause),
            Just(Event::Tick),
            Just(Event::Traffic),
            timeout().prop_map(|timeout| Event::Resume(timeout, None)),
            timeout().prop_map(Event::Connect),
            timeout().prop_map(Event::SetTimeout),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_a_kill_or_a_running_sandboxs_own_deadline_ends_it(
            on_timeout in prop_oneof![Just(OnTimeout::Pause), Just(OnTimeout::Kill)],
            events in prop::collection::vec((event(), 0..100_u64), 0..50),
        ) {
            let (mut sandbox, mut now) = (running(on_timeout), START);
            for (event, seconds) in events {
                now += Duration::from_secs(seconds);
                prop_assert_eq!(sandbox.after(Event::End, now), Ok(None));
                match sandbox.after(event, now) {
                    Ok(Some(next)) => sandbox = next,
                    Ok(None) => {
                        prop_assert_eq!((on_timeout, sandbox.state), (OnTimeout::Kill, State::Running));
                        prop_assert!(matches!(event, Event::Tick) && now >= sandbox.deadline);
                        break;
                    }
                    Err(refused) => prop_assert_eq!(refused, Refused(sandbox.state)),
                }
                if let Event::Connect(timeout) = event {
                    prop_assert!(sandbox.state == State::Running && sandbox.deadline >= now + timeout);
                }
            }
        }
    }
}
