//! The demo: a server of its own, the example against it, and nothing left running afterwards.
//!
//! The server's home is kept, so that only the first run builds the base template.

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
use crate::progress::{step, tail};
use crate::workspace::Workspace;

const EXAMPLE: &str = "docs/examples/fork_rollouts.py";
const START_DEADLINE: Duration = Duration::from_secs(300);
const STOP_DEADLINE: Duration = Duration::from_secs(120);

pub(crate) fn run(workspace: &Workspace) -> Result<()> {
    let _lock = workspace.lock("demo")?;
    let (home, log) = (workspace.cache.join("demo"), workspace.cache.join("demo.log"));
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
    let key = random_key()?;

    let output = File::create(&log).with_context(|| format!("cannot create {}", log.display()))?;
    let mut serve = server_command(workspace, "serve", &home)?;
    serve.arg(format!("--listen={address}")).env("AENV_API_KEY", &key);
    let mut server = Running::spawn(serve.stdout(output.try_clone()?).stderr(output))?;

    let outcome =
        step("Start the server", || wait_until_healthy(workspace, &mut server, address, &log))
            .and_then(|()| step("Run the example", || run_example(workspace, address, &key)))
            .with_context(|| format!("the demo failed (the server's log is {})", log.display()));
    let stopped = step("Stop the server", || stop(workspace, &home));
    if let (Err(_), Err(error)) = (&outcome, &stopped) {
        eprintln!("error: {error:#}");
    }
    outcome.and(stopped)
}

/// The command is out of Ctrl-C's reach, so that the server always ends by an orderly `stop`.
fn server_command(workspace: &Workspace, verb: &str, home: &Path) -> Result<Command> {
    process::authorize()?;
    let mut command = workspace.server_as_root();
    command.args([verb, "--home"]).arg(home).process_group(0);
    Ok(command)
}

fn random_key() -> Result<String> {
    let mut bytes = [0; 20];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("e2b_{}", hex::encode(bytes)))
}

fn wait_until_healthy(
    workspace: &Workspace,
    server: &mut Running,
    address: SocketAddr,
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
        Ok(is_healthy(address).unwrap_or(false).then_some(()))
    })
}

fn is_healthy(address: SocketAddr) -> Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    stream.write_all(
        format!("GET /health HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    Ok(status.ends_with(b" 204"))
}

fn run_example(workspace: &Workspace, address: SocketAddr, key: &str) -> Result<()> {
    let url = format!("http://{address}");
    let mut python = Command::new(workspace.python());
    python.args(["-B", "-u", EXAMPLE]).current_dir(&workspace.checkout);
    python.envs([("E2B_API_KEY", key), ("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url)]);
    python.envs([("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")]);
    workspace.signals.run(&mut python)
}

fn stop(workspace: &Workspace, home: &Path) -> Result<()> {
    let mut stop = Running::spawn(&mut server_command(workspace, "stop", home)?)?;
    let status = stop.ends_within(STOP_DEADLINE).context("`aenv-server stop` does not end")?;
    ensure!(status.success(), "`aenv-server stop` failed ({status})");
    Ok(())
}
