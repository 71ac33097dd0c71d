//! Chooses the engine (Firecracker or QEMU) for this host and gives the reason. Also finds the other
//! Firecracker versions that existing snapshots may need.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use guest_assets::Assets;
use serde::{Deserialize, Serialize};
use vmm::Engine;
use vmm_firecracker::Firecracker;
use vmm_qemu::Qemu;

use crate::launch::Launch;
use crate::settings::{EngineSetting, Settings};

pub(crate) const EMULATION_WARNING: &str =
    "guests run in QEMU's emulator, which is slow and is not a security boundary";

/// The folder in the home that holds a copy of each Firecracker version that a server has found on this host.
const KEPT: &str = "engines";

/// An engine's binary and mode: enough for a later process to construct the same engine.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Program {
    Firecracker(PathBuf),
    Qemu { path: PathBuf, kvm: bool },
}

impl Program {
    pub(crate) fn engine(&self, cpu_template: Option<&Path>) -> Result<Arc<dyn Engine>> {
        Ok(match (self, cpu_template) {
            (Self::Firecracker(path), None) => Arc::new(Firecracker::new(path)?),
            (Self::Firecracker(path), Some(template)) => {
                Arc::new(Firecracker::new(path)?.with_cpu_template(template)?)
            }
            (Self::Qemu { path, kvm }, None) => Arc::new(Qemu::new(path, *kvm)?),
            (Self::Qemu { .. }, Some(_)) => {
                bail!("cpu_template is for Firecracker, and not for QEMU")
            }
        })
    }
}

pub(crate) fn choose(settings: &Settings) -> Result<(Program, String)> {
    let probe = vmm::probe_kvm().map_err(anyhow::Error::from);
    let kvm = probe.is_ok();
    let qemu = || {
        let path = on_path("qemu-system-x86_64")
            .context("QEMU is not installed (package qemu-system-x86)")?;
        anyhow::Ok(Program::Qemu { path, kvm })
    };
    let found = find_firecracker(settings);
    match (settings.engine, probe) {
        (EngineSetting::Qemu, Ok(())) => Ok((qemu()?, "it was asked for".into())),
        (EngineSetting::Qemu, Err(why)) => Ok((qemu()?, format!("it was asked for, and {why:#}"))),
        (setting, probe) => match probe.and_then(|()| firecracker(found.as_deref())) {
            Ok(program) => Ok((program, "KVM works, and Firecracker is installed".into())),
            // If KVM works and a Firecracker is installed, a broken Firecracker is an error. The operator
            // does not expect QEMU to run in its place.
            Err(why) if setting == EngineSetting::Firecracker || kvm && found.is_some() => {
                Err(why.context("Firecracker cannot run here"))
            }
            Err(why) => {
                if !kvm {
                    check_may_emulate(settings, &why)?;
                }
                Ok((qemu().with_context(|| format!("no engine: {why:#}"))?, format!("{why:#}")))
            }
        },
    }
}

/// Refuses to fall back to QEMU's emulator unless this looks like a local trial: not in a cluster, not a
/// service, and listening only on loopback. The emulator is not a security boundary against hostile code.
fn check_may_emulate(settings: &Settings, why: &anyhow::Error) -> Result<()> {
    let is_started_by_systemd =
        std::env::var("SYSTEMD_EXEC_PID").is_ok_and(|pid| pid == std::process::id().to_string());
    let is_service = is_started_by_systemd || std::env::var_os("AENV_SERVICE").is_some();
    let what = if !settings.cluster.etcd.is_empty() {
        Some("a node of a cluster")
    } else if is_service {
        Some("a service")
    } else {
        let is_exposed = settings.addresses().any(|address| !address.ip().is_loopback());
        is_exposed.then_some("a server that listens beyond loopback")
    };
    ensure!(
        what.is_none(),
        "{why:#}, and {} does not fall back to QEMU's emulator, which is not a security boundary: \
         repair KVM, or give --engine qemu, or set engine = \"qemu\"",
        what.unwrap_or_default()
    );
    Ok(())
}

/// Finds the Firecracker that the operator named, else the pinned version that `setup` puts in the assets, else
/// the first on `PATH`.
fn find_firecracker(settings: &Settings) -> Option<PathBuf> {
    let given = settings.firecracker.clone();
    given.or_else(|| Assets::firecracker_in(&settings.assets)).or_else(|| on_path("firecracker"))
}

/// Whether `PATH` has a Firecracker that could serve in place of the pinned one.
pub(crate) fn has_usable_firecracker_on_path() -> bool {
    on_path("firecracker").is_some_and(|path| Firecracker::new(&path).is_ok())
}

fn firecracker(path: Option<&Path>) -> Result<Program> {
    let path = path.context("Firecracker is not installed: `aenv-server setup` fetches it")?;
    let program = Program::Firecracker(std::path::absolute(path)?);
    program.engine(None).map(|_| program)
}

/// Returns one engine for each Firecracker release series (major and minor version) on this host, other than that of
/// `chosen`. These engines restore the snapshots that `chosen` cannot read. The list is empty if `chosen` is QEMU.
///
/// This also copies each binary into the home, so that its snapshots still restore after the installed binary
/// has been replaced.
pub(crate) fn other_versions(
    settings: &Settings,
    chosen: &Program,
) -> Result<Vec<Arc<dyn Engine>>> {
    let Program::Firecracker(own) = chosen else { return Ok(Vec::new()) };
    let kept = settings.home.join(KEPT);
    let last = match Launch::load(&settings.home)?.map(|launch| launch.program) {
        Some(Program::Firecracker(path)) => Some(path),
        _ => None,
    };
    if let Some(Err(error)) = last.as_deref().filter(|it| it.exists()).map(Firecracker::new) {
        tracing::warn!("what the last server's Firecracker captured may not restore: {error}");
    }
    let installed = Assets::all_firecrackers_in(&settings.assets).into_iter();
    for path in installed.chain([own.clone()]).chain(last).chain(on_path("firecracker")) {
        if let Ok(found) = Firecracker::new(&path)
            && let Err(error) = keep(&path, &kept.join(&found.info().version))
        {
            tracing::warn!("cannot keep a copy of {}: {error:#}", path.display());
        }
    }

    let template = settings.cpu_template.as_deref();
    let mut engines = vec![chosen.engine(template)?];
    for folder in fs::read_dir(&kept).into_iter().flatten().flatten() {
        match Program::Firecracker(folder.path().join("firecracker")).engine(template) {
            Ok(engine) if engines.iter().any(|it| it.info().restores(engine.info())) => {}
            Ok(engine) => engines.push(engine),
            Err(error) => tracing::warn!("{error:#}"),
        }
    }
    Ok(engines.split_off(1))
}

/// Copies a Firecracker and its jailer into `folder`. Does nothing if `folder` already exists.
fn keep(firecracker: &Path, folder: &Path) -> Result<()> {
    if folder.exists() {
        return Ok(());
    }
    let parent = folder.parent().context("it has no parent")?;
    fs::create_dir_all(parent)?;
    let draft = tempfile::tempdir_in(parent)?;
    let firecracker = firecracker.canonicalize()?;
    for (from, name) in
        [(&firecracker, "firecracker"), (&firecracker.with_file_name("jailer"), "jailer")]
    {
        fs::copy(from, draft.path().join(name))?;
        fs::File::open(draft.path().join(name))?.sync_all()?;
    }
    Ok(fs::rename(draft.path(), folder)?)
}

fn on_path(name: &str) -> Option<PathBuf> {
    let dirs = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&dirs).map(|dir| dir.join(name));
    candidates.find(|path| path.is_absolute() && path.is_file())
}
