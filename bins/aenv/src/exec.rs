//! `aenv exec`: ties a process in a sandbox to this one's streams, signals and exit status.
//!
//! envd lets a process outlive its client. So this one ends the other when it is interrupted, fails
//! or loses its reader. SIGHUP is left alone, since catching it would defeat `nohup`.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use aenv_client::{Client, Command, Error, Event, Events, Process};
use anyhow::{Context, Result, bail};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::args::Exec;
use crate::failure::require_running;

/// The status when `aenv` itself fails, as with `env` and `timeout`.
pub(crate) const OWN_FAILURE: u8 = 125;
/// The status of a process that SIGPIPE ended.
const BROKEN_PIPE: u8 = 141;
/// How long a process has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);
/// The most input that one call carries.
const CHUNK: usize = 256 << 10;

/// How the relay of a process's output ended.
enum Ending {
    /// The process exited with this status.
    Exited(u8),
    /// It may still run, and this one is to exit with this status.
    Abandoned(u8),
}

pub(crate) async fn run(client: &Client, args: Exec) -> Result<ExitCode> {
    let target = client.find(&args.id).await?;
    require_running(&target)?;
    let mut command = Command::new(args.argv);
    (command.user, command.cwd, command.stdin) = (args.user, args.cwd, args.interactive);
    command.env = args.env.into_iter().collect();

    // From here on a signal is kept, until there is a process to end.
    let mut signals = Signals::catch().context("cannot catch signals")?;
    let mut spawn = pin!(client.spawn(&target.sandbox, command));
    let (process, mut events) = tokio::select! {
        started = &mut spawn => started?,
        status = signals.next() => {
            let late = async { spawn.await?.0.kill().await };
            return signals.unless_repeated(late).await.map(|()| status.into());
        }
    };

    let ending = tokio::select! {
        ending = relay_output(&mut events) => ending,
        Err(error) = relay_input(&process), if args.interactive => Err(error),
        status = signals.next() => Ok(Ending::Abandoned(status)),
    };
    match ending {
        Ok(Ending::Exited(status)) => Ok(status.into()),
        Ok(Ending::Abandoned(status)) => {
            signals.unless_repeated(end(&process, &mut events)).await.map(|()| status.into())
        }
        Err(error) => {
            // What broke the relay has likely broken this too, and is the failure to tell of.
            let _ = timeout(GRACE, process.kill()).await;
            Err(error)
        }
    }
}

async fn relay_output(events: &mut Events) -> Result<Ending> {
    while let Some(event) = events.next().await? {
        let written = match event {
            Event::Stdout(bytes) => write(tokio::io::stdout(), &bytes).await,
            Event::Stderr(bytes) => write(tokio::io::stderr(), &bytes).await,
            Event::Exit(status) => return Ok(Ending::Exited(status)),
            _ => Ok(()),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                return Ok(Ending::Abandoned(BROKEN_PIPE));
            }
            written => written.context("cannot write the command's output")?,
        }
    }
    bail!("the command ended without a status")
}

async fn write(mut stream: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

async fn relay_input(process: &Process) -> Result<()> {
    let mut stdin = tokio::io::stdin();
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        let len = stdin.read_buf(&mut chunk).await.context("cannot read standard input")?;
        let sent = if len > 0 { process.write(chunk).await } else { process.close_stdin().await };
        match sent {
            Ok(()) if len > 0 => {}
            // A process need not read all of its input.
            Ok(()) | Err(Error::Envd(_)) => return Ok(()),
            Err(error) => return Err(error.into()),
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

/// The ways in which this process is asked to stop.
struct Signals {
    #[cfg(unix)]
    streams: [tokio::signal::unix::Signal; 2],
    #[cfg(windows)]
    ctrl_c: tokio::signal::windows::CtrlC,
}

impl Signals {
    #[cfg(unix)]
    fn catch() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { streams: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?] })
    }

    #[cfg(windows)]
    fn catch() -> io::Result<Self> {
        Ok(Self { ctrl_c: tokio::signal::windows::ctrl_c()? })
    }

    /// Waits for one, and gives the status of a process that it would have ended.
    async fn next(&mut self) -> u8 {
        #[cfg(unix)]
        let (interrupt, terminate) = {
            let [interrupt, terminate] = &mut self.streams;
            (interrupt.recv(), terminate.recv())
        };
        #[cfg(windows)]
        let (interrupt, terminate) = (self.ctrl_c.recv(), pending::<Option<()>>());
        tokio::select! {
            Some(()) = interrupt => 130,
            Some(()) = terminate => 143,
            else => pending().await,
        }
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
