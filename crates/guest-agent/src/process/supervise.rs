//! The task that owns a child, from its start to its end event.
//!
//! It alone reaps the child and it alone signals it, so no signal can reach a reused pid. Waiting
//! and relaying go on side by side: a stalled listener delays neither a signal nor the deadline.

use std::future::pending;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use envd_proto::process::Exit;
use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;
use tokio::sync::{mpsc, watch};

use super::running::{Phase, Process, SignalRequest};
use super::stdio::Source;
use super::story::Story;
use crate::rpc::Deadline;

/// The most that a pipe can hold. What comes after it was not written by the dead process.
const MAX_LEFTOVER: usize = 1 << 20;

pub(super) async fn run(
    process: Arc<Process>,
    child: Child,
    outputs: Vec<Source>,
    signals: mpsc::UnboundedReceiver<SignalRequest>,
    deadline: Deadline,
    story: Story,
) {
    // Each relay holds a receiver, so the channel is closed once all output has ended.
    let wind_up = watch::Sender::new(false);
    let relays =
        join_all(outputs.into_iter().map(|out| relay(&process, &story, out, wind_up.subscribe())));
    let life = async {
        let mut interrupts = Interrupts { signals, deadline: Some(deadline) };
        let (status, interrupted) = wait(child, &mut interrupts).await;
        process.phase.send_replace(Phase::Exited);
        // After an ordinary exit, what the process left in the background may still have its say.
        let exited = status.as_ref().is_ok_and(|status| status.code().is_some());
        if exited && !interrupted && !process.has_terminal() {
            tokio::select! {
                () = wind_up.closed() => {}
                _ = interrupts.next() => {}
            }
        }
        wind_up.send_replace(true);
        (status, interrupts.deadline.is_none())
    };
    let ((status, timed_out), _) = tokio::join!(life, relays);
    story.exited(process.info.pid, &status, timed_out);
    process.finish(describe(status)).await;
}

/// The signals that clients send, and the one that the deadline stands for.
struct Interrupts {
    signals: mpsc::UnboundedReceiver<SignalRequest>,
    /// Gone once it has passed.
    deadline: Option<Deadline>,
}

impl Interrupts {
    async fn next(&mut self) -> Signal {
        let requested = async {
            let Some((signal, confirm)) = self.signals.recv().await else { return pending().await };
            let _ = confirm.send(());
            signal
        };
        let Some(deadline) = self.deadline else { return requested.await };
        deadline.limit(requested).await.unwrap_or_else(|_| {
            self.deadline = None;
            Signal::KILL
        })
    }
}

/// Delivers signals until the child is reaped. Also tells whether there were any.
async fn wait(mut child: Child, interrupts: &mut Interrupts) -> (io::Result<ExitStatus>, bool) {
    let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    let mut interrupted = false;
    loop {
        tokio::select! {
            status = child.wait() => return (status, interrupted),
            signal = interrupts.next() => {
                interrupted = true;
                let _ = pid.map(|pid| kill_process(pid, signal));
            }
        }
    }
}

/// Publishes one stream until it ends; or, once told to wind up, until it has nothing ready.
async fn relay(
    process: &Process,
    story: &Story,
    source: Source,
    mut wind_up: watch::Receiver<bool>,
) {
    let Source { end, label } = source;
    loop {
        let chunk = tokio::select! {
            biased;
            _ = wind_up.wait_for(|&told| told) => break,
            chunk = end.read() => chunk,
        };
        let Some(chunk) = chunk else { return };
        story.wrote(&chunk);
        process.publish(label(chunk)).await;
    }
    let mut taken = 0;
    while taken < MAX_LEFTOVER
        && let Some(chunk) = end.read_now()
    {
        taken += chunk.len();
        story.wrote(&chunk);
        process.publish(label(chunk)).await;
    }
}

fn describe(status: io::Result<ExitStatus>) -> Exit {
    let code = status.as_ref().ok().and_then(ExitStatus::code);
    let status = match (code, status.map(|status| status.signal())) {
        (Some(code), _) => format!("exit status {code}"),
        (_, Ok(Some(libc::SIGKILL))) => "signal: killed".to_owned(),
        (_, Ok(Some(libc::SIGTERM))) => "signal: terminated".to_owned(),
        (_, Ok(signal)) => format!("signal: {}", signal.unwrap_or_default()),
        (_, Err(error)) => format!("cannot wait for the process: {error}"),
    };
    let error = (code != Some(0)).then(|| status.clone());
    let mut exit = Exit::default();
    (exit.exit_code, exit.exited) = (code.unwrap_or(-1), code.is_some());
    (exit.status, exit.error) = (status, error);
    exit
}
