//! Turns a machine with Rust, a C compiler and apt into one that can run sandboxes and their tests.
//!
//! Each step detects by itself when its work is already done. Downloads run in parallel with compiling.

use std::path::Path;
use std::process::Command;
use std::{fs, io, thread};

use anyhow::{Context, Result};
use guest_assets::Assets;

use crate::clients::Clients;
use crate::progress::step;
use crate::workspace::{FEATURES, Workspace};
use crate::{packages, process};

/// The unlisted command with which xtask runs [`prepare_assets`] as root.
pub(crate) const PREPARE_ASSETS: &str = "prepare-assets";

const SYSTEM_PYTHON: &str = "/usr/bin/python3";

pub(crate) fn run(workspace: &Workspace, clients: Clients) -> Result<()> {
    run_with(workspace, clients, FEATURES)
}

pub(crate) fn run_with(workspace: &Workspace, clients: Clients, features: &str) -> Result<()> {
    step("Set up", || {
        process::authorize()?;
        packages::install(workspace)?;
        thread::scope(|scope| {
            let venv = scope.spawn(|| {
                let _lock = workspace.lock("venv")?;
                make_venv(workspace, "tests/requirements.txt", &workspace.venv)
            });
            let clients = scope.spawn(|| clients.install(workspace));
            let assets = scope
                .spawn(|| workspace.signals.run(workspace.xtask_as_root().arg(PREPARE_ASSETS)));
            let built = build(workspace, features);
            [venv, assets, clients].map(process::join).into_iter().fold(built, Result::and)
        })?;
        step("Finish the guest assets", || {
            workspace.signals.run(workspace.server_as_root().arg("setup").stdout(io::stderr()))
        })
    })
}

/// Makes the assets that do not depend on envd.
pub(crate) fn prepare_assets(workspace: &Workspace) -> Result<()> {
    step("Prepare the guest kernel and base root", || {
        Ok(Assets::prepare(&workspace.assets, &mut detail)?)
    })
}

pub(crate) fn remake_base_root(workspace: &Workspace) -> Result<()> {
    if !process::is_root() {
        return workspace.signals.run(workspace.xtask_as_root().arg("rootfs"));
    }
    packages::install(workspace)?;
    step("Remake the base root", || Ok(Assets::remake_base_root(&workspace.assets, &mut detail)?))
}

pub(crate) fn compile_kernel(workspace: &Workspace) -> Result<()> {
    if !process::is_root() {
        return workspace.signals.run(workspace.xtask_as_root().args(["kernel", "--no-setup"]));
    }
    packages::install(workspace)?;
    packages::install_these(workspace, packages::FOR_THE_KERNEL)?;
    step("Make the tuned kernel", || Ok(Assets::compile_kernel(&workspace.assets, &mut detail)?))
}

fn detail(line: &str) {
    eprintln!("    {line}");
}

pub(crate) fn build(workspace: &Workspace, features: &str) -> Result<()> {
    let mut cargo = workspace.cargo("build");
    cargo.args(["--profile", workspace.profile]);
    cargo.args(["--package=aenv-server", "--package=aenv", "--package=envd"]);
    step(&format!("Build the {} binaries", workspace.profile), || {
        workspace.signals.run(cargo.args(["--features", features]))
    })
}

/// Makes a venv, unless it is up to date. A copy of the requirements is written last, and marks the venv as
/// complete.
pub(crate) fn make_venv(workspace: &Workspace, requirements: &str, venv: &Path) -> Result<()> {
    let name = format!("Make a Python venv from {requirements}");
    let requirements = workspace.checkout.join(requirements);
    let wanted = fs::read(&requirements)
        .with_context(|| format!("cannot read {}", requirements.display()))?;
    let stamp = venv.join("requirements.txt");
    let its_python = venv.join("bin/python");
    if its_python.exists() && fs::read(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    // Prefer the system's Python, because python3-venv was installed for that one.
    let python = if Path::new(SYSTEM_PYTHON).exists() { SYSTEM_PYTHON } else { "python3" };
    step(&name, || {
        workspace.signals.run(Command::new(python).args(["-m", "venv", "--clear"]).arg(venv))?;
        let mut pip = Command::new(its_python);
        pip.args([
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--requirement",
        ]);
        workspace.signals.run(pip.arg(&requirements))?;
        Ok(fs::write(&stamp, wanted)?)
    })
}
