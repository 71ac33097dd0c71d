//! Starts the servers of the demo and of the local cluster, waits for them, and stops them.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::process::{self, Running};
use crate::progress::tail;
use crate::workspace::Workspace;

pub(crate) const HEALTH: &str = "GET /health";

const START_DEADLINE: Duration = Duration::from_secs(300);
const STOP_DEADLINE: Duration = Duration::from_secs(120);

/// Makes an `aenv-server` command in its own process group. Ctrl-C does not reach it, so the server always
/// ends through an orderly `stop`.
pub(crate) fn server_command(workspace: &Workspace, verb: &str, home: &Path) -> Result<Command> {
    process::authorize()?;
    let mut command = workspace.server_as_root();
    command.args([verb, "--home"]).arg(home).process_group(0);
    Ok(command)
}

pub(crate) fn random_key() -> Result<String> {
    let mut bytes = [0; 20];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("e2b_{}", hex::encode(bytes)))
}

pub(crate) fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

pub(crate) fn spawn_logged(command: &mut Command, log: &Path) -> Result<Running> {
    let output = File::create(log).with_context(|| format!("cannot create {}", log.display()))?;
    Running::spawn(command.stdout(output.try_clone()?).stderr(output))
}

/// Waits until `server` answers a `request`, such as `GET /health`, with success. Fails with the end of `log`
/// if the server exits or is not ready in time.
pub(crate) fn await_answer(
    workspace: &Workspace,
    server: &mut Running,
    (address, request): (SocketAddr, &str),
    log: &Path,
) -> Result<()> {
    let start = Instant::now();
    workspace.signals.poll(|| {
        if let Some(status) = server.ends_within(Duration::from_millis(80)) {
            bail!("the server ended ({status}):\n{}", tail(log));
        }
        ensure!(
            start.elapsed() < START_DEADLINE,
            "it is not ready after {START_DEADLINE:?}:\n{}",
            tail(log)
        );
        Ok(succeeds(address, request).unwrap_or(false).then_some(()))
    })
}

fn succeeds(address: SocketAddr, request: &str) -> Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    stream.write_all(
        format!("{request} HTTP/1.1\r\nHost: {address}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    let mut status = [0; 10];
    stream.read_exact(&mut status)?;
    Ok(status.ends_with(b" 2"))
}

pub(crate) fn stop(workspace: &Workspace, home: &Path) -> Result<()> {
    let mut stop = Running::spawn(&mut server_command(workspace, "stop", home)?)?;
    let status = stop.ends_within(STOP_DEADLINE).context("`aenv-server stop` does not end")?;
    ensure!(status.success(), "`aenv-server stop` failed ({status})");
    Ok(())
}
