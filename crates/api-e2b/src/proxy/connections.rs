//! Counts the proxy's connections to each sandbox, so that one sandbox cannot use up all of the server's
//! connections.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Clone, Default)]
pub(crate) struct Connections(Arc<Mutex<HashMap<String, usize>>>);

/// A guard that counts as one connection to a sandbox until it is dropped.
pub(super) struct Counted {
    connections: Connections,
    id: String,
}

impl Connections {
    fn counts(&self) -> MutexGuard<'_, HashMap<String, usize>> {
        self.0.lock().expect("not poisoned")
    }

    pub(crate) fn total(&self) -> usize {
        self.counts().values().sum()
    }

    pub(super) fn add(&self, id: &str, limit: usize) -> Option<Counted> {
        let mut counts = self.counts();
        let count = counts.get(id).copied().unwrap_or(0);
        (count < limit).then(|| {
            counts.insert(id.to_owned(), count + 1);
            Counted { connections: self.clone(), id: id.to_owned() }
        })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut counts = self.connections.counts();
        match counts.get_mut(&self.id) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(&self.id)),
        }
    }
}
