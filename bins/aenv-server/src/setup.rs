//! `aenv-server setup`. It does nothing twice, so it is also how to upgrade the guest.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use guest_assets::Assets;

use crate::host;
use crate::settings::Settings;

/// Enough ublk devices for any node; the driver's own default is 64.
pub(crate) const UBLK_DEVICES: u32 = 16384;

pub(crate) fn run(settings: &Settings) -> Result<()> {
    crate::require_root("setup")?;
    let envd = std::env::current_exe()?.with_file_name("envd");
    ensure!(envd.is_file(), "{} is missing: install `envd` beside `aenv-server`", envd.display());
    let mut progress = |step: &str| eprintln!("{step}");
    Assets::build(&settings.assets, &envd, &mut progress)?;

    // The rest makes a host better, and is not needed to serve.
    if host::find_firecracker(settings).is_none()
        && vmm::probe_kvm().is_ok()
        && let Err(error) = Assets::install_firecracker(&settings.assets, &mut progress)
    {
        eprintln!("cannot fetch Firecracker, so QEMU will serve: {:#}", anyhow::Error::new(error));
    }
    let loaded = Command::new("modprobe").arg("ublk_drv").stderr(Stdio::null()).status();
    if loaded.is_ok_and(|status| status.success())
        && let Err(error) = blockdev_ublk::raise_device_limit(UBLK_DEVICES)
    {
        eprintln!("cannot raise the limit on ublk devices: {error}");
    }
    eprintln!("The guest assets are in {}.", settings.assets.display());
    Ok(())
}
