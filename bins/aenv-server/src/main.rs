//! The AgentENV server: its arguments, and the wiring of its parts.

mod connections;
mod crash;
mod disk_export;
mod doctor;
mod engines;
mod key;
mod launch;
mod lingering;
mod listen;
mod parts;
mod places;
mod repair;
mod serve;
mod settings;
mod setup;
mod signals;
mod stop;
mod storage;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::settings::{CommonFlags, Flags, LogFormat};

/// Runs agent environments in microVMs, behind E2B's API.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make the guest's kernel, initramfs and root, and prepare this host.
    Setup {
        #[command(flatten)]
        flags: Flags,
        /// Fetch Firecracker even if KVM does not work here. RELEASE is the path
        /// or URL of a copy of its official archive
        #[arg(long, value_name = "RELEASE", require_equals = true)]
        fetch_firecracker: Option<Option<String>>,
    },
    /// Say which engine and disk export this host gets, why, and how to fix what it lacks.
    Doctor {
        #[command(flatten)]
        flags: Flags,
        /// Also prove it: boot, fork, pause and resume a guest, on a throwaway home
        #[arg(long)]
        run: bool,
        /// Print one JSON report, which has no secret in it
        #[arg(long)]
        json: bool,
    },
    /// Serve the API. When the server ends, sandboxes run on for the next one.
    Serve(Flags),
    /// Pause every sandbox, and end all of a home's processes, mounts and namespaces.
    Stop(Flags),
    /// Rebuild a home's damaged database. It deletes nothing.
    Repair(Flags),
    /// Be the one address of a cluster, by default on port 8080.
    Gateway(CommonFlags),
    /// Place a cluster's sandboxes, by default on port 9090. Run two or more.
    Scheduler(CommonFlags),
    /// The storage process, which `serve` starts.
    #[command(hide = true)]
    Storage(storage::Arguments),
    /// One comparison of two filesystems, which `serve` asks for.
    #[command(hide = true)]
    Diff,
    /// One trial of a ublk device, which `serve` and `doctor` ask for.
    #[command(hide = true)]
    TryUblk,
}

fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    // Each sandbox, layer and stream holds files open.
    let hard = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?;
    let runtime = tokio::runtime::Runtime::new;
    let settle_on = |flags: Flags, port| {
        let settings = flags.resolve(port)?;
        start_logging(settings.log_format, "info", std::io::stderr).map(|()| settings)
    };
    let settle = |flags| settle_on(flags, 8000);
    match command {
        Command::Setup { flags, fetch_firecracker } => {
            setup::run(&settle(flags)?, fetch_firecracker)
        }
        Command::Doctor { flags, run, json } => {
            let settings = flags.resolve(8000)?;
            start_logging(settings.log_format, "error", std::io::stderr)?;
            runtime()?.block_on(doctor::run(&settings, run, json))
        }
        Command::Repair(flags) => repair::run(&flags.resolve_for_stop()?.0),
        Command::TryUblk => Ok(blockdev_ublk::try_device()?),
        Command::Serve(flags) => runtime()?.block_on(serve::run(settle(flags)?)),
        Command::Stop(flags) => {
            let (home, log_format) = flags.resolve_for_stop()?;
            start_logging(log_format, "info", std::io::stderr)?;
            runtime()?.block_on(stop::run(&home))
        }
        Command::Gateway(flags) => {
            runtime()?.block_on(parts::gateway(settle_on(flags.into(), 8080)?))
        }
        Command::Scheduler(flags) => {
            runtime()?.block_on(parts::scheduler(settle_on(flags.into(), 9090)?))
        }
        Command::Diff => Ok(orchestrator::serve_diff()?),
        Command::Storage(arguments) => {
            start_logging(LogFormat::Text, "info", arguments.log_writer())?;
            storage::run(&arguments)
        }
    }
}

fn start_logging(
    format: LogFormat,
    default_level: &str,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> Result<()> {
    let filter = std::env::var("AENV_LOG").unwrap_or_else(|_| default_level.into());
    // A misspelt level would be taken for a target, and silence all else.
    let is_clear = |part: &str| part.contains('=') || part.parse::<LevelFilter>().is_ok();
    let filter = filter.parse::<Targets>().ok().filter(|_| filter.split(',').all(is_clear));
    let filter = filter.context("AENV_LOG must be like `debug` or `warn,orchestrator=info`")?;
    let output = tracing_subscriber::fmt::layer().with_target(false).with_writer(writer);
    let output = match format {
        LogFormat::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => output.json().flatten_event(true).with_current_span(false).boxed(),
    };
    tracing_subscriber::registry().with(output).with(filter).init();
    Ok(())
}

fn require_root(command: &str) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "`aenv-server {command}` works with namespaces, mounts and devices: run it as root"
    );
    Ok(())
}
