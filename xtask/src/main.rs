//! Set-up, tests, benchmark, demo, lab and release for the AgentENV workspace.

mod bench;
mod clients;
mod cluster;
mod debian13;
mod demo;
mod deploy;
mod dist;
mod engines;
mod failures;
mod images;
mod lab;
mod packages;
mod process;
mod progress;
mod release;
mod servers;
mod setup;
mod skips;
mod suites;
mod workspace;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::clients::Clients;
use crate::lab::Shape;
use crate::workspace::Workspace;

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  setup                         Install packages; build the binaries, guest assets and Python venv
  setup --all                   The same, and install E2B's other clients, an S3 server, etcd and a registry, for tests
  demo                          Fork a sandbox into rollouts through the E2B SDK
  cluster                       Run etcd, an S3 server, two schedulers, a gateway and three nodes, until Ctrl-C
  test [SUITE...] [-- ARG...]   Run unit, root, api, resilience, rewards, lifecycle, sdk, egress and volumes, or the suites
                                that are named; ARGs go to pytest. Where KVM works, they use Firecracker
  test --all                    Also run matrix, images, cluster, repository, examples, lab, upgrade, qemu10, host, gateway, peers and deploy
  chaos [--seed N] [--kills N]  Kill the server, its storage and VMMs at random, and check every guest; 200 kills by default
  bench [--json] [ROW...]       Measure the product beside the bare engine: here, or with --lab or --production in a lab
  lab -- CMD [ARG...]           Run CMD as root in an emulated machine that has KVM and ublk
  lab --production -- CMD       The same in one with 96 GiB, systemd, udev, Docker and the installed service
  dist                          Make the release archive in target/dist, with its checksums and install script
  kernel                        Compile the tuned guest kernel, and have guests boot it from now on
  rootfs                        Make the base root anew

demo, cluster, test, chaos, bench and lab run setup first, and kernel last, unless they are given --no-setup.";

fn main() -> ExitCode {
    let args: Vec<_> = env::args_os().skip(1).collect();
    // The demo and the tests measure nothing, so they use the binaries that are quicker to compile.
    let is_quick = args.first().is_some_and(|command| command == "demo" || command == "test");
    let default_profile = if is_quick { "quick" } else { "release" };
    let outcome = Workspace::find(default_profile).and_then(|workspace| {
        let outcome = run(&workspace, &args);
        workspace.signals.exit_code().map_or(outcome, Ok)
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(workspace: &Workspace, args: &[OsString]) -> Result<ExitCode> {
    let mut halves = args.splitn(2, |arg| arg == "--");
    let ours = halves.next().unwrap_or_default();
    let passed_on = halves.next().unwrap_or_default();
    let ours: Vec<_> = ours.iter().map(|arg| arg.to_string_lossy()).collect();
    let words: Vec<&str> =
        ours.iter().map(AsRef::as_ref).filter(|word| *word != "--no-setup").collect();
    let set_up =
        |clients| if words.len() == ours.len() { setup::run(workspace, clients) } else { Ok(()) };

    match (&words[..], passed_on) {
        ([] | ["help"] | [.., "-h" | "--help"], _) => println!("{USAGE}"),
        (["setup"], []) => setup::run(workspace, Clients::Unwanted)?,
        (["setup", "--all"], []) => setup::run(workspace, Clients::Required)?,
        (["kernel"], []) => {
            setup::compile_kernel(workspace).and_then(|()| set_up(Clients::Unwanted))?
        }
        (["dist"], []) => println!("{}", dist::make(workspace)?.display()),
        (["rootfs"], []) => setup::remake_base_root(workspace)?,
        ([setup::PREPARE_ASSETS], []) => setup::prepare_assets(workspace)?,
        (["demo"], []) => set_up(Clients::Unwanted).and_then(|()| demo::run(workspace))?,
        (["cluster"], []) => set_up(Clients::Unwanted).and_then(|()| cluster::run(workspace))?,
        (["test", names @ ..], pytest_args) => {
            let suites = suites::named(names)?;
            set_up(suites::clients(&suites))?;
            suites::run(workspace, &suites, pytest_args)?;
        }
        (["chaos", options @ ..], pytest_args) => {
            set_up(Clients::Unwanted)?;
            let options = ["--kills=200"].iter().chain(options).map(OsString::from);
            let args = Vec::from_iter(options.chain(pytest_args.iter().cloned()));
            suites::run(workspace, &[suites::CHAOS_ALONE], &args)?;
        }
        (["bench", args @ ..], []) => {
            set_up(Clients::Unwanted).and_then(|()| bench::run(workspace, args))?
        }
        (["lab", option @ ..], command @ [_, ..]) if matches!(option, [] | ["--production"]) => {
            let shape = if option.is_empty() { Shape::Small } else { Shape::Production };
            return set_up(Clients::Unwanted).and_then(|()| lab::run(workspace, shape, command));
        }
        (["lab", ..], _) => bail!("the lab needs a command after `--`\n\n{USAGE}"),
        _ => bail!("cannot make sense of `{}`\n\n{USAGE}", args.join(" ".as_ref()).display()),
    }
    Ok(ExitCode::SUCCESS)
}
