//! How an AgentENV node runs, times and stops its tasks. Each of the node's other crates uses this one.

mod keyed_mutex;
mod tasks;
mod timings;

use std::error::Error;

pub use keyed_mutex::KeyedMutex;
pub use tasks::{ShuttingDown, Tasks};
pub use timings::Timings;

/// Logs the failure of something that the caller can do without. `action` completes "cannot …".
pub fn warn_if_failed<T>(action: &str, outcome: Result<T, impl Error>) {
    if let Err(error) = outcome {
        tracing::warn!(error = sandbox_model::with_causes(&error), "cannot {action}");
    }
}

/// Locks `mutex`, and panics if it is poisoned. Use it only where no thread can panic while it holds the lock.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
