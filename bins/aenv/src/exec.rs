//! `aenv exec`: runs a process in a sandbox, and relays its standard streams and its exit status.

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use aenv_client::{Client, Command, Error, Event, Events, Process};
use anyhow::{Context, Result, bail};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::args::Exec;
use crate::supervise::{Ending, supervise};

/// The exit status of `exec` and `connect` when `aenv` itself fails, and not the command in the sandbox. The
/// Unix programs `env` and `timeout` use the same value.
pub(crate) const OWN_FAILURE: u8 = 125;
/// The status of a process that SIGPIPE ended.
const BROKEN_PIPE: u8 = 141;
/// The most bytes of input that one request carries.
pub(crate) const CHUNK: usize = 256 << 10;

pub(crate) async fn run(client: &Client, args: Exec) -> Result<ExitCode> {
    let mut command = Command::new(args.argv);
    command.user = args.user.name;
    command.cwd = args.cwd;
    command.stdin = args.interactive;
    command.env = args.env.into_iter().collect();

    supervise(client, &args.id, command, async |process, events| {
        tokio::select! {
            ending = relay_output(events) => ending,
            Err(error) = relay_input(process), if args.interactive => Err(error),
        }
    })
    .await
}

pub(crate) async fn relay_output(events: &mut Events) -> Result<Ending> {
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

pub(crate) async fn relay_input(process: &Process) -> Result<()> {
    let mut stdin = tokio::io::stdin();
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        let len = stdin.read_buf(&mut chunk).await.context("cannot read standard input")?;
        let sent = if len > 0 { process.write(chunk).await } else { process.close_stdin().await };
        match sent {
            Ok(()) if len > 0 => {}
            // Stop at the end of the input, or if envd refuses more: a process need not read all of its input.
            Ok(()) | Err(Error::Envd(_)) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
