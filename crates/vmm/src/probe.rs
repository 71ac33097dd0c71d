//! Whether this host's KVM can really run a guest.
//!
//! Being able to open `/dev/kvm` proves nothing. On some cloud hosts, KVM interprets a stock kernel
//! instruction by instruction, and gives up on it after a minute. So the probe runs a loop in 64-bit ring 0,
//! as a kernel would, and times it.

use std::io;
use std::time::Duration;

use kvm_bindings::{kvm_regs, kvm_segment, kvm_userspace_memory_region};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryRegion, GuestRegionMmap, MemoryRegionAddress};

/// The iterations of the two-instruction loop. Hardware runs them in well under a millisecond, and KVM nested
/// in an emulator in a few milliseconds.
const ITERATIONS: u64 = 200_000;
const LIMIT: Duration = Duration::from_millis(25);
/// How long the probe keeps retrying. A busy outer hypervisor may slow many runs, but an interpreter is slow
/// every time.
const TRY_FOR: Duration = Duration::from_secs(1);

/// `again: dec rcx; jnz again; hlt`
const CODE: [u8; 6] = [0x48, 0xff, 0xc9, 0x75, 0xfb, 0xf4];

/// Why KVM is of no use here.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KvmError {
    /// The device is absent or forbidden.
    #[error("cannot open /dev/kvm")]
    Open(#[source] io::Error),
    /// A call to KVM failed.
    #[error("/dev/kvm opens, but fails to run a guest")]
    Run(#[source] io::Error),
    /// KVM interprets the guest's instructions.
    #[error(
        "/dev/kvm emulates guest kernels: a loop that hardware runs in under {LIMIT:?} took {0:.0?}"
    )]
    Slow(Duration),
}

impl From<kvm_ioctls::Error> for KvmError {
    fn from(error: kvm_ioctls::Error) -> Self {
        Self::Run(error.into())
    }
}

/// Returns guest memory with the loop's code in its first page. The next three pages are the levels of a page
/// table that maps the memory at address zero.
fn guest_memory() -> io::Result<GuestRegionMmap> {
    const PRESENT_WRITABLE: u64 = 0b11;
    const HUGE: u64 = 1 << 7;
    let memory =
        GuestRegionMmap::from_range(GuestAddress(0), 0x4000, None).map_err(io::Error::other)?;
    memory.write_slice(&CODE, MemoryRegionAddress(0)).map_err(io::Error::other)?;
    for (table, entry) in [(0x1000, 0x2000), (0x2000, 0x3000), (0x3000, HUGE)] {
        memory
            .write_obj(entry | PRESENT_WRITABLE, MemoryRegionAddress(table))
            .map_err(io::Error::other)?;
    }
    Ok(memory)
}

/// Checks that KVM runs kernel code at the speed of hardware. The check takes a few milliseconds, or about a
/// second if KVM is too slow.
#[expect(unsafe_code, reason = "KVM takes guest memory as a raw address")]
pub fn probe_kvm() -> Result<(), KvmError> {
    let memory = guest_memory().map_err(KvmError::Run)?;
    let kvm = Kvm::new().map_err(|error| KvmError::Open(error.into()))?;
    let vm = kvm.create_vm()?;
    let region = kvm_userspace_memory_region {
        memory_size: memory.len(),
        userspace_addr: memory.as_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the region is exactly `memory`, which is not used again here and, being declared
    // first, is dropped after the VM.
    unsafe { vm.set_user_memory_region(region) }?;
    let mut vcpu = vm.create_vcpu(0)?;
    vcpu.set_cpuid2(&kvm.get_supported_cpuid(kvm_bindings::KVM_MAX_CPUID_ENTRIES)?)?;
    enter_long_mode(&vcpu)?;

    let mut best = Duration::MAX;
    let start = cpu_time();
    while cpu_time() < start + TRY_FOR {
        best = best.min(time_loop(&mut vcpu)?);
        if best < LIMIT {
            return Ok(());
        }
    }
    Err(KvmError::Slow(best))
}

/// The time-stamp counter that a host gives its guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tsc {
    /// The counter's frequency in kHz.
    pub khz: u32,
    /// Whether the processor can run it at another rate, for a guest that comes from another host.
    pub is_scalable: bool,
}

impl Tsc {
    /// Asks KVM about this host's counter. Returns `None` if KVM is not available.
    pub fn of_this_host() -> Option<Self> {
        let kvm = Kvm::new().ok()?;
        let khz = kvm.create_vm().ok()?.create_vcpu(0).ok()?.get_tsc_khz().ok()?;
        Some(Self { khz, is_scalable: kvm.check_extension(Cap::TscControl) })
    }

    /// Whether a guest that had the counter `origin` can continue with this one. This counter must be
    /// scalable, or else differ in frequency by no more than the 250 parts per million that KVM tolerates.
    pub fn can_replace(self, origin: Self) -> bool {
        self.is_scalable || self.khz.abs_diff(origin.khz) <= origin.khz / 4000
    }
}

fn enter_long_mode(vcpu: &VcpuFd) -> Result<(), KvmError> {
    const CR0_PROTECTED_PAGING: u64 = 0x8000_0031;
    const CR4_PAE: u64 = 1 << 5;
    const EFER_LONG_MODE: u64 = 0x500;
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = kvm_segment { selector: 8, type_: 0b1011, l: 1, ..flat };
    sregs.ss = kvm_segment { selector: 16, type_: 0b0011, db: 1, ..flat };
    sregs.cr0 = CR0_PROTECTED_PAGING;
    sregs.cr3 = 0x1000;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LONG_MODE;
    Ok(vcpu.set_sregs(&sregs)?)
}

/// This thread's CPU time. Unlike wall-clock time, it does not advance while the thread waits for a CPU on a
/// node that is full of guests.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it is not negative")
}

fn time_loop(vcpu: &mut VcpuFd) -> Result<Duration, KvmError> {
    vcpu.set_regs(&kvm_regs { rcx: ITERATIONS, rflags: 2, ..Default::default() })?;
    let start = cpu_time();
    loop {
        match vcpu.run() {
            Ok(VcpuExit::Hlt) => return Ok(cpu_time().saturating_sub(start)),
            Ok(exit) => {
                return Err(KvmError::Run(io::Error::other(format!("it left with {exit:?}"))));
            }
            Err(error) if io::Error::from(error).kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error.into()),
        }
    }
}
