//! A cache of where things were last seen: the node of a sandbox or of a build, and the sandbox that a
//! credential belongs to.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

/// The number of entries in one generation. The cache keeps at least this many of the most recently used
/// entries, and at most twice as many.
const GENERATION: usize = 500_000;

#[derive(Default)]
pub(super) struct Locations(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    young: HashMap<String, String>,
    old: HashMap<String, String>,
}

impl Locations {
    fn all(&self) -> MutexGuard<'_, Generations> {
        self.0.lock().expect("not poisoned")
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        let all = self.all();
        all.young.get(key).or_else(|| all.old.get(key)).cloned()
    }

    /// Records that `key` is at `place`. Call it at each use of an entry, because [`get`](Self::get) does not
    /// mark the entry as recently used.
    pub(super) fn note(&self, key: &str, place: &str) {
        let mut all = self.all();
        if all.young.get(key).is_none_or(|known| known != place) {
            all.young.insert(key.to_owned(), place.to_owned());
        }
        if all.young.len() >= GENERATION {
            let young = std::mem::take(&mut all.young);
            // Free the oldest generation only after releasing the lock, so that other requests do not wait
            // for that.
            let _oldest = std::mem::replace(&mut all.old, young);
            drop(all);
        }
    }

    /// Removes `key`, and returns whether it was in the cache.
    pub(super) fn forget(&self, key: &str) -> bool {
        let mut all = self.all();
        all.young.remove(key).is_some() | all.old.remove(key).is_some()
    }
}
