//! The last release, built from this repository's history and kept in the cache. The `upgrade` suite starts
//! from it, and the benchmark compares with it, so it is built with the same profile as the checkout.
//!
//! Its folder has `source`, `bin` and `assets`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use guest_assets::Assets;

use crate::progress::step;
use crate::workspace::{FEATURES, Workspace};
use crate::{dist, process};

const COMMIT: &str = "6f3518e";
const BINARIES: [&str; 3] = ["aenv-server", "aenv", "envd"];

/// The release's Rust examples, each as its crate and its name. The next two constants list their dependencies.
const RUST_EXAMPLES: [(&str, &str); 3] =
    [("api-e2b", "mount"), ("orchestrator", "fork"), ("overlaybd-lite", "read_stack")];
const OUR_CRATES: [&str; 7] =
    ["api-e2b", "orchestrator", "overlaybd-lite", "storaged", "vmm", "vmm-firecracker", "vmm-qemu"];
const OTHER_CRATES: &str = r#"
anyhow = "1"
axum = { version = "0.8", default-features = false }
tokio = "1"
"#;

pub(crate) fn prepare(workspace: &Workspace) -> Result<PathBuf> {
    let _lock = workspace.lock("release")?;
    let folder = workspace.cache.join(format!("release-{COMMIT}-{}", workspace.profile));
    if !folder.exists() {
        let draft = folder.with_extension("new");
        step(&format!("Build the release {COMMIT}"), || build(workspace, &draft))?;
        fs::rename(draft, &folder)?;
    }
    step("Compile the release's Rust examples", || check_rust_examples(workspace, &folder))?;
    Ok(folder)
}

/// Builds the release in `folder`. An interrupted build resumes where it stopped.
fn build(workspace: &Workspace, folder: &Path) -> Result<()> {
    let source = folder.join("source");
    let archive = folder.join("source.tar");
    fs::create_dir_all(&source)?;
    let mut git = Command::new("git");
    git.current_dir(&workspace.checkout).args(["archive", COMMIT, "--output"]).arg(&archive);
    workspace.signals.run(&mut git).context("this needs the repository's whole history")?;
    workspace.signals.run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&source))?;
    fs::remove_file(archive)?;

    let target = folder.join("target");
    let mut cargo = workspace.cargo("build");
    cargo.current_dir(&source).env("CARGO_TARGET_DIR", &target);
    cargo.args(["--profile", workspace.profile, "--features", FEATURES]);
    workspace.signals.run(cargo.args(BINARIES.map(|name| format!("--package={name}"))))?;
    dist::copy(
        workspace,
        BINARIES.map(|name| target.join(workspace.profile).join(name)),
        &folder.join("bin"),
    )?;

    // Start from a copy of the current assets. The release's `setup` keeps the assets that it would build
    // identically, and packs the release's own envd.
    let assets = folder.join("assets");
    dist::copy(workspace, Assets::entries(&workspace.assets)?, &assets)?;
    let mut setup = process::as_root(&folder.join("bin/aenv-server"));
    workspace.signals.run(setup.args(["setup", "--engine=qemu", "--assets"]).arg(assets))?;
    Ok(fs::remove_dir_all(target)?)
}

/// Checks that the release's examples compile against the current crates. They are built in a package outside
/// the workspace, as a user's program would be.
fn check_rust_examples(workspace: &Workspace, release: &Path) -> Result<()> {
    let package = tempfile::tempdir_in(&workspace.cache)?;
    let quoted = |path: PathBuf| serde_json::to_string(&path);
    let mut manifest =
        "[workspace]\n[package]\nname = \"examples\"\nedition = \"2024\"\n".to_owned();
    for (home, name) in RUST_EXAMPLES {
        let path = quoted(release.join(format!("source/crates/{home}/examples/{name}.rs")))?;
        manifest += &format!("[[bin]]\nname = \"{name}\"\npath = {path}\n");
    }
    manifest += &format!("[dependencies]{OTHER_CRATES}");
    for name in OUR_CRATES {
        manifest +=
            &format!("{name}.path = {}\n", quoted(workspace.checkout.join("crates").join(name))?);
    }
    fs::write(package.path().join("Cargo.toml"), manifest)?;
    fs::copy(workspace.checkout.join("Cargo.lock"), package.path().join("Cargo.lock"))?;
    let mut cargo = workspace.cargo_unlocked("check");
    cargo.current_dir(&package).env("CARGO_TARGET_DIR", &workspace.target);
    workspace.signals.run(cargo.args(["--offline", "--quiet"]))
}
