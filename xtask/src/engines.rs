//! Which engine the tests get: Firecracker itself where KVM works, else QEMU here and Firecracker in the lab.

use std::env;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use guest_assets::Assets;
use serde_json::Value;

use crate::process;
use crate::workspace::{self, Workspace};

pub(crate) const NO_FIRECRACKER: &str =
    "there is no Firecracker in AENV_FIRECRACKER, in the assets or on PATH";

/// The engine and the disk export that a server uses.
pub(crate) struct Platform {
    pub(crate) is_firecracker: bool,
    is_ublk: bool,
}

impl Platform {
    pub(crate) const QEMU: Self = Self { is_firecracker: false, is_ublk: false };
    pub(crate) const PRODUCTION: Self = Self { is_firecracker: true, is_ublk: true };

    /// Asks `aenv-server doctor` which engine and disk export a server would choose on this machine. Unless the
    /// engine is Firecracker, the result is QEMU with FUSE.
    pub(crate) fn native(workspace: &Workspace) -> Result<Self> {
        let mut doctor = workspace.server_as_root();
        // The exit status is ignored, because `doctor` may fail for a reason that does not concern the tests.
        let output = doctor.args(["doctor", "--json"]).stderr(Stdio::null()).output()?;
        let report: Value = serde_json::from_slice(&output.stdout)
            .context("`aenv-server doctor` gave no report")?;
        if report["engine"]["name"] != "firecracker" {
            return Ok(Self::QEMU);
        }
        Ok(Self { is_firecracker: true, is_ublk: report["diskExport"] == "ublk" })
    }

    /// Returns the flags that select this platform, for pytest and for the benchmark.
    pub(crate) fn flags(&self) -> [&'static str; 2] {
        [
            if self.is_firecracker { "--engine=firecracker" } else { "--engine=qemu" },
            if self.is_ublk { "--disk-export=ublk" } else { "--disk-export=fuse" },
        ]
    }
}

/// Finds the Firecracker that a server would choose, and checks that its jailer is beside it.
pub(crate) fn firecracker(workspace: &Workspace) -> Result<Option<PathBuf>> {
    let path = process::root_path();
    let on_path =
        || env::split_paths(&path).map(|dir| dir.join("firecracker")).find(|file| file.is_file());
    let named = workspace::path_in("AENV_FIRECRACKER")?;
    let found = named.or_else(|| Assets::firecracker_in(&workspace.assets)).or_else(on_path);
    for binary in found.iter().flat_map(|it| [it.clone(), it.with_file_name("jailer")]) {
        ensure!(binary.is_file(), "{} does not exist", binary.display());
    }
    Ok(found)
}
