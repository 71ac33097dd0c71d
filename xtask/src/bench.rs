//! Runs the benchmark in `tests/bench`, here or in a lab.

use anyhow::{Context, Result};

use crate::engines::{self, Platform};
use crate::lab::{self, Shape};
use crate::workspace::Workspace;
use crate::{images, packages, release};

const PACKAGES: &[&str] = &["fio", "qemu-utils"];
const LABS: [(&str, Shape); 2] = [("--production", Shape::Production), ("--lab", Shape::Small)];

pub(crate) fn run(workspace: &Workspace, args: &[&str]) -> Result<()> {
    packages::install_these(workspace, PACKAGES)?;
    let mut variables = Vec::new();
    if args.contains(&"first_start") || !args.iter().any(|arg| is_row(arg)) {
        images::install(workspace)?;
        variables.push(("AENV_RELEASE", release::prepare(workspace)?));
        variables.push(("AENV_CLIENTS", workspace.clients.clone()));
    }
    let shape = LABS.into_iter().find(|(flag, _)| args.contains(flag)).map(|(_, shape)| shape);
    let firecracker = engines::firecracker(workspace)?;
    let (mut command, platform) = match shape {
        Some(shape) => {
            firecracker.as_ref().context(engines::NO_FIRECRACKER)?;
            let mut lab = lab::command(workspace, shape);
            lab.arg("env");
            (lab, Some(Platform::PRODUCTION))
        }
        // Without a lab, the server chooses for itself, and uses Firecracker and ublk wherever they work.
        None => (workspace.as_root("env".as_ref()), None),
    };
    command.envs(variables).envs(firecracker.map(|path| ("AENV_FIRECRACKER", path)));
    command.arg("PYTHONPATH=tests").arg(workspace.python()).args(["-B", "-m", "bench"]);
    command.args(platform.iter().flat_map(Platform::flags));
    command.args(shape.map(|_| "--in-lab"));
    command.args(args.iter().filter(|arg| LABS.iter().all(|(flag, _)| flag != *arg)));
    workspace.signals.run(&mut command)
}

/// Whether `argument` looks like the name of a row, and not like an option, a number or a folder.
fn is_row(argument: &str) -> bool {
    argument.starts_with(char::is_alphabetic)
        && !["qemu", "firecracker", "fuse", "ublk"].contains(&argument)
}
