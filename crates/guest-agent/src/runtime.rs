//! Helpers for code that runs with the event loop: blocking work, locks, and polling raw descriptors.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Context, Result};

/// Starts `work` on a thread that may block, and returns a future of its result.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.doing("finish the call")? }
}

/// Locks `mutex` even if it is poisoned. In PID 1, a panic may fail one call but must not fail all later
/// ones.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A non-blocking descriptor whose readiness can be awaited.
pub(crate) type Pollable = AsyncFd<Arc<OwnedFd>>;

pub(crate) fn pollable(fd: Arc<OwnedFd>) -> io::Result<Pollable> {
    pollable_for(fd, Interest::READABLE | Interest::WRITABLE)
}

#[expect(unsafe_code, reason = "tokio has no safe way to poll a terminal or inotify")]
pub(crate) fn pollable_for(fd: Arc<OwnedFd>, interest: Interest) -> io::Result<Pollable> {
    // SAFETY: the `AsyncFd` holds an `Arc` of the descriptor, so the descriptor stays open and unchanged for
    // as long as the `AsyncFd` lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
