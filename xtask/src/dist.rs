//! The release: one archive with the binaries, the guest assets, the deployments and the manual.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use guest_assets::Assets;

use crate::clients::Clients;
use crate::progress::step;
use crate::setup;
use crate::workspace::{ALL_FEATURES, Workspace};

const NAME: &str = concat!("aenv-server-", env!("CARGO_PKG_VERSION"), "-x86_64-linux");
pub(crate) const DEPLOY: &str = "bins/aenv-server/deploy";

/// Makes the release. Returns the folder that holds the archive, the install script and their checksums.
pub(crate) fn make(workspace: &Workspace) -> Result<PathBuf> {
    setup::run_with(workspace, Clients::Unwanted, ALL_FEATURES)?;
    let folder = pack(workspace, "dist")?;
    if workspace.profile != "release" {
        eprintln!("Its binaries have the {} profile, so do not publish it.", workspace.profile);
    }
    Ok(folder)
}

/// Packs a release from the existing binaries and assets, without building them. Replaces the folder `name` in
/// Cargo's target folder with the result, and returns that folder.
pub(crate) fn pack(workspace: &Workspace, name: &str) -> Result<PathBuf> {
    let folder = workspace.target.join(name);
    let archive = format!("{NAME}.tar.gz");
    step(&format!("Pack {}", folder.join(&archive).display()), || {
        let stage = tempfile::tempdir_in(&workspace.target)?;
        let tree = stage.path().join(NAME);
        let draft = stage.path().join("dist");
        let binaries = ["aenv-server", "aenv", "envd"].map(|name| workspace.bin.join(name));
        copy(workspace, binaries, &tree.join("bin"))?;
        copy(workspace, Assets::entries(&workspace.assets)?, &tree.join("assets"))?;
        let texts = [DEPLOY, "docs", "README.md", "CHANGELOG.md", "LICENSE"];
        copy(workspace, texts.map(|name| workspace.checkout.join(name)), &tree)?;
        copy(workspace, [tree.join("deploy/install.sh")], &draft)?;

        let mut tar = Command::new("tar");
        tar.args(["--create", "--gzip", "--sparse", "--sort=name", "--mode=go=rX"]);
        tar.args(["--owner=0", "--group=0", "--numeric-owner"]);
        tar.args(["--exclude=secrets.env", "--exclude=.env", "--exclude=__pycache__"]);
        tar.arg("--file").arg(draft.join(&archive)).arg(NAME);
        workspace.signals.run(tar.current_dir(stage.path()))?;

        let mut digests = Command::new("sha256sum");
        let digests = digests.args([&archive, "install.sh"]).current_dir(&draft).output()?;
        ensure!(digests.status.success(), "sha256sum failed ({})", digests.status);
        fs::write(draft.join("SHA256SUMS"), digests.stdout)?;
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        Ok(fs::rename(draft, &folder)?)
    })?;
    Ok(folder)
}

/// Copies files and folders with `cp`, which keeps the sparse image of the base root sparse.
pub(crate) fn copy(
    workspace: &Workspace,
    from: impl IntoIterator<Item = PathBuf>,
    into: &Path,
) -> Result<()> {
    fs::create_dir_all(into)?;
    let mut cp = Command::new("cp");
    cp.args(["--recursive", "--sparse=always", "--reflink=auto", "--"]);
    workspace.signals.run(cp.args(from).arg(into))
}
