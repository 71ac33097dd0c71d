//! Has Linux note which pages of a guest's memory are written, without holding up the writer.
//!
//! This is userfaultfd's asynchronous write protection, from Linux 6.7. A protected page has a bit set in the
//! process's `pagemap`, which the first write to that page clears.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use linux_raw_sys::general::{
    UFFD_FEATURE_WP_ASYNC, uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use rustix::ioctl::{Opcode, Updater, ioctl};

use crate::Process;

const UFFD_API: u64 = 0xaa;
const UFFDIO_REGISTER_MODE_WP: u64 = 1 << 1;
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;

/// A userfaultfd of a VMM's. All ranges are addresses in that VMM.
pub(crate) struct WriteTracker(OwnedFd);

#[expect(unsafe_code, reason = "the crate that wraps these ioctls needs libclang to build")]
impl WriteTracker {
    /// Takes a copy of the new userfaultfd that `vmm` has as its descriptor `fd`.
    pub(crate) fn take(vmm: &Process, fd: i32) -> io::Result<Self> {
        let tracker = Self(vmm.copy_descriptor(fd)?);
        let api = uffdio_api { api: UFFD_API, features: UFFD_FEATURE_WP_ASYNC.into(), ioctls: 0 };
        // SAFETY: this is the request's own structure.
        unsafe { tracker.request::<UFFDIO_API, _>(api) }.map(|()| tracker)
    }

    /// Allows `range` to be protected. Linux then maps the pages there one by one as they are first read, and no longer 16 at a time.
    pub(crate) fn register(&self, range: Range<u64>) -> io::Result<()> {
        let register =
            uffdio_register { range: to_raw(range), mode: UFFDIO_REGISTER_MODE_WP, ioctls: 0 };
        // SAFETY: this is the request's own structure.
        unsafe { self.request::<UFFDIO_REGISTER, _>(register) }
    }

    pub(crate) fn unregister(&self, range: Range<u64>) -> io::Result<()> {
        // SAFETY: this is the request's own structure.
        unsafe { self.request::<UFFDIO_UNREGISTER, _>(to_raw(range)) }
    }

    pub(crate) fn protect(&self, range: Range<u64>) -> io::Result<()> {
        let protect =
            uffdio_writeprotect { range: to_raw(range), mode: UFFDIO_WRITEPROTECT_MODE_WP };
        // SAFETY: this is the request's own structure.
        unsafe { self.request::<UFFDIO_WRITEPROTECT, _>(protect) }
    }

    /// # Safety
    ///
    /// `T` must be the structure that Linux expects for `REQUEST`.
    unsafe fn request<const REQUEST: Opcode, T>(&self, mut argument: T) -> io::Result<()> {
        // SAFETY: the caller vouches for the type, and the addresses in it are not this process's.
        Ok(unsafe { ioctl(&self.0, Updater::<REQUEST, T>::new(&mut argument)) }?)
    }
}

fn to_raw(range: Range<u64>) -> uffdio_range {
    uffdio_range { start: range.start, len: range.end - range.start }
}
