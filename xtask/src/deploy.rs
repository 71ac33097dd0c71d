//! Prepares what the `deploy` suite needs. The tests have no network, so all downloads happen here.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::progress::step;
use crate::workspace::Workspace;
use crate::{clients, dist, images, packages, process};

const PACKAGES: &[&str] = &["aardvark-dns", "buildah", "iptables", "netavark", "podman", "runc"];

/// The tools from conda-forge: for each, its folder in the cache, its package, and a program that the package
/// has.
const TOOLS: [(&str, &str, &str); 3] = [
    ("compose", "docker-compose=5", "docker-compose"),
    ("kubectl", "kubernetes-client=1.34", "kubectl"),
    ("kubernetes", "kubernetes-server=1.34", "kube-apiserver"),
];

/// The packages of the host that the tests install the release on: those of a small Debian server, and those
/// that the install script would otherwise download.
pub(crate) const HOST_PACKAGES: &str =
    "systemd,dbus,apt,ca-certificates,curl,e2fsprogs,kmod,nftables,qemu-system-x86,xz-utils";

const BASE_IMAGE: &str = "localhost/aenv-test-base";
const IMAGE: &str = "localhost/aenv-test";

/// Prepares the suite, and returns the release's folder.
pub(crate) fn prepare(workspace: &Workspace) -> Result<PathBuf> {
    let release = dist::make(workspace)?;
    packages::install_these(workspace, PACKAGES)?;
    for (folder, package, program) in TOOLS {
        let is_there = workspace.clients.join(folder).join("bin").join(program).exists();
        ensure!(
            is_there || clients::conda_install(workspace, folder, package)?,
            "there is no micromamba to install {program} with"
        );
    }
    images::unpacked_root(workspace, "bookworm", "host", HOST_PACKAGES)?;
    step("Build the image", || build_image(workspace, &release)).map(|()| release)
}

/// Builds the container image. Its base image is also made here, so no registry is needed. Nothing is fetched
/// from GitHub either, so the image has no Firecracker.
fn build_image(workspace: &Workspace, release: &Path) -> Result<()> {
    if !workspace.signals.status(as_root("podman").args(["image", "exists", BASE_IMAGE]))?.success()
    {
        let root = images::make_root(workspace, "base", "apt")?;
        let mut import = as_root("podman");
        import.args(["import", "--quiet", "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"]);
        workspace.signals.run(import.arg(root).arg(BASE_IMAGE))?;
    }
    let mut build = as_root("buildah");
    build.args(["build", "--isolation=chroot", "--pull=never", "--tag", IMAGE]);
    build.arg(format!("--build-arg=BASE={BASE_IMAGE}")).arg("--build-arg=SETUP_FLAGS=");
    let recipe = workspace.checkout.join(dist::DEPLOY).join("container/Containerfile");
    workspace.signals.run(build.arg("--file").arg(recipe).arg(release))
}

fn as_root(program: &str) -> Command {
    process::as_root(program.as_ref())
}
