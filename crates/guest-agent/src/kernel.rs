//! The state of the guest's kernel that a snapshot makes stale: its clock and its randomness.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::time::Duration;

use rustix::ioctl::{NoArg, Opcode, Setter, ioctl, opcode};
use rustix::time::{ClockId, clock_settime};

const RNDADDENTROPY: Opcode = opcode::write::<[c_int; 2]>(b'R', 0x03);
const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 0x07);

/// The size of the kernel's pool. Longer entropy goes in by pieces.
const POOL_BYTES: usize = 32;

/// The kernel's `rand_pool_info`, with room for its trailing array.
#[repr(C)]
struct PoolInfo {
    bits: c_int,
    len: c_int,
    bytes: [u8; POOL_BYTES],
}

/// The right to change the machine, which only PID 1 takes.
pub(crate) struct Kernel {
    /// Opened at boot, so that nothing the workload does to `/dev` can make an init fail.
    random: File,
}

impl Kernel {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self { random: File::open("/dev/urandom")? })
    }

    /// Steps the wall clock. Deadlines are on the monotonic one, and do not notice.
    pub(crate) fn set_clock(&self, since_epoch: Duration) -> io::Result<()> {
        let time = since_epoch.try_into().map_err(io::Error::other)?;
        Ok(clock_settime(ClockId::Realtime, time)?)
    }

    /// Makes all later kernel randomness depend on `entropy`.
    ///
    /// Adding alone would not do: forks would share a stream until the next periodic reseed.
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
