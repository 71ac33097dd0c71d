//! Chooses the engine and the disk export for this host, each with its reason.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use api_types::Choice;
use blockdev::Kind;
use guest_assets::Assets;
use serde::{Deserialize, Serialize};
use vmm::Engine;
use vmm_firecracker::Firecracker;
use vmm_qemu::Qemu;

use crate::settings::{EngineSetting, ExportSetting, Settings};

pub(crate) const EMULATION_WARNING: &str =
    "guests run in QEMU's emulator, which is slow and is not a security boundary";

/// Enough to make the same engine again.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Program {
    Firecracker(PathBuf),
    Qemu { path: PathBuf, kvm: bool },
}

impl Program {
    pub(crate) fn engine(&self) -> Result<Arc<dyn Engine>> {
        Ok(match self {
            Self::Firecracker(path) => Arc::new(Firecracker::new(path)?),
            Self::Qemu { path, kvm } => Arc::new(Qemu::new(path, *kvm)?),
        })
    }
}

pub(crate) fn choose_engine(settings: &Settings) -> Result<(Program, String)> {
    let probe = vmm::probe_kvm().map_err(anyhow::Error::from);
    let kvm = probe.is_ok();
    let qemu = || {
        let path = on_path("qemu-system-x86_64")
            .context("QEMU is not installed (package qemu-system-x86)")?;
        anyhow::Ok(Program::Qemu { path, kvm })
    };
    match (settings.engine, probe) {
        (EngineSetting::Qemu, Ok(())) => Ok((qemu()?, "it was asked for".into())),
        (EngineSetting::Qemu, Err(why)) => Ok((qemu()?, format!("it was asked for, and {why:#}"))),
        (setting, probe) => match probe.and_then(|()| firecracker(settings)) {
            Ok(program) => Ok((program, "KVM works, and Firecracker is installed".into())),
            // An operator who names a binary does not want another engine in its place.
            Err(why)
                if setting == EngineSetting::Firecracker
                    || kvm && settings.firecracker.is_some() =>
            {
                Err(why.context("Firecracker cannot run here"))
            }
            Err(why) => {
                Ok((qemu().with_context(|| format!("no engine: {why:#}"))?, format!("{why:#}")))
            }
        },
    }
}

pub(crate) fn find_firecracker(settings: &Settings) -> Option<PathBuf> {
    let given = settings.firecracker.clone();
    given.or_else(|| on_path("firecracker")).or_else(|| Assets::firecracker_in(&settings.assets))
}

fn firecracker(settings: &Settings) -> Result<Program> {
    let path = find_firecracker(settings)
        .context("Firecracker is not installed: `aenv-server setup` fetches it")?;
    let program = Program::Firecracker(std::path::absolute(path)?);
    program.engine().map(|_| program)
}

pub(crate) fn choose_export(setting: ExportSetting) -> Result<Choice> {
    blockdev_fuse::check().context("cannot open /dev/fuse, which guest memory needs")?;
    let (kind, reason) = match setting {
        ExportSetting::Fuse => (Kind::Fuse, "it was asked for".to_owned()),
        _ => match blockdev_ublk::exporter(0) {
            Ok(_) => (Kind::Ublk, "the ublk driver answers".into()),
            Err(why) if setting == ExportSetting::Auto => (Kind::Fuse, why.to_string()),
            Err(why) => return Err(anyhow!(why).context("ublk cannot be used here")),
        },
    };
    Ok(Choice::new(kind.to_string(), reason))
}

fn on_path(name: &str) -> Option<PathBuf> {
    let dirs = std::env::var_os("PATH")?;
    let mut candidates = std::env::split_paths(&dirs).map(|dir| dir.join(name));
    candidates.find(|path| path.is_absolute() && path.is_file())
}
