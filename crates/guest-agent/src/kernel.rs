//! The state of the guest's kernel that a snapshot makes stale: its clock and its randomness.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use rustix::ioctl::{NoArg, Opcode, Setter, ioctl, opcode};
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};

use crate::runtime::lock;

const RNDADDENTROPY: Opcode = opcode::write::<[c_int; 2]>(b'R', 0x03);
const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 0x07);

/// The size of the kernel's entropy pool. Longer input is added in pieces of this size.
const POOL_BYTES: usize = 32;

/// The kernel's `rand_pool_info`, with room for its trailing array.
#[repr(C)]
struct PoolInfo {
    bits: c_int,
    len: c_int,
    bytes: [u8; POOL_BYTES],
}

/// Sets the guest kernel's clock and reseeds its random number generator. envd creates this only when it runs
/// as PID 1, so having one also means that machine-wide changes are allowed.
pub(crate) struct Kernel {
    /// `/dev/urandom`. It is opened at boot, so that nothing the workload does to `/dev` can make the host's
    /// init call fail.
    random: File,
    /// What [`boot_time`] would be, had the workload never stepped the wall clock. If this is `None`, the
    /// workload's offset is taken to be zero.
    true_boot_time: Mutex<Option<Timespec>>,
}

/// Returns the wall-clock time at which the monotonic clock was zero. It changes only when the wall clock is
/// stepped.
fn boot_time() -> Timespec {
    let reading = || {
        let before = clock_gettime(ClockId::Monotonic);
        let wall = clock_gettime(ClockId::Realtime);
        (clock_gettime(ClockId::Monotonic) - before, wall - before)
    };
    // Use the fastest of three readings, because that one is the least likely to have been interrupted.
    let readings = [reading(), reading(), reading()];
    let (_duration, boot_time) = readings.into_iter().min().expect("there are three");
    boot_time
}

impl Kernel {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self { random: File::open("/dev/urandom")?, true_boot_time: Mutex::default() })
    }

    /// Steps the wall clock to the host's time, plus any offset by which the workload has stepped it.
    /// Deadlines are not affected, because they use the monotonic clock.
    pub(crate) fn set_clock(&self, since_epoch: Duration) -> io::Result<()> {
        let host = Timespec::try_from(since_epoch).map_err(io::Error::other)?;
        let mut true_boot_time = lock(&self.true_boot_time);
        let offset = true_boot_time.map_or_else(Timespec::default, |known| boot_time() - known);
        clock_settime(ClockId::Realtime, host + offset)?;
        *true_boot_time = Some(boot_time() - offset);
        Ok(())
    }

    /// Has the next [`Kernel::set_clock`] give exactly the host's time.
    pub(crate) fn forget_clock_offset(&self) {
        *lock(&self.true_boot_time) = None;
    }

    /// Makes all later kernel randomness depend on `entropy`.
    ///
    /// The generator is reseeded explicitly. If the entropy were only added to the pool, forks would produce
    /// the same random numbers until the next periodic reseed.
    #[expect(unsafe_code, reason = "these ioctls have no safe wrapper")]
    pub(crate) fn reseed(&self, entropy: &[u8]) -> io::Result<()> {
        for piece in entropy.chunks(POOL_BYTES) {
            let len = c_int::try_from(piece.len()).map_err(io::Error::other)?;
            let mut info = PoolInfo { bits: len * 8, len, bytes: [0; POOL_BYTES] };
            info.bytes[..piece.len()].copy_from_slice(piece);
            // SAFETY: the call reads two ints and then `len` bytes, all of which `info` holds.
            unsafe { ioctl(&self.random, Setter::<RNDADDENTROPY, PoolInfo>::new(info)) }?;
        }
        // SAFETY: the call takes no argument.
        Ok(unsafe { ioctl(&self.random, NoArg::<RNDRESEEDCRNG>::new()) }?)
    }
}
