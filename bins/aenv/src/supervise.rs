//! Ties the lifetime of a process in a sandbox to the lifetime of `aenv`.
//!
//! envd lets a process outlive its client. So `aenv` ends the guest process when `aenv` is interrupted,
//! fails, or finds its output closed. SIGHUP is caught only for a command on a terminal, because catching it
//! would defeat `nohup`.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::process::ExitCode;
use std::task::Poll;
use std::time::{Duration, Instant};

use aenv_client::{Client, Command, Error, Events, Process};
use anyhow::{Context, Result, bail};
use tokio::time::timeout;

use crate::failure::require_running;

/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

/// How the work with a process ended.
pub(crate) enum Ending {
    /// The process exited with this status.
    Exited(u8),
    /// The process may still be running. `aenv` must end it, and then exit with this status.
    Abandoned(u8),
}

/// Starts `command` in the sandbox `id`, calls `interact` to handle its input and output, and returns the
/// status for `aenv` to exit with. A signal to `aenv` cancels `interact` and ends the process.
pub(crate) async fn supervise(
    client: &Client,
    id: &str,
    command: Command,
    interact: impl AsyncFnOnce(&Process, &mut Events) -> Result<Ending>,
) -> Result<ExitCode> {
    let target = client.find(id).await?;
    require_running(&target)?;

    // Catch signals before the process starts. One that arrives during the start is acted on once there is a
    // process to kill.
    let mut signals = Signals::catch(command.terminal.is_some()).context("cannot catch signals")?;
    let mut spawn = pin!(client.spawn(&target.sandbox, command));
    let (process, mut events) = tokio::select! {
        started = &mut spawn => started?,
        status = signals.next() => {
            let late = async { spawn.await?.0.kill().await };
            return signals.unless_repeated(late).await.map(|()| status.into());
        }
    };

    let ending = tokio::select! {
        ending = interact(&process, &mut events) => ending,
        status = signals.next() => Ok(Ending::Abandoned(status)),
    };
    match ending {
        Ok(Ending::Exited(status)) => Ok(status.into()),
        Ok(Ending::Abandoned(status)) => {
            signals.unless_repeated(end(&process, &mut events)).await.map(|()| status.into())
        }
        Err(error) => {
            // Try to kill the process. If that fails too, the cause is probably the same, so report only the
            // original error.
            let _ = timeout(GRACE, process.kill()).await;
            Err(error)
        }
    }
}

/// Sends SIGTERM, and then SIGKILL after at most [`GRACE`]. The process's remaining output is discarded,
/// because the output of `aenv` may be closed or blocked.
async fn end(process: &Process, events: &mut Events) -> Result<(), Error> {
    process.terminate().await?;
    let _ = timeout(GRACE, async { while let Ok(Some(_)) = events.next().await {} }).await;
    // Send SIGKILL even if the process has exited, because its children may still be running.
    process.kill().await
}

/// The signals that ask `aenv` to stop, each with the exit status that it results in.
struct Signals {
    #[cfg(unix)]
    streams: Vec<(tokio::signal::unix::Signal, u8)>,
    #[cfg(windows)]
    streams: Vec<(tokio::signal::windows::CtrlC, u8)>,
}

impl Signals {
    #[cfg(unix)]
    fn catch(on_terminal: bool) -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let mut kinds = vec![(SignalKind::interrupt(), 130), (SignalKind::terminate(), 143)];
        if on_terminal {
            kinds.extend([(SignalKind::hangup(), 129), (SignalKind::quit(), 131)]);
        }
        let streams = kinds.into_iter().map(|(kind, status)| Ok((signal(kind)?, status)));
        Ok(Self { streams: streams.collect::<io::Result<_>>()? })
    }

    #[cfg(windows)]
    fn catch(_on_terminal: bool) -> io::Result<Self> {
        Ok(Self { streams: vec![(tokio::signal::windows::ctrl_c()?, 130)] })
    }

    /// Waits for a signal, and returns the exit status for it.
    async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let caught = self.streams.iter_mut().find_map(|(stream, status)| {
                (stream.poll_recv(context) == Poll::Ready(Some(()))).then_some(*status)
            });
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `end`, but fails at a further signal, so that the user can quit if the server hangs. Signals in the
    /// first few seconds are ignored, because the `timeout` program sends its signal twice, and people often
    /// press Ctrl-C twice.
    async fn unless_repeated(
        &mut self,
        end: impl Future<Output = Result<(), Error>>,
    ) -> Result<()> {
        let repeated = async {
            let earliest = Instant::now() + 2 * GRACE;
            while Instant::now() < earliest {
                self.next().await;
            }
        };
        tokio::select! {
            ended = end => ended.context("cannot end the command, which may still run"),
            () = repeated => bail!("interrupted, so the command may still run"),
        }
    }
}
