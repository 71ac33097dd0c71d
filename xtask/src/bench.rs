//! Runs the benchmark in `tests/bench`, here or in the lab.

use anyhow::{Context, Result};

use crate::workspace::Workspace;
use crate::{packages, suites};

const PACKAGES: &[&str] = &["fio", "qemu-utils"];
const IN_LAB: &str = "--lab";

pub(crate) fn run(workspace: &Workspace, args: &[&str]) -> Result<()> {
    packages::install_these(workspace, PACKAGES)?;
    let mut command = if args.contains(&IN_LAB) {
        let firecracker = suites::firecracker(workspace)?.context(suites::NO_FIRECRACKER)?;
        let mut lab = workspace.xtask_as_root();
        lab.args(["lab", "--no-setup", "--", "env"]).env("AENV_FIRECRACKER", firecracker);
        lab
    } else {
        workspace.as_root("env".as_ref())
    };
    command.arg("PYTHONPATH=tests").arg(workspace.python()).args(["-B", "-m", "bench"]);
    if args.contains(&IN_LAB) {
        command.args(["--engine=firecracker", "--disk-export=ublk"]);
    }
    command.args(args.iter().filter(|arg| **arg != IN_LAB));
    workspace.signals.run(&mut command)
}
