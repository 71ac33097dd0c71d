//! Keeps the host from parsing a guest's disk.
//!
//! A new block device is scanned twice: by the kernel for partitions, and by udev, which runs `blkid` on it
//! as root. Both would parse bytes that an untrusted guest controls.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// This folder exists only on hosts where udev runs.
const UDEV: &str = "/run/udev";
const RULE_FILE: &str = "/run/udev/rules.d/10-aenv-ublk.rules";
/// A folder with an empty file for each of our devices, so that the udev rule skips other programs' devices.
const MARKS: &str = "/run/udev/aenv";
const RULE: &str = r#"# AgentENV's ublk devices hold the disks of untrusted guests, which the host must not parse.
SUBSYSTEM=="block", KERNEL=="ublkb*", TEST=="/run/udev/aenv/%k", ENV{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}="1", ENV{SYSTEMD_READY}="0", ENV{UDISKS_IGNORE}="1", OPTIONS:="nowatch"
"#;

/// Drops `CAP_SYS_ADMIN` from the calling thread. The kernel scans for partitions only if the thread that
/// serves the device's queue has that capability.
pub(crate) fn forgo_partition_scan() -> io::Result<()> {
    let mut own = capabilities(None)?;
    own.effective.remove(CapabilitySet::SYS_ADMIN);
    Ok(set_capabilities(None, own)?)
}

/// Installs the udev rule, which lasts until the next boot.
pub(crate) fn install_udev_rule() -> io::Result<()> {
    if !Path::new(UDEV).is_dir() || fs::read(RULE_FILE).is_ok_and(|rule| rule == RULE.as_bytes()) {
        return Ok(());
    }
    fs::create_dir_all(Path::new(RULE_FILE).with_file_name(""))?;
    fs::write(RULE_FILE, RULE)?;
    // A failure is ignored, since a container has no udevadm. udev then finds the rule by itself, within 3 s.
    let _ = Command::new("udevadm").args(["control", "--reload"]).stderr(Stdio::null()).status();
    Ok(())
}

/// A marker file that makes the udev rule apply to a device, until this is dropped. Create it before the
/// device starts.
pub(crate) struct Mark(PathBuf);

impl Mark {
    pub(crate) fn new(device_id: u32) -> io::Result<Self> {
        let path = Path::new(MARKS).join(format!("ublkb{device_id}"));
        if Path::new(UDEV).is_dir() {
            fs::create_dir_all(MARKS)?;
            File::create(&path)?;
        }
        Ok(Self(path))
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
