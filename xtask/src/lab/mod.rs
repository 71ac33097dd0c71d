//! The lab: an emulated machine with a working `/dev/kvm` and ublk, whatever the host has.
//!
//! It boots the guests' Debian kernel straight onto the host's root, shared over virtio-fs, so it has
//! no image to build and runs the host's own programs. It is a test bench, not a sandbox: what runs in
//! it is root on the host's files.
//!
//! The [production](Shape::Production) lab also boots a Debian system of its own, and the command runs beside
//! that system.

mod job;
mod machine;
mod modules;
mod production;
mod relay;

use std::ffi::OsString;
use std::io;
use std::process::{Command, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_assets::Kernel;

use self::job::Job;
use self::machine::Machine;
pub(crate) use self::machine::Virtiofsd;
use crate::process;
use crate::workspace::Workspace;

const BOOT_DEADLINE: Duration = Duration::from_secs(300);

/// What kind of machine a lab is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    /// A machine with 8 GiB that runs nothing but the command.
    Small,
    /// A machine with 96 GiB that also runs Debian 13, with systemd, udev, Docker and the installed service.
    Production,
}

/// Returns a command that starts a lab. Arguments that are added to it are the command to run in the lab.
pub(crate) fn command(workspace: &Workspace, shape: Shape) -> Command {
    let mut xtask = workspace.xtask_as_root();
    xtask.args(["lab", "--no-setup"]);
    xtask.args((shape == Shape::Production).then_some("--production")).arg("--");
    xtask
}

/// Runs the command line `arguments` in a new lab, and returns the command's exit status.
pub(crate) fn run(workspace: &Workspace, shape: Shape, arguments: &[OsString]) -> Result<ExitCode> {
    if !process::is_root() {
        let status = workspace.signals.status(command(workspace, shape).args(arguments));
        return status.map(process::exit_code);
    }
    let kernel =
        Kernel::debian(&workspace.assets).context("the lab needs `cargo xtask setup` once")?;
    let job = Job::new(workspace, &modules::root(workspace, &kernel)?, arguments)?;
    if shape == Shape::Production {
        job.add_system(&production::prepare(workspace)?)?;
    }
    let start = Instant::now();

    thread::scope(|scope| {
        // Dropping the machine closes its output, which ends the relays.
        let (machine, stdout, stderr) = Machine::start(workspace, &kernel, &job, shape)?;
        let relays = [
            scope.spawn(|| relay::copy(stdout, io::stdout(), job.end_mark())),
            scope.spawn(|| relay::copy(stderr, io::stderr(), job.end_mark())),
        ];
        workspace.signals.poll(|| {
            let late = start.elapsed() > BOOT_DEADLINE && !job.has_booted();
            ensure!(!late, "the lab has not booted in {BOOT_DEADLINE:?}\n{}", machine.log_tails());
            let ended = relays.iter().filter(|relay| relay.is_finished()).count();
            // Stop when both relays have ended, or when one ends before the job does. A relay ends early if the
            // reader of xtask's output has closed the pipe, or if the machine has died.
            Ok((ended == relays.len() || ended > 0 && job.status().is_none()).then_some(()))
        })?;
        let last_words = machine.log_tails();
        drop(machine);
        relays
            .into_iter()
            .try_for_each(process::join)
            .context("cannot pass on the lab's output")?;
        job.status().with_context(|| format!("the lab ended before its command did\n{last_words}"))
    })
}
