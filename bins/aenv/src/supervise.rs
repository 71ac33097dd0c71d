//! Ties the life of a process in a sandbox to this one's.
//!
//! envd lets a process outlive its client. So this one ends the other when it is interrupted, fails
//! or loses its reader. SIGHUP is left alone without a terminal, since catching it would defeat `nohup`.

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
    /// It may still run, and this one is to exit with this status.
    Abandoned(u8),
}

/// Starts `command` in the sandbox `id` and has `attend` work with it. A signal drops that work.
pub(crate) async fn supervise(
    client: &Client,
    id: &str,
    command: Command,
    attend: impl AsyncFnOnce(&Process, &mut Events) -> Result<Ending>,
) -> Result<ExitCode> {
    let target = client.find(id).await?;
    require_running(&target)?;

    // From here on a signal is kept, until there is a process to end.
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
        ending = attend(&process, &mut events) => ending,
        status = signals.next() => Ok(Ending::Abandoned(status)),
    };
    match ending {
        Ok(Ending::Exited(status)) => Ok(status.into()),
        Ok(Ending::Abandoned(status)) => {
            signals.unless_repeated(end(&process, &mut events)).await.map(|()| status.into())
        }
        Err(error) => {
            // What broke the work has likely broken this too, and is the failure to tell of.
            let _ = timeout(GRACE, process.kill()).await;
            Err(error)
        }
    }
}

/// Asks the process to end, and soon after insists. Its last output is dropped, since ours may be
/// closed or stuck.
async fn end(process: &Process, events: &mut Events) -> Result<(), Error> {
    process.terminate().await?;
    let _ = timeout(GRACE, async { while let Ok(Some(_)) = events.next().await {} }).await;
    // Even if it has gone, its children may not have.
    process.kill().await
}

/// The ways in which this process is asked to stop, each with the status that it would cause.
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

    /// Waits for one, and gives its status.
    async fn next(&mut self) -> u8 {
        poll_fn(|context| {
            let caught = self.streams.iter_mut().find_map(|(stream, status)| {
                (stream.poll_recv(context) == Poll::Ready(Some(()))).then_some(*status)
            });
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Lets a later signal cut short the ending of the process, in case the server hangs. Early ones
    /// do not count: `timeout` sends its signal twice, and so do people.
    async fn unless_repeated(
        &mut self,
        end: impl Future<Output = Result<(), Error>>,
    ) -> Result<()> {
        let insisted = async {
            let earliest = Instant::now() + 2 * GRACE;
            while Instant::now() < earliest {
                self.next().await;
            }
        };
        tokio::select! {
            ended = end => ended.context("cannot end the command, which may still run"),
            () = insisted => bail!("interrupted, so the command may still run"),
        }
    }
}
