//! The list of the sandboxes that are living on this node.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::{Mutex, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use node_store::Records;
use node_tasks::{KeyedMutex, lock};
use sandbox_model::{Sandbox, SandboxId};
use tokio::sync::OwnedMutexGuard;

use crate::error::{Error, Result};
use crate::handle::SandboxHandle;

/// The node remembers for at least this long that a sandbox has moved away, so that a late request gets `Error::Moved`.
const MOVES_REMEMBERED_FOR: Duration = Duration::from_secs(60);

/// The order of a list of sandboxes, by their time of creation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The oldest comes first.
    OldestFirst,
    /// The newest comes first.
    NewestFirst,
}

/// The handles of the living sandboxes. They are kept in memory, so finding one never waits for the disk.
pub(crate) struct Registry {
    indexes: RwLock<Indexes>,
    /// When each of the sandboxes that moved away lately did so.
    moved_away: Mutex<HashMap<SandboxId, Instant>>,
    listing: KeyedMutex,
    records: Records,
}

/// The same handles, by three things that never change in a sandbox's life.
#[derive(Default)]
struct Indexes {
    by_id: HashMap<SandboxId, SandboxHandle>,
    by_access_token: HashMap<String, SandboxHandle>,
    by_creation: BTreeMap<(Timestamp, SandboxId), SandboxHandle>,
}

impl Registry {
    pub(crate) fn new(records: Records) -> Self {
        Self {
            indexes: RwLock::default(),
            moved_away: Mutex::default(),
            listing: KeyedMutex::default(),
            records,
        }
    }

    /// Returns a sandbox's handle. If there is none, the error says what became of the sandbox.
    pub(crate) async fn get(&self, id: &str) -> Result<SandboxHandle> {
        if let Some(handle) = self.find(id) {
            return Ok(handle);
        }
        let id = SandboxId::from(id);
        if let Some(ending) = self.records.ending(&id).await? {
            return Err(Error::Ended { sandbox: id, reason: ending.reason });
        }
        if lock(&self.moved_away).contains_key(&id) {
            Err(Error::Moved(id))
        } else {
            Err(Error::NoSuchSandbox(id))
        }
    }

    pub(crate) fn find(&self, id: &str) -> Option<SandboxHandle> {
        self.read().by_id.get(id).cloned()
    }

    pub(crate) fn find_by_access_token(&self, token: &str) -> Option<SandboxHandle> {
        self.read().by_access_token.get(token).cloned()
    }

    pub(crate) fn contains(&self, id: &str) -> bool {
        self.read().by_id.contains_key(id)
    }

    pub(crate) fn all(&self) -> Vec<SandboxHandle> {
        self.read().by_id.values().cloned().collect()
    }

    pub(crate) fn count(&self, is_counted: impl Fn(&Sandbox) -> bool) -> usize {
        self.read().by_id.values().filter(|handle| handle.inspect(&is_counted)).count()
    }

    /// Returns up to `count` of the sandboxes that are wanted, and that come after `last` in this order.
    pub(crate) fn page(
        &self,
        order: Order,
        last: Option<(Timestamp, SandboxId)>,
        count: usize,
        is_wanted: impl Fn(&Sandbox) -> bool,
    ) -> Vec<SandboxHandle> {
        let last = last.map_or(Bound::Unbounded, Bound::Excluded);
        let indexes = self.read();
        let entries: &mut dyn Iterator<Item = _> = match order {
            Order::OldestFirst => &mut indexes.by_creation.range((last, Bound::Unbounded)),
            Order::NewestFirst => &mut indexes.by_creation.range((Bound::Unbounded, last)).rev(),
        };
        entries
            .map(|(_, handle)| handle)
            .filter(|handle| handle.inspect(&is_wanted))
            .take(count)
            .cloned()
            .collect()
    }

    /// Take this lock to add a sandbox to the registry, or to compare the registry with the cluster's claim on that
    /// sandbox. Then a sandbox that is just being added is never mistaken for one that is gone.
    pub(crate) async fn lock_listing(&self, id: &str) -> OwnedMutexGuard<()> {
        self.listing.lock(id).await
    }

    pub(crate) fn insert(&self, handle: &SandboxHandle) {
        let (created_at, token) =
            handle.inspect(|sandbox| (sandbox.created_at, sandbox.access_token.clone()));
        let mut indexes = self.indexes.write().expect("no holder panics");
        indexes.by_id.insert(handle.id.clone(), handle.clone());
        indexes.by_access_token.insert(token, handle.clone());
        indexes.by_creation.insert((created_at, handle.id.clone()), handle.clone());
    }

    /// Does nothing if a restore has already listed another actor under the same id.
    pub(crate) fn remove(&self, handle: &SandboxHandle) {
        let (created_at, token) =
            handle.inspect(|sandbox| (sandbox.created_at, sandbox.access_token.clone()));
        let mut indexes = self.indexes.write().expect("no holder panics");
        if indexes.by_id.get(&handle.id).is_some_and(|listed| listed.is_same(handle)) {
            indexes.by_id.remove(&handle.id);
            indexes.by_access_token.remove(&token);
            indexes.by_creation.remove(&(created_at, handle.id.clone()));
        }
    }

    pub(crate) fn note_moved_away(&self, id: &SandboxId) {
        let mut moved_away = lock(&self.moved_away);
        moved_away.retain(|_, time| time.elapsed() < MOVES_REMEMBERED_FOR);
        moved_away.insert(id.clone(), Instant::now());
    }

    fn read(&self) -> RwLockReadGuard<'_, Indexes> {
        self.indexes.read().expect("no holder panics")
    }
}
