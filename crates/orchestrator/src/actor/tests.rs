//! Tests of the actor and of a fork, against a [scripted runtime](runtime) and a real database. They need no root.
//!
//! Each scripted guest has a counter that stands for its memory and its disk. A test makes the guest count, has a
//! step fail or sends requests in some order, and then checks that no count was lost and no VM was leaked.

mod node;
mod runtime;

use std::time::Duration;

use futures_util::future::join_all;
use sandbox_model::{Event, Pause, Reason, Resume, Scope, State};

use self::node::{DatabaseWrite, TestNode};
use self::runtime::Step;
use crate::error::{Error, Result};
use crate::handle::{Purpose, SandboxHandle};

const AN_HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Runtime(Step),
    Database(DatabaseWrite),
}

impl TestNode {
    fn inject(&self, fault: Fault) {
        match fault {
            Fault::Runtime(step) => self.runtime.fail(step),
            Fault::Database(write) => self.fail_writes(write),
        }
    }

    fn heal(&self) {
        self.runtime.heal();
        self.heal_database();
    }
}

async fn pause(sandbox: &SandboxHandle, scope: Scope) -> Result<()> {
    let mut how = Pause::default();
    how.scope = scope;
    sandbox.apply(Event::Pause(how)).await.map(drop)
}

async fn resume(sandbox: &SandboxHandle) -> Result<()> {
    let mut how = Resume::default();
    how.timeout = AN_HOUR;
    sandbox.apply(Event::Resume(how)).await.map(drop)
}

fn state(sandbox: &SandboxHandle) -> State {
    sandbox.inspect(|it| it.lifecycle.state)
}

#[tokio::test]
async fn a_pause_that_fails_at_any_step_leaves_the_sandbox_running_and_can_be_repeated() {
    let faults_of_any_pause = [
        Fault::Runtime(Step::Capture),
        Fault::Runtime(Step::SyncSnapshot),
        Fault::Database(DatabaseWrite::Snapshot),
        Fault::Database(DatabaseWrite::AnyRecord),
        Fault::Database(DatabaseWrite::PausedRecord),
    ];
    let faults_of_a_flush = [Fault::Runtime(Step::Report), Fault::Runtime(Step::Flush)];
    let full = faults_of_any_pause.map(|fault| (Scope::Full, fault));
    let disk_only = faults_of_any_pause
        .into_iter()
        .chain(faults_of_a_flush)
        .map(|fault| (Scope::Filesystem, fault));
    for (scope, fault) in full.into_iter().chain(disk_only) {
        println!("{scope:?}, {fault:?}");
        let node = TestNode::open().await;
        let sandbox = node.create().await;
        node.runtime.count(&sandbox.id);

        node.inject(fault);
        pause(&sandbox, scope).await.unwrap_err();
        assert_eq!(state(&sandbox), State::Running);
        node.check_consistent().await;

        node.heal();
        node.runtime.count(&sandbox.id);
        pause(&sandbox, scope).await.unwrap();
        node.check_consistent().await;
        resume(&sandbox).await.unwrap();
        assert_eq!(node.runtime.count(&sandbox.id), 3);
    }
}

#[tokio::test]
async fn a_resume_that_fails_at_any_step_leaves_the_sandbox_paused_with_all_that_it_had() {
    for fault in [Fault::Runtime(Step::Restore), Fault::Database(DatabaseWrite::AnyRecord)] {
        println!("{fault:?}");
        let node = TestNode::open().await;
        let sandbox = node.create().await;
        node.runtime.count(&sandbox.id);
        pause(&sandbox, Scope::Full).await.unwrap();

        node.inject(fault);
        resume(&sandbox).await.unwrap_err();
        assert_eq!(state(&sandbox), State::Paused);
        node.check_consistent().await;

        node.heal();
        resume(&sandbox).await.unwrap();
        assert_eq!(node.runtime.count(&sandbox.id), 2);
        node.check_consistent().await;
    }
}

#[tokio::test]
async fn a_lingering_vm_is_woken_and_if_that_fails_its_snapshot_is_restored() {
    for failing in [Step::Restore, Step::Wake] {
        let node = TestNode::open().await;
        node.runtime.let_vms_linger();
        let sandbox = node.create().await;
        node.runtime.count(&sandbox.id);
        pause(&sandbox, Scope::Full).await.unwrap();
        assert_eq!(node.runtime.lingering().len(), 1);

        node.runtime.fail(failing);
        resume(&sandbox).await.unwrap();
        assert_eq!(node.runtime.count(&sandbox.id), 2);
        node.check_consistent().await;

        // A VM has more than a snapshot of its disk alone does.
        pause(&sandbox, Scope::Filesystem).await.unwrap();
        assert!(node.runtime.lingering().is_empty());
    }
}

#[tokio::test]
async fn a_wake_that_cannot_be_recorded_leaves_the_sandbox_paused_with_all_that_it_had() {
    let node = TestNode::open().await;
    node.runtime.let_vms_linger();
    let sandbox = node.create().await;
    node.runtime.count(&sandbox.id);
    pause(&sandbox, Scope::Full).await.unwrap();

    node.fail_writes(DatabaseWrite::AnyRecord);
    resume(&sandbox).await.unwrap_err();
    node.check_consistent().await;

    node.heal();
    resume(&sandbox).await.unwrap();
    assert_eq!(node.runtime.count(&sandbox.id), 2);
}

#[tokio::test]
async fn a_fork_that_fails_at_any_step_starts_no_child_and_harms_no_parent() {
    for fault in [
        Fault::Runtime(Step::Capture),
        Fault::Runtime(Step::Restore),
        Fault::Database(DatabaseWrite::Snapshot),
        Fault::Database(DatabaseWrite::AnyRecord),
        Fault::Database(DatabaseWrite::ChildRecord),
    ] {
        println!("{fault:?}");
        let node = TestNode::open().await;
        let parent = node.create().await;
        node.runtime.count(&parent.id);

        node.inject(fault);
        let children = node.forker.fork(&parent, 3, AN_HOUR).await.unwrap_or_default();
        assert!(children.iter().all(Result::is_err));
        assert_eq!(node.registry.all().len(), 1);
        node.check_consistent().await;

        node.heal();
        node.runtime.count(&parent.id);
        for child in node.forker.fork(&parent, 3, AN_HOUR).await.unwrap() {
            assert_eq!(node.runtime.count(&child.unwrap().id), 3);
        }
        assert_eq!(node.runtime.count(&parent.id), 3);
        node.check_consistent().await;
    }
}

#[tokio::test]
async fn a_fork_starts_the_children_that_fit_and_captures_nothing_if_none_does() {
    let node = TestNode::open().await;
    let parent = node.create().await;
    let children = node.forker.fork(&parent, TestNode::MAX_SANDBOXES, AN_HOUR).await.unwrap();
    let (last, others) = children.split_last().unwrap();
    assert!(others.iter().all(Result::is_ok) && matches!(last, Err(Error::AtCapacity(_))));

    node.runtime.fail(Step::Capture);
    assert!(matches!(node.forker.fork(&parent, 1, AN_HOUR).await, Err(Error::AtCapacity(_))));
    node.check_consistent().await;
}

#[tokio::test]
async fn a_kill_that_cannot_be_recorded_leaves_the_sandbox_as_it_was() {
    for is_paused in [false, true] {
        let node = TestNode::open().await;
        let sandbox = node.create().await;
        node.runtime.count(&sandbox.id);
        if is_paused {
            pause(&sandbox, Scope::Full).await.unwrap();
        }

        node.fail_writes(DatabaseWrite::Ending);
        sandbox.kill().await.unwrap_err();
        node.check_consistent().await;
        if is_paused {
            resume(&sandbox).await.unwrap();
        }
        assert_eq!(node.runtime.count(&sandbox.id), 2);

        node.heal();
        sandbox.kill().await.unwrap();
        node.check_consistent().await;
    }
}

#[tokio::test]
async fn a_kill_that_was_to_discard_writes_and_failed_does_not_bind_a_later_end() {
    let node = TestNode::open().await;
    let sandbox = node.create().await;
    node.fail_writes(DatabaseWrite::Ending);
    sandbox.kill_and_discard_writes().await.unwrap_err();
    assert!(!sandbox.is_discard_requested());
}

#[tokio::test]
async fn a_kill_succeeds_whatever_the_guest_and_its_final_disk_do() {
    let steps = [Step::Report, Step::Flush, Step::Capture, Step::SyncSnapshot];
    for (step, has_final_disk) in steps.into_iter().zip([true, true, false, false]) {
        let node = TestNode::open().await;
        let sandbox = node.create().await;
        node.runtime.fail(step);
        sandbox.kill().await.unwrap();
        let ending = node.store.records.ending(&sandbox.id).await.unwrap().unwrap();
        assert_eq!(
            (ending.reason, ending.final_disk.is_some()),
            (Reason::Killed, has_final_disk),
            "{step:?}"
        );
        node.check_consistent().await;
    }
}

#[tokio::test]
async fn a_kill_does_not_wait_for_a_guest_that_never_starts() {
    let node = TestNode::open().await;
    let sandbox = node.create().await;
    pause(&sandbox, Scope::Full).await.unwrap();
    let has_begun = node.runtime.hang_next_restore();
    let kill = async {
        has_begun.await.unwrap();
        sandbox.kill().await
    };
    let (resumed, killed) = tokio::join!(resume(&sandbox), kill);
    assert!(resumed.unwrap_err().is_gone());
    killed.unwrap();
    node.check_consistent().await;
}

#[tokio::test]
async fn a_vm_that_dies_ends_its_sandbox_before_any_waiting_request_is_served() {
    let node = TestNode::open().await;
    let sandbox = node.create().await;
    sandbox.vm().unwrap().kill_vmm().await.unwrap();
    let refusal = pause(&sandbox, Scope::Full).await.unwrap_err();
    assert!(matches!(refusal, Error::Ended { reason: Reason::VmmCrash, .. }), "{refusal:?}");
    node.check_consistent().await;
}

#[tokio::test]
async fn a_vm_that_is_killed_for_memory_blames_the_host_unless_it_took_most() {
    let node = TestNode::open().await;
    node.runtime.lose_vms_by(Reason::HostOutOfMemory);
    for (took_most, expected) in
        [(false, Reason::HostOutOfMemory), (true, Reason::UsedUpHostMemory)]
    {
        let sandbox = node.create().await;
        sandbox.incidents.set_to_blame_for_shortage(took_most);
        sandbox.vm().unwrap().kill_vmm().await.unwrap();
        let refusal = pause(&sandbox, Scope::Full).await.unwrap_err();
        assert!(
            matches!(refusal, Error::Ended { reason, .. } if reason == expected),
            "{refusal:?}"
        );
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Request {
    Pause,
    Resume,
    Capture,
    Kill,
}

impl Request {
    const ALL: [Self; 4] = [Self::Pause, Self::Resume, Self::Capture, Self::Kill];

    async fn send(self, sandbox: &SandboxHandle) -> Result<()> {
        match self {
            Self::Pause => pause(sandbox, Scope::Full).await,
            Self::Resume => resume(sandbox).await,
            Self::Capture => sandbox.capture(Purpose::Fork).await.map(drop),
            // Unlike `SandboxHandle::kill`, this waits for its turn, so that the order alone decides the outcome.
            Self::Kill => sandbox.apply(Event::Kill).await.map(drop),
        }
    }

    /// The model: applies the request to `state`, which is `None` for an ended sandbox. Returns whether it succeeds.
    fn apply_to(self, state: &mut Option<State>) -> bool {
        *state = match (self, *state) {
            (Self::Pause, Some(State::Running)) => Some(State::Paused),
            (Self::Resume, Some(State::Paused)) => Some(State::Running),
            (Self::Capture, Some(same)) => Some(same),
            (Self::Kill, Some(_)) => None,
            _ => return false,
        };
        true
    }
}

#[tokio::test]
async fn requests_that_arrive_together_act_one_after_another_in_every_order() {
    let node = TestNode::open().await;
    for number in 0..512 {
        if number == 256 {
            node.runtime.let_vms_linger();
        }
        let requests = [0, 2, 4, 6].map(|shift| Request::ALL[(number >> shift) & 3]);
        let sandbox = node.create().await;
        node.runtime.count(&sandbox.id);

        // All four are in the actor's inbox before it serves the first.
        let outcomes = join_all(requests.map(|request| request.send(&sandbox))).await;
        let mut expected = Some(State::Running);
        for (request, outcome) in requests.into_iter().zip(outcomes) {
            assert_eq!(
                outcome.is_ok(),
                request.apply_to(&mut expected),
                "{request:?} in {requests:?}: {outcome:?}"
            );
        }
        assert_eq!(node.registry.find(&sandbox.id).as_ref().map(state), expected, "{requests:?}");
        node.check_consistent().await;

        if expected == Some(State::Paused) {
            resume(&sandbox).await.unwrap();
        }
        if expected.is_some() {
            assert_eq!(node.runtime.count(&sandbox.id), 2, "{requests:?}");
            sandbox.kill().await.unwrap();
        }
    }
}
