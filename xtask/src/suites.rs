//! The test suites. All that were asked for run, even after a failure, and a summary ends the output.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use guest_assets::Assets;

use crate::process;
use crate::skips::{Libtest, NEEDS_ROOT, Skip};
use crate::workspace::{self, FEATURES, Workspace};

const LIFECYCLE: &str = "tests/lifecycle";

const SUITES: [Suite; 5] = [
    Suite { name: "unit", run: unit },
    Suite { name: "root", run: root },
    Suite { name: "api", run: api },
    Suite { name: "lifecycle", run: lifecycle },
    Suite { name: "lab", run: lab },
];

#[derive(Clone, Copy)]
pub(crate) struct Suite {
    name: &'static str,
    run: fn(&Workspace, pytest_args: &[OsString]) -> Result<Outcome>,
}

enum Outcome {
    Ran { passed: bool, skips: Vec<Skip> },
    Skipped(&'static str),
}

/// The suites with these names, or all of them if there is no name.
pub(crate) fn named(names: &[&str]) -> Result<Vec<Suite>> {
    let find = |name: &&str| {
        let known = SUITES.map(|suite| suite.name).join(", ");
        let suite = SUITES.into_iter().find(|suite| suite.name == *name);
        suite.with_context(|| format!("there is no suite `{name}`; the suites are {known}"))
    };
    if names.is_empty() { Ok(SUITES.into()) } else { names.iter().map(find).collect() }
}

pub(crate) fn run(workspace: &Workspace, suites: &[Suite], pytest_args: &[OsString]) -> Result<()> {
    let (mut summary, mut failed) = (Vec::new(), Vec::new());
    for Suite { name, run } in suites {
        eprintln!("==> Test: {name}");
        let start = Instant::now();
        let outcome = run(workspace, pytest_args);
        let seconds = start.elapsed().as_secs();
        workspace.signals.check()?;
        match outcome {
            Ok(Outcome::Skipped(reason)) => summary.push(format!("{name:<10} SKIPPED: {reason}")),
            Ok(Outcome::Ran { passed, skips }) => {
                summary.push(format!(
                    "{name:<10} {} in {seconds} s",
                    if passed { "passed" } else { "FAILED" }
                ));
                summary.extend(
                    skips
                        .iter()
                        .map(|skip| format!("{:<10} skipped {}: {}", "", skip.test, skip.reason)),
                );
                failed.extend((!passed).then_some(*name));
            }
            Err(error) => {
                summary.push(format!("{name:<10} FAILED: {error:#}"));
                failed.push(name);
            }
        }
    }
    println!("\n==> Summary\n{}", summary.join("\n"));
    ensure!(failed.is_empty(), "these suites failed: {}", failed.join(", "));
    Ok(())
}

fn unit(workspace: &Workspace, _: &[OsString]) -> Result<Outcome> {
    let (passed, mut skips) = libtest(workspace, cargo_test(workspace).arg("--"))?;
    skips.retain(|skip| skip.reason != NEEDS_ROOT);
    Ok(Outcome::Ran { passed, skips })
}

fn root(workspace: &Workspace, _: &[OsString]) -> Result<Outcome> {
    // Cargo stays the user's; only the test binaries that it starts go through sudo.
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
    let (passed, skips) = libtest(workspace, &mut cargo)?;
    Ok(Outcome::Ran { passed, skips })
}

/// The harness gives the reason for an `#[ignore]` only when it is asked to run that test.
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

fn api(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "tests/api", pytest_args)
}

fn lifecycle(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, LIFECYCLE, pytest_args)
}

fn on_qemu(workspace: &Workspace, folder: &str, pytest_args: &[OsString]) -> Result<Outcome> {
    let python = || workspace.as_root(&workspace.python());
    pytest(workspace, python, &["--engine=qemu", "--disk-export=fuse"], &[&[folder]], pytest_args)
}

fn lab(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    let Some(firecracker) = firecracker(workspace)? else {
        return Ok(Outcome::Skipped(
            "there is no Firecracker in AENV_FIRECRACKER, on PATH or in the assets",
        ));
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
    let options = ["--engine=firecracker", "--disk-export=ublk"];
    pytest(workspace, python, &options, &[&[&memory], &[LIFECYCLE, &rest]], pytest_args)
}

fn firecracker(workspace: &Workspace) -> Result<Option<PathBuf>> {
    let path = process::root_path();
    let on_path =
        || env::split_paths(&path).map(|dir| dir.join("firecracker")).find(|file| file.is_file());
    Ok(workspace::path_in("AENV_FIRECRACKER")?
        .or_else(on_path)
        .or_else(|| Assets::firecracker_in(&workspace.assets)))
}

fn cargo_test(workspace: &Workspace) -> Command {
    let mut cargo = workspace.cargo("test");
    cargo.args(["--workspace", "--no-fail-fast", "--features", FEATURES]);
    cargo
}

fn libtest(workspace: &Workspace, cargo: &mut Command) -> Result<(bool, Vec<Skip>)> {
    let mut output = Libtest::default();
    let status = workspace.signals.lines(cargo.arg("--show-output"), |line| {
        if output.read(line) {
            println!("{line}");
        }
    })?;
    Ok((status.success(), output.skips))
}

/// Runs one pytest for each of `parts`, all at once.
fn pytest(
    workspace: &Workspace,
    python: impl Fn() -> Command + Sync,
    options: &[&str],
    parts: &[&[&str]],
    args: &[OsString],
) -> Result<Outcome> {
    /// Its status when the user's arguments select nothing in a part.
    const NO_TESTS: Option<i32> = Some(5);
    let run = |part: &[&str]| {
        let mut pytest = python();
        pytest.args(["-u", "-m", "pytest", "--verbose", "-rsfE", "-p", "no:cacheprovider"]);
        let mut skips = Vec::new();
        let status =
            workspace.signals.lines(pytest.args(options).args(part).args(args), |line| {
                println!("{line}");
                skips.extend(Skip::from_pytest(line));
            })?;
        anyhow::Ok((status, skips))
    };
    let mut results = thread::scope(|scope| {
        let threads: Vec<_> = parts.iter().map(|part| scope.spawn(|| run(part))).collect();
        threads.into_iter().map(process::join).collect::<Result<Vec<_>>>()
    })?;
    results.retain(|(status, _)| status.code() != NO_TESTS);
    if results.is_empty() {
        ensure!(!args.is_empty(), "pytest found no tests");
        return Ok(Outcome::Skipped("the arguments select none of its tests"));
    }
    let passed = results.iter().all(|(status, _)| status.success());
    Ok(Outcome::Ran { passed, skips: results.into_iter().flat_map(|(_, skips)| skips).collect() })
}

fn toml_string(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
