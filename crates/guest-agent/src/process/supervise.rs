//! The task that owns a child, from its start to its end event.
//!
//! Only this task reaps the child and only this task signals it, so no signal can reach a reused pid. Waiting
//! for the child and relaying its output run concurrently, so a stalled listener delays neither a signal nor
//! the deadline.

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

use super::log::ProcessLog;
use super::running::{Phase, Process, SignalRequest};
use super::stdio::Source;
use crate::rpc::Deadline;

/// How many bytes are still read from each output stream once its relay is told to stop. A pipe holds at most
/// this much, so any further bytes were not written by the process that has exited.
const MAX_LEFTOVER: usize = 1 << 20;

pub(super) async fn run(
    process: Arc<Process>,
    child: Child,
    outputs: Vec<Source>,
    signals: mpsc::UnboundedReceiver<SignalRequest>,
    deadline: Deadline,
    log: ProcessLog,
) {
    // Each relay holds a receiver, so the channel is closed once all output has ended.
    let stop_relays = watch::Sender::new(false);
    let relays = join_all(
        outputs.into_iter().map(|out| relay(&process, &log, out, stop_relays.subscribe())),
    );
    let life = async {
        let mut interrupts = Interrupts { signals, deadline: Some(deadline) };
        let (status, interrupted) = wait(child, &mut interrupts).await;
        process.phase.send_replace(Phase::Exited);
        // After a normal exit, keep relaying until the pipes close, because background processes of the
        // command may still write to them.
        let exited = status.as_ref().is_ok_and(|status| status.code().is_some());
        if exited && !interrupted && !process.has_terminal() {
            tokio::select! {
                () = stop_relays.closed() => {}
                _ = interrupts.next() => {}
            }
        }
        stop_relays.send_replace(true);
        (status, interrupts.deadline.is_none())
    };
    let ((status, timed_out), _) = tokio::join!(life, relays);
    log.exited(process.info.pid, &status, timed_out);
    process.finish(describe(status)).await;
}

/// The signals to deliver to a child: those that clients send, and `SIGKILL` at the deadline.
struct Interrupts {
    signals: mpsc::UnboundedReceiver<SignalRequest>,
    /// Becomes `None` once the deadline has passed.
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

/// Delivers signals until the child is reaped. Returns its exit status, and whether any signal was delivered.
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

/// Publishes one output stream until it ends. Once `stop_relays` is set, it publishes only the output that is
/// already available, and returns.
async fn relay(
    process: &Process,
    log: &ProcessLog,
    source: Source,
    mut stop_relays: watch::Receiver<bool>,
) {
    let Source { end, label } = source;
    loop {
        let chunk = tokio::select! {
            biased;
            _ = stop_relays.wait_for(|&stop| stop) => break,
            chunk = end.read() => chunk,
        };
        let Some(chunk) = chunk else { return };
        log.wrote(&chunk);
        process.publish(label(chunk)).await;
    }
    let mut taken = 0;
    while taken < MAX_LEFTOVER
        && let Some(chunk) = end.read_now()
    {
        taken += chunk.len();
        log.wrote(&chunk);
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
    exit.exit_code = code.unwrap_or(-1);
    exit.exited = code.is_some();
    exit.status = status;
    exit.error = error;
    exit
}
