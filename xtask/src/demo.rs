//! The demo. It starts its own server, runs the example against it, and leaves nothing running.
//!
//! The server's home is kept, so that only the first run builds the base template.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result};

use crate::progress::step;
use crate::servers::{
    HEALTH, await_answer, free_address, random_key, server_command, spawn_logged, stop,
};
use crate::workspace::Workspace;

const EXAMPLE: &str = "docs/examples/fork_rollouts.py";

pub(crate) fn run(workspace: &Workspace) -> Result<()> {
    let _lock = workspace.lock("demo")?;
    let home = workspace.cache.join("demo");
    let log = workspace.cache.join("demo.log");
    let address = free_address()?;
    let key = random_key()?;

    let mut serve = server_command(workspace, "serve", &home)?;
    serve.arg(format!("--listen={address}")).env("AENV_API_KEY", &key);
    let mut server = spawn_logged(&mut serve, &log)?;

    let outcome =
        step("Start the server", || await_answer(workspace, &mut server, (address, HEALTH), &log))
            .and_then(|()| step("Run the example", || run_example(workspace, address, &key)))
            .with_context(|| format!("the demo failed (the server's log is {})", log.display()));
    let stopped = step("Stop the server", || stop(workspace, &home));
    if let (Err(_), Err(error)) = (&outcome, &stopped) {
        eprintln!("error: {error:#}");
    }
    outcome.and(stopped)
}

fn run_example(workspace: &Workspace, address: SocketAddr, key: &str) -> Result<()> {
    let url = format!("http://{address}");
    let mut python = Command::new(workspace.python());
    python.args(["-B", "-u", EXAMPLE]).current_dir(&workspace.checkout);
    python.envs([("E2B_API_KEY", key), ("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url)]);
    python.envs([("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")]);
    workspace.signals.run(&mut python)
}
