//! The suites that cargo runs.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{ETCD_VARIABLE, Outcome};
use crate::failures::Failures;
use crate::skips::{Libtest, NEEDS_ROOT, Skip};
use crate::workspace::{FEATURES, Workspace};
use crate::{clients, process};

pub(super) fn unit(workspace: &Workspace, _: &[OsString]) -> Result<Outcome> {
    libtest(workspace, cargo_test(workspace).arg("--"))
}

pub(super) fn root(workspace: &Workspace, _: &[OsString]) -> Result<Outcome> {
    // Cargo runs as the user. Only the test binaries that it starts go through sudo.
    let mut cargo = cargo_test(workspace);
    if !process::is_root() {
        let runner: Vec<_> =
            process::sudo().iter().map(|word| toml_string(&word.to_string_lossy())).collect();
        cargo.arg(format!("--config=target.'cfg(unix)'.runner=[{}]", runner.join(",")));
    }
    cargo.env("AENV_ASSETS", &workspace.assets).env("AENV_BIN", &workspace.bin);
    cargo.args(["--tests", "--", "--ignored", "--exact"]);
    for other in ignored_tests(workspace)?.iter().filter(|skip| skip.reason != NEEDS_ROOT) {
        cargo.args(["--skip", &other.test]);
    }
    libtest(workspace, &mut cargo)
}

/// Lists the ignored tests with their reasons. The harness's `--list` leaves out the reason for an `#[ignore]`,
/// so a second pass asks it to run those tests, which it skips while printing each reason.
fn ignored_tests(workspace: &Workspace) -> Result<Vec<Skip>> {
    workspace.signals.run(cargo_test(workspace).args(["--tests", "--no-run"]))?;
    let mut names = Vec::new();
    let mut list = cargo_test(workspace);
    list.args(["--tests", "--", "--list", "--ignored"]);
    let collect = |line: &str| names.extend(line.strip_suffix(": test").map(String::from));
    ensure!(workspace.signals.lines(&mut list, collect)?.success(), "cannot list the tests");

    let mut output = Libtest::default();
    if !names.is_empty() {
        let mut ask = cargo_test(workspace);
        ask.args(["--tests", "--", "--exact"]).args(names);
        workspace.signals.lines(&mut ask, |line| _ = output.read(line))?;
    }
    Ok(output.skips)
}

pub(super) fn cargo_test(workspace: &Workspace) -> Command {
    let mut cargo = workspace.cargo("test");
    cargo.args(["--workspace", "--no-fail-fast", "--features", FEATURES]);
    cargo.envs(clients::etcd(workspace).map(|etcd| (ETCD_VARIABLE, etcd)));
    cargo
}

fn libtest(workspace: &Workspace, cargo: &mut Command) -> Result<Outcome> {
    let mut output = Libtest::default();
    let mut failures = Failures::default();
    let status = workspace.signals.lines(cargo.arg("--show-output"), |line| {
        if output.read(line) {
            println!("{line}");
            failures.read_libtest(line);
        }
    })?;
    // Tests that need root do not count as skipped, because the `root` suite runs them.
    output.skips.retain(|skip| skip.reason != NEEDS_ROOT);
    Ok(Outcome::Ran { passed: status.success(), skips: output.skips, failures: failures.lines })
}

fn toml_string(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
