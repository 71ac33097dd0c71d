//! The suites that pytest runs.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use anyhow::{Result, ensure};
use guest_assets::Assets;

use super::rust::cargo_test;
use super::{ETCD_VARIABLE, NO_FIRECRACKER, Outcome};
use crate::failures::Failures;
use crate::skips::Skip;
use crate::workspace::{self, ALL_FEATURES, Workspace};
use crate::{clients, process, setup};

const LIFECYCLE: &str = "tests/lifecycle";
const CHAOS: &str = "tests/resilience/test_chaos.py";

pub(super) fn api(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "api", pytest_args)
}

pub(super) fn sdk(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "sdk", pytest_args)
}

pub(super) fn images(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "images", pytest_args)
}

pub(super) fn repository(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "repository", pytest_args)
}

pub(super) fn lifecycle(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "lifecycle", pytest_args)
}

pub(super) fn resilience(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    parts_on_qemu(workspace, &[("resilience", &["tests/resilience", "--limits"])], pytest_args)
}

pub(super) fn cluster(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "cluster", pytest_args)
}

/// The lifecycle's tests look into a node's home, so their cluster has only one.
pub(super) fn gateway(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    let parts: [Part; 2] =
        [("sdk", &["tests/sdk", "--gateway=3"]), ("lifecycle", &[LIFECYCLE, "--gateway=1"])];
    parts_on_qemu(workspace, &parts, pytest_args)
}

pub(super) fn peers(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    setup::build(workspace, ALL_FEATURES)?;
    on_qemu(workspace, "peers", pytest_args)
}

/// A test build has the Rust examples too.
pub(super) fn examples(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    workspace.signals.run(cargo_test(workspace).args(["--no-run", "--quiet"]))?;
    on_qemu(workspace, "examples", pytest_args)
}

pub(super) fn deploy(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    let release = crate::deploy::prepare(workspace)?;
    let firecracker = firecracker(workspace)?;
    let python = || {
        let mut python = python(workspace);
        python.env("AENV_DIST", &release);
        python.envs(firecracker.iter().map(|path| ("AENV_FIRECRACKER", path)));
        python
    };
    pytest(workspace, python, &[], &[("deploy", &["tests/deploy"])], pytest_args)
}

pub(super) fn chaos(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    parts_on_qemu(workspace, &[("chaos", &[CHAOS, "--limits", "--timeout=0"])], pytest_args)
}

fn on_qemu(workspace: &Workspace, name: &str, pytest_args: &[OsString]) -> Result<Outcome> {
    parts_on_qemu(workspace, &[(name, &[&format!("tests/{name}")])], pytest_args)
}

fn parts_on_qemu(
    workspace: &Workspace,
    parts: &[Part],
    pytest_args: &[OsString],
) -> Result<Outcome> {
    let options = ["--engine=qemu", "--disk-export=fuse"];
    pytest(workspace, || python(workspace), &options, parts, pytest_args)
}

fn python(workspace: &Workspace) -> Command {
    let mut python = workspace.as_root(&workspace.python());
    python.env("AENV_CLIENTS", &workspace.clients);
    python.envs(clients::weed(workspace).map(|weed| ("AENV_WEED", weed)));
    python.envs(clients::etcd(workspace).map(|etcd| (ETCD_VARIABLE, etcd)));
    python
}

pub(super) fn lab(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    let Some(firecracker) = firecracker(workspace)? else {
        return Ok(Outcome::Skipped(NO_FIRECRACKER));
    };
    for binary in [&firecracker, &firecracker.with_file_name("jailer")] {
        ensure!(binary.is_file(), "{} does not exist", binary.display());
    }
    let python = || {
        let mut lab = workspace.xtask_as_root();
        lab.args(["lab", "--no-setup", "--"]).arg(workspace.python());
        lab.env("AENV_FIRECRACKER", &firecracker);
        lab
    };
    // A lab has one CPU, so two of them share the suite. Its memory tests are about half of it.
    let (memory, rest) =
        (format!("{LIFECYCLE}/test_memory.py"), format!("--ignore={LIFECYCLE}/test_memory.py"));
    let options = ["--engine=firecracker", "--disk-export=ublk", "--limits"];
    let parts: [Part; 2] = [("lab 1", &[&memory, CHAOS]), ("lab 2", &[LIFECYCLE, &rest])];
    pytest(workspace, python, &options, &parts, pytest_args)
}

pub(crate) fn firecracker(workspace: &Workspace) -> Result<Option<PathBuf>> {
    let path = process::root_path();
    let on_path =
        || env::split_paths(&path).map(|dir| dir.join("firecracker")).find(|file| file.is_file());
    Ok(workspace::path_in("AENV_FIRECRACKER")?
        .or_else(on_path)
        .or_else(|| Assets::firecracker_in(&workspace.assets)))
}

/// The label that marks the lines of one pytest, and the arguments that select its tests.
type Part<'a> = (&'a str, &'a [&'a str]);

/// Runs one pytest for each of `parts`, all at once.
fn pytest(
    workspace: &Workspace,
    python: impl Fn() -> Command + Sync,
    options: &[&str],
    parts: &[Part],
    args: &[OsString],
) -> Result<Outcome> {
    /// Its status when the user's arguments select nothing in a part.
    const NO_TESTS: Option<i32> = Some(5);
    let run = |&(label, part): &Part| {
        let mut pytest = python();
        pytest.args(["-u", "-m", "pytest", "--verbose", "-rsfE", "-p", "no:cacheprovider"]);
        let (mut skips, mut failures) = (Vec::new(), Failures::default());
        let status =
            workspace.signals.lines(pytest.args(options).args(part).args(args), |line| {
                println!("{label:<10} | {line}");
                skips.extend(Skip::from_pytest(line));
                failures.read_pytest(line);
            })?;
        anyhow::Ok((status, skips, failures.lines))
    };
    let mut results = thread::scope(|scope| {
        let threads: Vec<_> = parts.iter().map(|part| scope.spawn(|| run(part))).collect();
        threads.into_iter().map(process::join).collect::<Result<Vec<_>>>()
    })?;
    results.retain(|(status, ..)| status.code() != NO_TESTS);
    if results.is_empty() {
        ensure!(!args.is_empty(), "pytest found no tests");
        return Ok(Outcome::Skipped("the arguments select none of its tests"));
    }
    let passed = results.iter().all(|(status, ..)| status.success());
    let failures = results.iter().flat_map(|(.., failures)| failures.clone()).collect();
    let skips = results.into_iter().flat_map(|(_, skips, _)| skips).collect();
    Ok(Outcome::Ran { passed, skips, failures })
}
