//! The AgentENV server: its arguments, and the wiring of its parts.

mod connection_slots;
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
mod repair;
mod retirement;
mod serve;
mod settings;
mod setup;
mod signals;
mod stop;
mod storage;
mod supervisor;

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::settings::{CommonFlags, Flags, LogFormat};
use crate::supervisor::supervise;

/// Runs agent environments in microVMs, behind E2B's API.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Build the guest's kernel, initramfs and root filesystem, and prepare this host.
    Setup {
        #[command(flatten)]
        flags: Flags,
        /// Fetch Firecracker even if KVM does not work here. RELEASE is the path
        /// or URL of a copy of its official archive
        #[arg(long, value_name = "RELEASE", require_equals = true)]
        fetch_firecracker: Option<Option<String>>,
    },
    /// Check this host: show which engine and disk export it gets, why, and how to fix what is missing.
    Doctor {
        #[command(flatten)]
        flags: Flags,
        /// Also boot, fork, pause and resume a real guest, in a temporary home
        #[arg(long)]
        run: bool,
        /// Print the report as one JSON document. It contains no secrets
        #[arg(long)]
        json: bool,
    },
    /// Serve the API. When the server exits, sandboxes keep running and the next server adopts them.
    Serve(Flags),
    /// Pause every sandbox, and remove all the processes, mounts and namespaces that belong to the home.
    Stop(Flags),
    /// Rebuild a home's damaged database. It deletes nothing.
    Repair(Flags),
    /// Run a gateway, the address at which clients reach a cluster. The default port is 8080.
    Gateway(CommonFlags),
    /// Run a scheduler, which places a cluster's sandboxes on nodes. Run two or more. The default port is 9090.
    Scheduler(CommonFlags),
    /// The storage process, which `serve` starts.
    #[command(hide = true)]
    Storage(storage::Arguments),
    /// Keep the storage process's exports alive between two such processes. The storage process starts this.
    #[command(hide = true)]
    HoldExports {
        /// The storage process's folder. It is only there to be seen in a list of processes.
        dir: std::path::PathBuf,
    },
    /// Compare two filesystems. `serve` runs this once for each diff.
    #[command(hide = true)]
    Diff,
    /// Relay the connections of one sandbox. `serve` runs this while a sandbox has some that need it.
    #[command(hide = true)]
    Relay,
    /// Check that a ublk device can be added. `serve` and `doctor` run this.
    #[command(hide = true)]
    TryUblk,
}

fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<ExitCode> {
    // Raise the limit on open files, because each sandbox, layer and stream holds some.
    let hard = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard })?;
    let runtime = tokio::runtime::Runtime::new;
    let resolve_with_port = |flags: Flags, port| {
        let settings = flags.resolve(port)?;
        start_logging(settings.log_format, "info", std::io::stderr).map(|()| settings)
    };
    let resolve = |flags| resolve_with_port(flags, 8000);
    let done = match command {
        Command::Setup { flags, fetch_firecracker } => {
            setup::run(&resolve(flags)?, fetch_firecracker)
        }
        Command::Doctor { flags, run, json } => {
            let settings = flags.resolve(8000)?;
            start_logging(settings.log_format, "error", std::io::stderr)?;
            runtime()?.block_on(doctor::run(&settings, run, json))
        }
        Command::Repair(flags) => repair::run(&flags.resolve_for_stop()?.0),
        Command::TryUblk => Ok(blockdev_ublk::try_device()?),
        Command::Serve(flags) => {
            return supervise(|supervisor| {
                runtime()?.block_on(serve::run(resolve(flags)?, supervisor))
            });
        }
        Command::Stop(flags) => {
            let (home, log_format) = flags.resolve_for_stop()?;
            start_logging(log_format, "info", std::io::stderr)?;
            runtime()?.block_on(stop::run(&home))
        }
        Command::Gateway(flags) => {
            return supervise(|supervisor| {
                runtime()?
                    .block_on(parts::gateway(resolve_with_port(flags.into(), 8080)?, supervisor))
            });
        }
        Command::Scheduler(flags) => {
            runtime()?.block_on(parts::scheduler(resolve_with_port(flags.into(), 9090)?))
        }
        Command::HoldExports { .. } => Ok(storaged::serve_as_holder()?),
        Command::Diff => Ok(orchestrator::serve_diff()?),
        Command::Relay => Ok(orchestrator::serve_relay()?),
        Command::Storage(arguments) => {
            start_logging(LogFormat::Text, "info", arguments.log_writer())?;
            storage::run(&arguments)
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}

/// A command that runs this same program.
fn own_program() -> Result<std::process::Command> {
    // If an upgrade has replaced this program's file, its path is gone, and `/proc/self/exe` is used instead.
    let program = std::env::current_exe()?;
    let mut command = std::process::Command::new(if program.exists() {
        &program
    } else {
        Path::new("/proc/self/exe")
    });
    command.arg0(program).env_remove(supervisor::VARIABLE);
    Ok(command)
}

fn start_logging(
    format: LogFormat,
    default_level: &str,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> Result<()> {
    let filter = std::env::var("AENV_LOG").unwrap_or_else(|_| default_level.into());
    // Each part must be a level or `target=level`. A misspelt level would be parsed as a target, which would
    // silence all other logging.
    let is_clear = |part: &str| part.contains('=') || part.parse::<LevelFilter>().is_ok();
    let filter =
        if filter.split(',').all(is_clear) { filter.parse::<Targets>().ok() } else { None };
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
