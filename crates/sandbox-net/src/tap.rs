//! The tap device that a VMM attaches its guest to.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The name of the tap in every namespace. It is persistent and has a single queue.
pub const TAP_NAME: &str = "tap0";

/// Creates the tap in the calling thread's namespace, for the user `owner` to open.
#[expect(unsafe_code, reason = "a tap can only be made with ioctls")]
pub(crate) fn create(owner: u32) -> io::Result<()> {
    #[expect(clippy::cast_possible_truncation, reason = "the flags are defined to fit")]
    const FLAGS: libc::c_short = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;

    let control = File::options().read(true).write(true).open("/dev/net/tun")?;
    let fd = control.as_raw_fd();
    let checked = |status| if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) };

    // SAFETY: an `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(TAP_NAME.bytes()) {
        *to = libc::c_char::from_ne_bytes([from]);
    }
    request.ifr_ifru.ifru_flags = FLAGS;

    // SAFETY: `fd` is open. The first call reads and writes one `ifreq`, which outlives it, and the
    // others take an integer.
    unsafe {
        checked(libc::ioctl(fd, libc::TUNSETIFF, &raw mut request))?;
        checked(libc::ioctl(fd, libc::TUNSETOWNER, libc::c_ulong::from(owner)))?;
        checked(libc::ioctl(fd, libc::TUNSETPERSIST, libc::c_ulong::from(true)))
    }
}
