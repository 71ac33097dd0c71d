use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const START: Timestamp = Timestamp::UNIX_EPOCH;
const MINUTE: Duration = Duration::from_secs(60);
const PAUSE: Event = Event::Pause(Pause { scope: Scope::Full, require_healthy: false });
const REST: Event = Event::AutoPause(AutoPause::MemoryPressure);

fn lasting(timeout: Duration) -> Resume {
    Resume { timeout, ..Resume::default() }
}

fn running(on_timeout: OnTimeout) -> Lifecycle {
    let deadline = START + MINUTE;
    Lifecycle {
        state: State::Running,
        deadline,
        on_timeout,
        auto_resume: None,
        retention: None,
        timeout_scope: Scope::Full,
        saved: Scope::Full,
        end_of_life: None,
        auto_paused: None,
        idle_timeout: None,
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
    let sandbox = running(OnTimeout::Pause);
    let second = Duration::from_secs(1);
    assert_eq!(step(sandbox, Event::Connect(lasting(second)), START), sandbox);
    assert_eq!(
        step(sandbox, Event::Connect(lasting(2 * MINUTE)), START).deadline,
        START + 2 * MINUTE
    );
    assert_eq!(step(sandbox, Event::SetTimeout(second), START).deadline, START + second);
}

#[test]
fn pausing_or_resuming_twice_is_refused() {
    let sandbox = running(OnTimeout::Pause);
    assert_eq!(sandbox.after(Event::Resume(lasting(MINUTE)), START), Err(Refused(State::Running)));
    let paused = step(sandbox, PAUSE, START);
    assert_eq!(paused.after(PAUSE, START), Err(Refused(State::Paused)));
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

    let paused = step(sandbox, PAUSE, later);
    assert_eq!(step(paused, Event::Tick, later).expires_at(), Some(later + second));
    assert_eq!(paused.after(Event::Tick, later + second), Ok(None));
    let kept = step(paused, Event::SetRetention(None), later);
    assert_eq!(step(kept, Event::Tick, Timestamp::MAX), kept);
}

#[test]
fn traffic_wakes_only_a_sandbox_that_asked_for_it() {
    let paused = step(running(OnTimeout::Pause), PAUSE, START);
    assert_eq!(paused.after(Event::Traffic, START), Err(Refused(State::Paused)));
    let woken = step(Lifecycle { auto_resume: Some(MINUTE), ..paused }, Event::Traffic, START);
    assert_eq!((woken.state, woken.deadline), (State::Running, START + MINUTE));
}

#[test]
fn traffic_does_not_boot_a_sandbox_that_was_paused_without_its_memory() {
    let sandbox = Lifecycle { auto_resume: Some(MINUTE), ..running(OnTimeout::Pause) };
    let pause = Pause { scope: Scope::Filesystem, ..Pause::default() };
    let paused = step(sandbox, Event::Pause(pause), START);
    assert_eq!(paused.after(Event::Traffic, START), Err(Refused(State::Paused)));
}

#[test]
fn traffic_does_not_wake_a_sandbox_that_would_then_be_killed() {
    let sandbox = Lifecycle { auto_resume: Some(MINUTE), ..running(OnTimeout::Kill) };
    let paused = step(sandbox, PAUSE, START);
    assert_eq!(paused.after(Event::Traffic, START), Err(Refused(State::Paused)));
}

#[test]
fn nothing_outlasts_the_end_of_life() {
    let end = START + 2 * MINUTE;
    let sandbox = Lifecycle { end_of_life: Some(end), ..running(OnTimeout::Pause) };
    let extended = step(sandbox, Event::SetTimeout(9 * MINUTE), START);
    assert_eq!((extended.deadline, extended.after(Event::Tick, end)), (end, Ok(None)));

    let paused = step(sandbox, Event::Tick, START + MINUTE);
    assert_eq!((paused.expires_at(), paused.after(Event::Tick, end)), (Some(end), Ok(None)));
}

#[test]
fn a_resting_sandbox_keeps_its_deadline_and_wakes_for_any_use() {
    let sandbox = Lifecycle { retention: Some(Duration::ZERO), ..running(OnTimeout::Kill) };
    let auto_paused = step(sandbox, REST, START);
    assert_eq!((auto_paused.state, auto_paused.expires_at()), (State::Paused, None));
    for event in [Event::Traffic, Event::AutoResume, Event::Connect(lasting(Duration::ZERO))] {
        assert_eq!(step(auto_paused, event, START), sandbox);
    }
    let extended = step(auto_paused, Event::SetTimeout(2 * MINUTE), START);
    assert_eq!(extended, Lifecycle { deadline: START + 2 * MINUTE, ..auto_paused });
}

#[test]
fn a_rest_that_outlasts_the_deadline_is_blamed_on_the_host() {
    let auto_paused = step(running(OnTimeout::Kill), REST, START);
    assert_eq!(auto_paused.after(Event::Tick, START + MINUTE), Ok(None));
    assert_eq!(auto_paused.end_reason(Event::Tick), Reason::HostOutOfMemory);
}

#[test]
fn a_resting_sandbox_that_is_asked_to_pause_is_not_roused() {
    let paused = step(step(running(OnTimeout::Pause), REST, START), PAUSE, START);
    assert_eq!((step(paused, Event::AutoResume, START), paused.auto_paused), (paused, None));
}

fn event() -> impl Strategy<Value = Event> {
    let timeout = || (0..200_u64).prop_map(Duration::from_secs);
    prop_oneof![
        Just(PAUSE),
        Just(Event::Tick),
        Just(Event::Traffic),
        timeout().prop_map(lasting).prop_map(Event::Resume),
        timeout().prop_map(lasting).prop_map(Event::Connect),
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
        let mut sandbox = running(on_timeout);
let mut now = START;
        for (event, seconds) in events {
            now += Duration::from_secs(seconds);
            prop_assert_eq!(sandbox.after(Event::Kill, now), Ok(None));
            match sandbox.after(event, now) {
                Ok(Some(next)) => sandbox = next,
                Ok(None) => {
                    prop_assert_eq!((on_timeout, sandbox.state), (OnTimeout::Kill, State::Running));
                    prop_assert!(matches!(event, Event::Tick) && now >= sandbox.deadline);
                    break;
                }
                Err(refused) => prop_assert_eq!(refused, Refused(sandbox.state)),
            }
            if let Event::Connect(Resume { timeout, .. }) = event {
                prop_assert!(sandbox.state == State::Running && sandbox.deadline >= now + timeout);
            }
        }
    }
}

#[test]
fn an_idle_sandbox_answers_as_a_running_one_and_only_traffic_wakes_it() {
    let awake = running(OnTimeout::Kill);
    let idle = step(awake, Event::AutoPause(AutoPause::Idle), START);
    assert_eq!((idle.state, idle.apparent_state()), (State::Paused, State::Running));

    assert_eq!(idle.after(Event::Resume(Resume::default()), START), Err(Refused(State::Running)));
    assert!(step(idle, Event::Connect(Resume::default()), START).is_idle());
    assert_eq!(step(idle, Event::Traffic, START), awake);
    assert_eq!(idle.after(Event::Tick, START + MINUTE), Ok(None));
    assert_eq!(idle.end_reason(Event::Tick), Reason::TimedOut);
}
