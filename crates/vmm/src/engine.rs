//! The traits that an engine implements, and the types that they take and return.

use std::fmt;
use std::fs::File;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Error, GuestMemory, Layout, Machine, PageHashes, Process, VmmSpec};

/// The kernel arguments that suit a guest under any engine.
///
/// Huge pages are used only on request and zeroing on allocation is off, because both dirty memory that the
/// workload never asked for, and each dirty page enlarges the next snapshot. The TSC is declared reliable,
/// because its watchdog mistakes a frozen guest for a faulty clock. Background compaction, frequent
/// statistics and the lockup detector are turned off, because they would wake an idle guest three times a
/// second. The CPUs' own lists of free pages are kept short, because the balloon never reports those pages, and
/// Linux would let the lists grow to an eighth of the memory.
pub const GUEST_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 tsc=reliable nowatchdog \
    transparent_hugepage=madvise init_on_alloc=0 i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd \
    sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=30 \
    sysctl.vm.percpu_pagelist_high_fraction=256";

/// Starts virtual machines.
#[async_trait]
pub trait Engine: Send + Sync {
    /// Which engine this is.
    fn info(&self) -> &EngineInfo;

    /// Starts a VMM process, which does all the setup that does not depend on the VM. If this fails, no
    /// process is left.
    async fn launch(&self, vmm_spec: VmmSpec) -> Result<Box<dyn Vmm>, Error>;

    /// Takes control of a VM that an earlier process started in `dir`. The VM may be frozen.
    async fn adopt(&self, dir: &Path, process: Process) -> Result<Box<dyn Vm>, Error>;
}

impl fmt::Debug for dyn Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.info())
    }
}

/// A VMM process that is waiting to be given a VM.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// The waiting process. [`start`](Self::start) may replace it, so the VM may run in a different process.
    fn process(&self) -> &Process;

    /// Starts the VM and lets it run. If this fails, no process is left.
    async fn start(self: Box<Self>, spec: Spec) -> Result<Box<dyn Vm>, Error>;
}

/// A started VM. Dropping it leaves the VM as it is; end it through its [`Process`].
#[async_trait]
pub trait Vm: Send + Sync {
    /// The process that runs this VM.
    fn process(&self) -> &Process;

    /// Stops the vCPUs and devices.
    async fn freeze(&mut self) -> Result<(), Error>;

    /// Lets the VM run. Does nothing if it already does.
    async fn thaw(&mut self) -> Result<(), Error>;

    /// Takes the state of a frozen VM.
    ///
    /// The captured memory has every change since the last capture that was [acknowledged](Vm::acknowledge),
    /// or since the VM started. So if a capture fails, here or while it is being stored, the next one is only
    /// larger. It may leave out any page whose hash is in `known`.
    async fn capture(&mut self, known: Arc<PageHashes>) -> Result<Capture, Error>;

    /// Takes the state of a frozen VM's vCPUs and devices alone. The next [`capture`](Vm::capture) is unaffected.
    async fn device_state(&mut self) -> Result<Vec<u8>, Error>;

    /// Has the [volume drive](Spec::volume_drives) at `position` serve `disk`, and tells the guest the drive's new size.
    /// The drive must have been empty since the VM started.
    async fn load_drive(
        &mut self,
        position: usize,
        disk: &Path,
        rate: DiskRate,
    ) -> Result<(), Error>;

    /// The guest's memory, if this process has [spliced](crate::Splice) it.
    fn spliced_memory(&self) -> Option<&Arc<GuestMemory>>;

    /// Tells the VM that the last capture is stored, so that the next may be a diff on top of it.
    fn acknowledge(&mut self) -> Result<(), Error>;
}

/// An engine's identity, as recorded in each snapshot that it makes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineInfo {
    /// `firecracker` or `qemu`.
    pub name: String,
    /// The program's exact version.
    pub version: String,
    /// Whether guests run on KVM rather than in an emulator.
    pub kvm: bool,
    /// The digest of the CPU template that guests are booted with, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_template: Option<String>,
}

impl EngineInfo {
    /// Describes an engine that uses no CPU template.
    pub fn new(name: &str, version: &str, kvm: bool) -> Self {
        Self { name: name.to_owned(), version: version.to_owned(), kvm, cpu_template: None }
    }

    /// Whether this engine can read the device state that `other` wrote. The name, the use of KVM and the major and
    /// minor version must match, because Firecracker and QEMU keep that format only across patch releases.
    pub fn restores(&self, other: &Self) -> bool {
        let same_series = self.version.split('.').take(2).eq(other.version.split('.').take(2));
        self.name == other.name && self.kvm == other.kvm && same_series
    }
}

impl fmt::Display for EngineInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.kvm { "KVM" } else { "emulated" };
        write!(f, "{} {} ({mode})", self.name, self.version)
    }
}

/// The VM that a VMM is to run. Paths are absolute.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Spec {
    /// The VM's vCPU count and memory size.
    pub machine: Machine,
    /// The kernel or the snapshot that the VM starts from.
    pub origin: Origin,
    /// The root disk: a block device or a file.
    pub disk: PathBuf,
    /// The drives after the root disk, each with the block device or file that it serves. With `None` it is empty,
    /// until it is [loaded](Vm::load_drive). No device can be added to a running VM, so a restore must have as
    /// many drives as the boot had.
    pub volume_drives: Vec<Option<PathBuf>>,
    /// How fast the guest may use each of its disks.
    pub disk_rate: DiskRate,
}

impl Spec {
    /// A spec with no volume drives, and no limit on the disk's rate.
    pub fn new(machine: Machine, origin: Origin, disk: PathBuf) -> Self {
        Self { machine, origin, disk, volume_drives: Vec::new(), disk_rate: DiskRate::default() }
    }
}

/// Limits on a disk's reads and writes, counted together. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskRate {
    /// The most bytes in a second.
    pub bytes: Option<NonZeroU64>,
    /// The most requests in a second.
    pub operations: Option<NonZeroU64>,
}

/// What a VM starts from. Every engine has to support every variant, so no variants will be added.
#[derive(Clone, Debug)]
pub enum Origin {
    /// A cold boot.
    Boot {
        /// An uncompressed ELF kernel.
        kernel: PathBuf,
        /// Its initramfs.
        initramfs: PathBuf,
    },
    /// A snapshot that a compatible engine captured.
    Snapshot {
        /// All of guest memory. It is mapped privately, so many VMs can share it.
        memory: PathBuf,
        /// A file that holds [`Capture::device_state`].
        device_state: PathBuf,
        /// How to [splice](crate::Splice) the same memory from other files, which more VMs share.
        layout: Option<Arc<Layout>>,
    },
}

/// The state of a frozen VM, apart from its disks.
#[derive(Debug)]
#[non_exhaustive]
pub struct Capture {
    /// The state of the vCPUs and devices, in the engine's own format.
    pub device_state: Vec<u8>,
    /// A sparse image of guest memory, in which a hole marks a page that has not changed since the last
    /// acknowledged capture, or since the VM started. The file is valid until the next capture.
    pub memory: File,
}

impl Capture {
    /// A capture made of this device state and this memory image.
    pub fn new(device_state: Vec<u8>, memory: File) -> Self {
        Self { device_state, memory }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshots_restore_across_patch_releases_only() {
        let ours = EngineInfo::new("firecracker", "1.16.1", true);
        assert!(ours.restores(&EngineInfo::new("firecracker", "1.16.0", true)));
        assert!(!ours.restores(&EngineInfo::new("firecracker", "1.15.1", true)));
        assert!(!ours.restores(&EngineInfo::new("firecracker", "1.16.1", false)));
        assert!(!ours.restores(&EngineInfo::new("qemu", "1.16.1", true)));
    }
}
