//! A Debian 13 root filesystem in the cache. The production lab boots it, and QEMU 10 comes from it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::Result;

use crate::workspace::Workspace;
use crate::{deploy, images};

const MORE_PACKAGES: &str = "udev,docker.io,iptables,iproute2,nfs-kernel-server,procps";

/// A wrapper that runs the Debian 13 QEMU with the Debian 13 libraries, so that it needs none of this system's.
const QEMU_SCRIPT: &str = r#"#!/bin/sh
usr=${0%/*}/../debian13/usr
libraries=$usr/lib/x86_64-linux-gnu
export QEMU_MODULE_DIR="$libraries/qemu"
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" --argv0 "$0" \
    "$usr/bin/qemu-system-x86_64" "$@" -L "$usr/share/qemu" -L "$usr/share/seabios"
"#;

pub(crate) fn root(workspace: &Workspace) -> Result<PathBuf> {
    let _lock = workspace.lock("debian13")?;
    let packages = format!("{},{MORE_PACKAGES}", deploy::HOST_PACKAGES);
    images::unpacked_root(workspace, "trixie", "debian13", &packages)
}

/// Returns a folder to put on `PATH`, in which `qemu-system-x86_64` is QEMU 10.
pub(crate) fn qemu(workspace: &Workspace) -> Result<PathBuf> {
    let folder = root(workspace)?.with_file_name("qemu10");
    let program = folder.join("qemu-system-x86_64");
    fs::create_dir_all(&folder)?;
    fs::write(&program, QEMU_SCRIPT)?;
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
    Ok(folder)
}
