//! `aenv-server setup`, which builds the guest assets and prepares the host. Run it again to upgrade the
//! assets: it skips whatever is already up to date.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use guest_assets::Assets;

use crate::engines;
use crate::settings::{EngineSetting, Settings};

/// Enough ublk devices for any node; the driver's own default is 64.
pub(crate) const UBLK_DEVICES: u32 = 16384;

/// Runs the set-up. If `firecracker` is `Some`, Firecracker is fetched even without KVM. The inner value is
/// the path or URL of a copy of its release archive.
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
            // Do not fall back to QEMU. Once a later fetch succeeded, the server would switch to Firecracker,
            // and QEMU's snapshots would no longer restore.
            Err(error) => Err(error).context(
                "cannot fetch Firecracker: give a copy of its release, or set the engine to qemu",
            )?,
        }
    }
    Assets::build(&settings.assets, &envd, &mut progress)?;

    // The remaining steps are optional: a host can serve without ublk. `modprobe` fails in a container, but
    // the host may have loaded the driver already.
    let _ = Command::new("modprobe").arg("ublk_drv").stderr(Stdio::null()).status();
    if blockdev_ublk::device_limit().is_some()
        && let Err(error) = blockdev_ublk::raise_device_limit(UBLK_DEVICES)
    {
        eprintln!("cannot raise the limit on ublk devices: {error}");
    }
    eprintln!("The guest assets are in {}.", settings.assets.display());
    Ok(())
}
