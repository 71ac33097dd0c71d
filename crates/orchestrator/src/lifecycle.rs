//! The rules of a sandbox's life. They touch no VM, clock or lock.
//!
//! ```text
//!               pause; the deadline, with OnTimeout::Pause
//!            ┌───────────────────────────────────────────┐
//!            │                                           ▼
//! create ─► Running ◄─────── resume; connect ───────── Paused
//!            │                                           │
//!            │ kill; the VM's exit;                      │ kill
//!            │ the deadline, with OnTimeout::Kill        │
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
    /// Time has passed.
    Tick,
    /// It was killed, or its VM exited.
    End,
}

/// An event makes no sense in the state that this holds.
#[derive(Debug, PartialEq)]
pub(crate) struct Refused(pub(crate) State);

impl Lifecycle {
    pub(crate) fn start(now: Timestamp, timeout: Duration, on_timeout: OnTimeout) -> Self {
        let deadline = now.checked_add(timeout).unwrap_or(Timestamp::MAX);
        Self { state: State::Running, deadline, on_timeout }
    }

    /// What follows `event`; `None` is the end.
    pub(crate) fn after(self, event: Event, now: Timestamp) -> Result<Option<Self>, Refused> {
        use State::{Paused, Running};
        let run_for = |timeout| Self::start(now, timeout, self.on_timeout);
        let paused = Self { state: Paused, deadline: now, ..self };
        Ok(match (self.state, event) {
            (_, Event::End) => None,
            (Running, Event::Pause) => Some(paused),
            (Running, Event::Tick) if now >= self.deadline => match self.on_timeout {
                OnTimeout::Pause => Some(paused),
                OnTimeout::Kill => None,
            },
            (_, Event::Tick) => Some(self),
            (Running, Event::Connect(timeout)) => {
                Some(Self { deadline: run_for(timeout).deadline.max(self.deadline), ..self })
            }
            (Running, Event::SetTimeout(timeout)) | (Paused, Event::Connect(timeout)) => {
                Some(run_for(timeout))
            }
            (Paused, Event::Resume(timeout, on_timeout)) => {
                Some(Self::start(now, timeout, on_timeout.unwrap_or(self.on_timeout)))
            }
            (Running, Event::Resume(..)) | (Paused, Event::Pause | Event::SetTimeout(_)) => {
                return Err(Refused(self.state));
            }
        })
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
        Lifecycle::start(START, MINUTE, on_timeout)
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
        assert_eq!(
            Lifecycle::start(START, Duration::MAX, OnTimeout::Kill).deadline,
            Timestamp::MAX
        );
    }

    fn event() -> impl Strategy<Value = Event> {
        let timeout = || (0..200_u64).prop_map(Duration::from_secs);
        prop_oneof![
            Just(Event::Pause),
            Just(Event::Tick),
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
