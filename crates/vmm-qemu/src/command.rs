//! QEMU's command line.
//!
//! The devices and their order are part of every stored snapshot: they must not change.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use vmm::{Context, EngineInfo, Error, GUEST_ARGUMENTS, Origin, VmmSpec};

use crate::qmp;

/// The name of the folder, inside the VM's folder, that QEMU chroots into before the guest runs.
pub(crate) const JAIL: &str = "jail";
/// The name of the socket, inside the VM's folder, on which QEMU receives a snapshot's device state.
pub(crate) const INCOMING: &str = "incoming.sock";
/// The id of the guest's root disk.
pub(crate) const DISK: &str = "root";
/// The size of the emulator's cache of translated code. It is private to each VM, so it is kept small. Every guest's
/// memory is larger.
const CODE_CACHE_MIB: u64 = 64;

/// The id of the volume drive at `position`.
pub(crate) fn volume_id(position: usize) -> String {
    format!("volume{position}")
}

/// The block driver for `disk`, which is a block device or a file.
pub(crate) fn driver_for(disk: &Path) -> io::Result<&'static str> {
    Ok(if disk.metadata()?.file_type().is_block_device() { "host_device" } else { "file" })
}

/// A QEMU binary, with the version and the accelerator that its command line depends on.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    path: PathBuf,
    kvm: bool,
    release: Vec<u32>,
}

impl Program {
    pub(crate) fn new(path: PathBuf, info: &EngineInfo) -> Result<Self, Error> {
        let release: Vec<u32> = info.version.split('.').map_while(|n| n.parse().ok()).collect();
        if release < vec![7, 2] {
            return Err(Error::Refused {
                action: format!("use {}", path.display()),
                message: format!("it is QEMU {}, and 7.2 or later is needed", info.version),
            });
        }
        Ok(Self { path, kvm: info.kvm, release })
    }

    fn is_at_least(&self, major: u32, minor: u32) -> bool {
        self.release >= vec![major, minor]
    }

    /// Builds the command for a VM that stays stopped until it gets `cont`. QEMU reads the VM's size, memory
    /// and drives from standard input. It expects to restore a snapshot, unless `origin` is a boot.
    pub(crate) fn command(&self, vmm_spec: &VmmSpec, origin: Option<&Origin>) -> Command {
        let mut command = Command::new(&self.path);
        command.args(["-S", "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        // The PIT is off. Linux never uses it here, and it would wake QEMU 36 times a second.
        command.args(["-M", "microvm,acpi=on,pit=off,suppress-vmdesc=on,memory-backend=ram"]);
        // `xen-save-devices-state` writes neither of these two migration sections, so loading must not expect
        // them.
        command.args(["-global", "migration.send-configuration=off"]);
        command.args(["-global", "migration.store-global-state=off"]);
        if self.kvm {
            command.args(["-accel", "kvm", "-cpu", "host"]);
        } else {
            // An older emulator may keep its translation of code that another vCPU has just changed. Linux patches itself
            // during each boot, and then panics. So there the vCPUs take turns on one thread.
            let threads = if self.is_at_least(10, 0) { "multi" } else { "single" };
            command.args(["-accel", &format!("tcg,tb-size={CODE_CACHE_MIB},thread={threads}")]);
            // Five-level paging and "fast" string instructions are slower to emulate than their alternatives.
            command.args(["-cpu", "max,la57=off,erms=off,fsrm=off"]);
        }
        command.args(["-qmp", &format!("unix:{},server=on,wait=off", qmp::SOCKET)]);
        command.args(["-chardev", "file,id=console,path=console.log,append=on"]);
        command.args(["-serial", "chardev:console"]);
        // With this trace the log shows an orderly exit, even if no server was running to get the exit
        // status.
        command.args(["-trace", "runstate_set"]);
        add_devices(&mut command, vmm_spec);
        self.confine(&mut command, vmm_spec.uid);
        if let Some(Origin::Boot { kernel, initramfs }) = origin {
            command.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
            command.args(["-append", &self.kernel_arguments()]);
        } else {
            command.args(["-incoming", &format!("unix:{INCOMING}")]);
        }
        command.args(["-readconfig", "/dev/stdin"]);
        command
    }

    /// Adds the options that confine QEMU. It opens its files as root, and before the guest runs it chroots
    /// into an empty folder and switches to the VM's uid. So its seccomp filter has to allow changes of uid.
    fn confine(&self, command: &mut Command, uid: u32) {
        command.args(["-sandbox", "on,obsolete=deny,spawn=deny,resourcecontrol=deny"]);
        let user = format!("{uid}:{uid}");
        if self.is_at_least(9, 1) {
            command.args(["-run-with", &format!("chroot={JAIL},user={user}")]);
        } else if self.is_at_least(8, 1) {
            command.args(["-run-with", &format!("chroot={JAIL}"), "-runas", &user]);
        } else {
            command.args(["-chroot", JAIL, "-runas", &user]);
        }
    }

    fn kernel_arguments(&self) -> String {
        let mut arguments = format!("{GUEST_ARGUMENTS} reboot=t");
        if !self.kvm {
            // An emulated guest cannot calibrate its clock, and has no speculation to mitigate.
            arguments += &format!(" tsc_early_khz={} mitigations=off", host_tsc_khz());
            // Turn off address randomisation, because the emulator translates code again for each address
            // that it runs at. With fixed addresses, a short command takes less than a third of the time.
            arguments += " norandmaps";
        }
        if !self.kvm && !self.is_at_least(8, 0) {
            // Before 8.0, QEMU's emulator leaves junk in EFLAGS after `cmpxchg16b`, and an interrupt right
            // after it panics the guest. Each `kmalloc` would run that risk, so the instruction is hidden
            // from the kernel.
            arguments += " clearcpuid=cx16";
        }
        arguments
    }
}

fn add_devices(command: &mut Command, vmm_spec: &VmmSpec) {
    command
        .args(["-netdev", &format!("tap,id=net,ifname={},script=no,downscript=no", vmm_spec.tap)]);
    command.args(["-global", "virtio-mmio.force-legacy=off"]);
    command.args(["-device", &format!("virtio-blk-device,id={DISK},drive=disk,werror=report")]);
    // The gateway knows the guest's address, so a restored guest need not announce it.
    let network =
        format!("virtio-net-device,netdev=net,guest_announce=off,mac={}", vmm_spec.mac_text());
    command.args(["-device", &network]);
    command.args(["-device", "virtio-balloon-device,free-page-reporting=on"]);
}

/// The rate of the host's time-stamp counter, which the emulator passes on to its guests.
#[expect(unsafe_code, reason = "no interface of Linux tells this rate")]
fn host_tsc_khz() -> u128 {
    // SAFETY: every x86-64 processor has RDTSC, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // The thread may be preempted between reading the two clocks, so take 16 samples and use the one that
    // took the least time.
    let sample = || {
        let readings = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
        readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("16 readings")
    };
    let (first, start, _) = sample();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end, _) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// Keeps huge pages out of guest memory, for this thread and the programs that it starts.
///
/// QEMU asks for them with `madvise`. On a memory file, each page fault would then read megabytes. In private
/// memory, each written page would make 511 others look changed. So the request is ignored for anything larger
/// than the cache of translated code. That cache may have them, which makes the emulator faster.
pub(crate) fn decline_huge_pages() -> Result<(), Error> {
    use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};
    use seccompiler::{SeccompFilter, SeccompRule, TargetArch};

    let install = || -> Result<(), seccompiler::Error> {
        let advice = libc::MADV_HUGEPAGE.cast_unsigned().into();
        let asks = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, advice)?;
        let is_large = SeccompCondition::new(
            1,
            SeccompCmpArgLen::Qword,
            SeccompCmpOp::Gt,
            CODE_CACHE_MIB << 20,
        )?;
        let rules = [(libc::SYS_madvise, vec![SeccompRule::new(vec![asks, is_large])?])].into();
        let pretend = SeccompAction::Errno(0);
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, pretend, TargetArch::x86_64)?;
        seccompiler::apply_filter(&seccompiler::BpfProgram::try_from(filter)?)
    };
    install().map_err(io::Error::other).cannot("install a seccomp filter")?;
    give_huge_pages_only_on_request().cannot("turn off huge pages")
}

/// A host may give huge pages to all memory, unasked. Before Linux 6.18, they can only be turned off altogether.
#[expect(unsafe_code, reason = "rustix cannot pass this flag")]
fn give_huge_pages_only_on_request() -> io::Result<()> {
    const PR_THP_DISABLE_EXCEPT_ADVISED: u64 = 1 << 1;
    // SAFETY: this option takes no pointers.
    let result = unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, PR_THP_DISABLE_EXCEPT_ADVISED, 0_u64, 0_u64)
    };
    if result == 0 { Ok(()) } else { Ok(rustix::thread::disable_transparent_huge_pages(true)?) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let program =
            |version| Program::new("qemu".into(), &EngineInfo::new("qemu", version, false));
        assert!(program("6.2.0").unwrap_err().to_string().contains("7.2 or later"));
        assert!(program("7.2.22").unwrap().kernel_arguments().contains("clearcpuid=cx16"));
        assert!(!program("10.0.2").unwrap().kernel_arguments().contains("clearcpuid"));
    }
}
