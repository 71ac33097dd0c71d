//! The folder through which xtask passes a job (the command to run, with its environment) to the lab's init
//! script, and gets the job's exit status back.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process;
use crate::workspace::Workspace;

const INIT: &str = include_str!("../../../guest/lab/init.sh");
const PRODUCTION: &str = include_str!("../../../guest/lab/production.sh");

/// The folders over which the lab mounts its own filesystems, hiding the host's.
const COVERED: [&str; 4] = ["/tmp", "/var/tmp", "/run", "/dev/shm"];

pub(super) struct Job {
    dir: TempDir,
}

impl Job {
    pub(super) fn new(workspace: &Workspace, modules: &Path, command: &[OsString]) -> Result<Self> {
        // The folder goes under /run, so that its path is short enough for a socket and needs no quoting on a
        // kernel's command line.
        let mut builder = tempfile::Builder::new();
        builder.prefix("aenv-lab-").rand_bytes(12).permissions(Permissions::from_mode(0o700));
        let job =
            Self { dir: builder.tempdir_in("/run").context("cannot create a folder in /run")? };

        let environment = environment(workspace)?;
        let assignments =
            environment.iter().map(|(name, value)| [name.as_os_str(), value].join("=".as_ref()));
        let ours = [&workspace.checkout, &workspace.cache, &workspace.target].map(PathBuf::clone);
        let named = environment.iter().flat_map(|(_, value)| env::split_paths(value));
        let needed = ours.into_iter().chain(named).chain(command.iter().map(PathBuf::from));

        fs::write(job.file("init.sh"), INIT)?;
        job.write("settings", [workspace.checkout.as_os_str(), modules.as_os_str(), job.name()])?;
        job.write("arguments", command)?;
        job.write("environment", assignments)?;
        job.write("visible", covered_folders(needed))?;
        Ok(job)
    }

    /// Tells the init script to also boot the production lab's Debian system. `settings` are the values that
    /// `production.sh` reads.
    pub(super) fn add_system(&self, settings: &[OsString]) -> Result<()> {
        fs::write(self.file("production.sh"), PRODUCTION)?;
        self.write("system", settings)
    }

    pub(super) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// The marker that the lab writes after the last of the command's output.
    pub(super) fn end_mark(&self) -> Vec<u8> {
        [b"\0", self.name().as_bytes()].concat()
    }

    pub(super) fn has_booted(&self) -> bool {
        self.file("booted").exists()
    }

    /// The command's status, once it has ended.
    pub(super) fn status(&self) -> Option<ExitCode> {
        fs::read_to_string(self.file("status")).ok()?.parse::<u8>().ok().map(ExitCode::from)
    }

    fn name(&self) -> &OsStr {
        self.dir().file_name().unwrap_or_default()
    }

    fn write(
        &self,
        name: &str,
        strings: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<()> {
        let bytes: Vec<_> =
            strings.into_iter().flat_map(|s| [s.as_ref().as_bytes(), b"\0"].concat()).collect();
        Ok(fs::write(self.file(name), bytes)?)
    }
}

/// Returns the job's environment: the user's `AENV_*` variables, and those that locate the binaries, the
/// assets and the venv.
fn environment(workspace: &Workspace) -> Result<Vec<(OsString, OsString)>> {
    let mut path = env::join_paths([&workspace.bin, &workspace.venv.join("bin")])?;
    path.extend([":".as_ref(), process::root_path().as_os_str()]);
    let mut variables = vec![("AENV_BIN".into(), workspace.bin.clone().into())];
    variables.extend(env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"AENV_")));
    variables.extend([
        ("AENV_ASSETS".into(), workspace.assets.clone().into()),
        ("PATH".into(), path),
        ("PYTHONDONTWRITEBYTECODE".into(), "1".into()),
    ]);
    Ok(variables)
}

/// Returns the host's folders that must be mounted back into the lab so that `paths` are visible there, because
/// the lab's own mounts hide them. A folder that is inside another in the list is left out.
fn covered_folders(paths: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut folders: Vec<_> = paths
        .filter(|path| path.is_absolute())
        .flat_map(|path| [path.canonicalize().ok(), Some(path)])
        .flatten()
        .filter_map(
            |path| if path.is_file() { path.parent().map(Path::to_owned) } else { Some(path) },
        )
        .filter(|dir| {
            dir.is_dir() && COVERED.iter().any(|own| dir.starts_with(own) && dir != Path::new(own))
        })
        .collect();
    folders.sort();
    folders.dedup_by(|dir, previous| dir.starts_with(previous));
    folders
}
