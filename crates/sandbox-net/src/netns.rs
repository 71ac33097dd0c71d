//! Running code in a network namespace.
//!
//! A namespace is a property of a thread. Only threads that exist for the purpose ever change
//! theirs, so nothing else in the process can find itself in the wrong one. A socket stays in the
//! namespace that it was made in, whichever thread uses it later.

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::{io, panic, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::error::{Context, Error};

/// Opens the calling thread's namespace.
pub(crate) fn current() -> io::Result<File> {
    File::open("/proc/thread-self/ns/net")
}

/// Runs `work` in a new namespace, which lasts only if `work` returns something that holds it.
pub(crate) fn within_new<T: Send>(
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    on_own_thread(|| {
        #[expect(unsafe_code, reason = "unshare(2) has no safe wrapper")]
        // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        Ok(work())
    })
    .context("create a network namespace, which takes root")?
}

/// Runs `work` in `namespace`.
pub(crate) fn within<T: Send>(
    namespace: BorrowedFd<'_>,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    on_own_thread(|| {
        rustix::thread::move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?;
        work()
    })
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// Runs `work` off the async threads. Once begun it runs to its end, even if the caller gives up.
pub(crate) async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(payload)) => panic::resume_unwind(payload),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Reads a switch under `/proc/sys/net` in the calling thread's namespace.
pub(crate) fn sysctl(name: &str) -> io::Result<bool> {
    Ok(fs::read_to_string(format!("/proc/sys/net/{name}"))?.trim() != "0")
}

/// Sets a switch under `/proc/sys/net` in the calling thread's namespace.
pub(crate) fn set_sysctl(name: &str, on: bool) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), if on { "1" } else { "0" })
}

/// Turns IPv6 off on a link, or with `"default"` on all links to come.
pub(crate) fn disable_ipv6(link: &str) -> io::Result<()> {
    match set_sysctl(&format!("ipv6/conf/{link}/disable_ipv6"), true) {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
