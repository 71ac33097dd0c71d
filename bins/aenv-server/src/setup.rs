//! `aenv-server setup`. It does nothing twice, so it is also how to upgrade the guest.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use guest_assets::Assets;

use crate::engines;
use crate::settings::{EngineSetting, Settings};

/// Enough ublk devices for any node; the driver's own default is 64.
pub(crate) const UBLK_DEVICES: u32 = 16384;

/// `firecracker` demands that, and may say where a copy of its release is.
pub(crate) fn run(settings: &Settings, firecracker: Option<Option<String>>) -> Result<()> {
    crate::require_root("setup")?;
    let envd = std::env::current_exe()?.with_file_name("envd");
    ensure!(envd.is_file(), "{} is missing: install `envd` beside `aenv-server`", envd.display());
    let mut progress = |step: &str| eprintln!("{step}");
    if let Some(copy) = firecracker {
        Assets::install_firecracker(&settings.assets, copy.as_deref(), &mut progress)?;
    } else if settings.engine != EngineSetting::Qemu
        && settings.firecracker.is_none()
        && Assets::firecracker_in(&settings.assets).is_none()
        && vmm::probe_kvm().is_ok()
    {
        match Assets::install_firecracker(&settings.assets, None, &mut progress) {
            Ok(_) => {}
            Err(error) if engines::has_usable_firecracker_on_path() => {
                eprintln!(
                    "cannot fetch the pinned Firecracker, so the one on PATH serves: {error}"
                );
            }
            // Were QEMU to serve until a later fetch worked, its snapshots would then no longer restore.
            Err(error) => Err(error).context(
                "cannot fetch Firecracker: give a copy of its release, or set the engine to qemu",
            )?,
        }
    }
    Assets::build(&settings.assets, &envd, &mut progress)?;

    // The rest makes a host better, and is not needed to serve.
    // In a container this fails, though the host may have loaded the driver.
    let _ = Command::new("modprobe").arg("ublk_drv").stderr(Stdio::null()).status();
    if blockdev_ublk::device_limit().is_some()
        && let Err(error) = blockdev_ublk::raise_device_limit(UBLK_DEVICES)
    {
        eprintln!("cannot raise the limit on ublk devices: {error}");
    }
    eprintln!("The guest assets are in {}.", settings.assets.display());
    Ok(())
}
