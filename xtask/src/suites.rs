//! The test suites. All that were asked for run, even after a failure, and a summary ends the output.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{env, iter, thread};

use anyhow::{Context, Result, ensure};
use guest_assets::Assets;

use crate::clients::{self, Clients};
use crate::skips::{Libtest, NEEDS_ROOT, Skip};
use crate::workspace::{self, FEATURES, Workspace};
use crate::{process, setup};

const LIFECYCLE: &str = "tests/lifecycle";
const ETCD_VARIABLE: &str = "AENV_ETCD_PROGRAM";
const CHAOS: &str = "tests/resilience/test_chaos.py";

pub(crate) const NO_FIRECRACKER: &str =
    "there is no Firecracker in AENV_FIRECRACKER, on PATH or in the assets";

/// The chaos test alone.
pub(crate) const CHAOS_ALONE: Suite = Suite { name: "chaos", run: chaos, shares: false };

const SUITES: [Suite; 10] = [
    Suite { name: "unit", run: unit, shares: false },
    Suite { name: "root", run: root, shares: false },
    // The longest first, so that the lanes end together.
    Suite { name: "api", run: api, shares: true },
    Suite { name: "images", run: images, shares: true },
    Suite { name: "repository", run: repository, shares: true },
    Suite { name: "resilience", run: resilience, shares: true },
    Suite { name: "cluster", run: cluster, shares: true },
    Suite { name: "lifecycle", run: lifecycle, shares: true },
    Suite { name: "sdk", run: sdk, shares: true },
    Suite { name: "lab", run: lab, shares: false },
];

/// These repeat others or need another build, so they run only when they are named.
const ON_REQUEST: [Suite; 2] = [
    Suite { name: "gateway", run: gateway, shares: false },
    Suite { name: "peers", run: peers, shares: false },
];

/// How many suites that share the machine run at a time.
const LANES: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct Suite {
    name: &'static str,
    run: fn(&Workspace, pytest_args: &[OsString]) -> Result<Outcome>,
    /// It keeps about one core busy, in namespaces of its own, so another can run beside it.
    shares: bool,
}

enum Outcome {
    Ran { passed: bool, skips: Vec<Skip> },
    Skipped(&'static str),
}

/// The suites with these names, or all of them if there is no name.
pub(crate) fn named(names: &[&str]) -> Result<Vec<Suite>> {
    let find = |name: &&str| {
        let all = || SUITES.into_iter().chain(ON_REQUEST);
        let known = Vec::from_iter(all().map(|suite| suite.name)).join(", ");
        let suite = all().find(|suite| suite.name == *name);
        suite.with_context(|| format!("there is no suite `{name}`; the suites are {known}"))
    };
    if names.is_empty() { Ok(SUITES.into()) } else { names.iter().map(find).collect() }
}

pub(crate) fn clients(suites: &[Suite]) -> Clients {
    let need_them = ["cluster", "gateway", "images", "peers", "repository", "sdk"];
    let wanted = suites.iter().any(|suite| need_them.contains(&suite.name));
    if wanted { Clients::Wanted } else { Clients::Unwanted }
}

pub(crate) fn run(workspace: &Workspace, suites: &[Suite], pytest_args: &[OsString]) -> Result<()> {
    let mut results = Vec::new();
    for group in suites.chunk_by(|one, next| one.shares && next.shares) {
        results.extend(in_lanes(group, |suite| {
            let start = Instant::now();
            let outcome = workspace.signals.check().and_then(|()| {
                eprintln!("==> Test: {}", suite.name);
                (suite.run)(workspace, pytest_args)
            });
            (suite.name, outcome, start.elapsed().as_secs())
        }));
        workspace.signals.check()?;
    }

    let (mut summary, mut failed) = (Vec::new(), Vec::new());
    for (name, outcome, seconds) in results {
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
                failed.extend((!passed).then_some(name));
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

/// Does `work` on each item, [`LANES`] at a time, and gives the results in the items' order.
fn in_lanes<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let taken = AtomicUsize::new(0);
    let next = || {
        let index = taken.fetch_add(1, Ordering::Relaxed);
        items.get(index).map(|item| (index, work(item)))
    };
    let mut results: Vec<_> = thread::scope(|scope| {
        let lanes = [(); LANES].map(|()| scope.spawn(|| iter::from_fn(next).collect::<Vec<_>>()));
        lanes.into_iter().flat_map(process::join).collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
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
    on_qemu(workspace, "api", pytest_args)
}

fn sdk(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "sdk", pytest_args)
}

fn images(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "images", pytest_args)
}

fn repository(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "repository", pytest_args)
}

fn lifecycle(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "lifecycle", pytest_args)
}

fn resilience(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    parts_on_qemu(workspace, &[("resilience", &["tests/resilience", "--limits"])], pytest_args)
}

fn cluster(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    on_qemu(workspace, "cluster", pytest_args)
}

/// The lifecycle's tests look into a node's home, so their cluster has only one.
fn gateway(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    let parts: [Part; 2] =
        [("sdk", &["tests/sdk", "--gateway=3"]), ("lifecycle", &[LIFECYCLE, "--gateway=1"])];
    parts_on_qemu(workspace, &parts, pytest_args)
}

fn peers(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
    setup::build(workspace, &format!("{FEATURES},aenv-server/peers"))?;
    on_qemu(workspace, "peers", pytest_args)
}

fn chaos(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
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
    let python = || {
        let mut python = workspace.as_root(&workspace.python());
        python.env("AENV_CLIENTS", &workspace.clients);
        python.envs(clients::weed(workspace).map(|weed| ("AENV_WEED", weed)));
        python.envs(clients::etcd(workspace).map(|etcd| (ETCD_VARIABLE, etcd)));
        python
    };
    let options = ["--engine=qemu", "--disk-export=fuse"];
    pytest(workspace, python, &options, parts, pytest_args)
}

fn lab(workspace: &Workspace, pytest_args: &[OsString]) -> Result<Outcome> {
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

fn cargo_test(workspace: &Workspace) -> Command {
    let mut cargo = workspace.cargo("test");
    cargo.args(["--workspace", "--no-fail-fast", "--features", FEATURES]);
    cargo.envs(clients::etcd(workspace).map(|etcd| (ETCD_VARIABLE, etcd)));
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
        let mut skips = Vec::new();
        let status =
            workspace.signals.lines(pytest.args(options).args(part).args(args), |line| {
                println!("{label:<10} | {line}");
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_lane_that_is_free_takes_the_next_item_and_results_keep_their_order() {
        // The first item can end only once the other lane has got through to the last.
        let meeting = Barrier::new(2);
        let results = in_lanes(&[0, 1, 2], |&item| {
            if item != 1 {
                meeting.wait();
            }
            item * 10
        });
        assert_eq!(results, [0, 10, 20]);
    }
}
