//! Where things were last seen: the node of a sandbox or of a build, and the sandbox of a credential.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

/// At least so many of the last used are kept, and at most twice that.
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

    /// To be called at each use.
    pub(super) fn note(&self, key: &str, place: &str) {
        let mut all = self.all();
        if all.young.get(key).is_none_or(|known| known != place) {
            all.young.insert(key.to_owned(), place.to_owned());
        }
        if all.young.len() >= GENERATION {
            let young = std::mem::take(&mut all.young);
            // Freed once nobody waits for the lock.
            let _oldest = std::mem::replace(&mut all.old, young);
            drop(all);
        }
    }

    /// Says whether it was known.
    pub(super) fn forget(&self, key: &str) -> bool {
        let mut all = self.all();
        all.young.remove(key).is_some() | all.old.remove(key).is_some()
    }
}
