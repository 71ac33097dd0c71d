//! Running code in a network namespace.
//!
//! A network namespace is a property of a thread. Only short-lived, dedicated threads ever switch namespaces,
//! so no other code in the process can end up in the wrong one. A socket stays in the namespace that it was
//! made in, whichever thread uses it later.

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
        // SAFETY: only the network namespace is unshared. The call is unsafe only with the descriptor table,
        // whose unsharing can invalidate descriptors that other threads hold.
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

/// Reads a boolean sysctl under `/proc/sys/net` in the calling thread's namespace.
pub(crate) fn sysctl(name: &str) -> io::Result<bool> {
    Ok(fs::read_to_string(format!("/proc/sys/net/{name}"))?.trim() != "0")
}

/// Sets a boolean sysctl under `/proc/sys/net` in the calling thread's namespace.
pub(crate) fn set_sysctl(name: &str, on: bool) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), if on { "1" } else { "0" })
}

/// Turns IPv6 off on a link. If `link` is `"default"`, it applies to all links that are created later.
pub(crate) fn disable_ipv6(link: &str) -> io::Result<()> {
    match set_sysctl(&format!("ipv6/conf/{link}/disable_ipv6"), true) {
        // The kernel has no IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
