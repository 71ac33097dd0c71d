//! A separate lock for each key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::OwnedMutexGuard;

/// A separate lock for each key. A lock exists only while somebody holds it or waits for it. Clones share the locks.
#[derive(Clone, Default)]
pub struct KeyedMutex(Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>);

impl KeyedMutex {
    /// Waits until nobody else holds the lock of `key`, and takes it.
    pub async fn lock(&self, key: &str) -> OwnedMutexGuard<()> {
        self.mutex_of(key).lock_owned().await
    }

    fn mutex_of(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut mutexes = crate::lock(&self.0);
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = mutexes.get(key).and_then(Weak::upgrade).unwrap_or_default();
        mutexes.insert(key.to_owned(), Arc::downgrade(&mutex));
        mutex
    }
}
