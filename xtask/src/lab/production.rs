//! Prepares what the production lab needs beyond the small lab's kernel: a root filesystem, and a release to
//! install.

use std::ffi::OsString;

use anyhow::{Context, Result};

use crate::workspace::Workspace;
use crate::{debian13, dist, engines};

/// Makes the system's root filesystem and packs a release. Returns the three paths that
/// `guest/lab/production.sh` reads: that root, the release's folder, and the Firecracker binary.
pub(super) fn prepare(workspace: &Workspace) -> Result<Vec<OsString>> {
    let firecracker = engines::firecracker(workspace)?.context(engines::NO_FIRECRACKER)?;
    let paths = [debian13::root(workspace)?, dist::pack(workspace, "lab-dist")?, firecracker];
    paths.iter().map(|path| Ok(path.canonicalize()?.into())).collect()
}
