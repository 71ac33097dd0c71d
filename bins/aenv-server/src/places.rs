//! The limit on connections, which strangers cannot use up.
//!
//! Each connection needs a *place*. One that has never had a request accepted with a key or a token is
//! *anonymous*, and keeps its place only until a connection with a request needs that.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio_util::sync::CancellationToken;

pub(crate) struct Places {
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    /// The connections that have a place.
    holders: BTreeMap<u64, Holder>,
    /// Those of them that are anonymous and wait for no answer, oldest first.
    evictable: BTreeMap<u64, CancellationToken>,
}

#[derive(Default)]
struct Holder {
    is_known: bool,
    unanswered: usize,
}

/// One connection's standing. Dropping it frees its place.
pub(crate) struct Ticket {
    places: Arc<Places>,
    id: u64,
    /// Cancelled when its place has gone to another connection.
    pub(crate) evicted: CancellationToken,
}

/// A request that has not been answered yet. Its connection is not evicted meanwhile.
pub(crate) struct Unanswered(Arc<Ticket>);

impl Places {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }

    /// Notes a new connection, and gives it a place if one is free.
    pub(crate) fn arrive(self: &Arc<Self>) -> Arc<Ticket> {
        let mut state = self.state();
        state.next_id += 1;
        let (id, evicted) = (state.next_id, CancellationToken::new());
        if state.holders.len() < self.limit {
            state.holders.insert(id, Holder::default());
            state.evictable.insert(id, evicted.clone());
        }
        Arc::new(Ticket { places: Arc::clone(self), id, evicted })
    }
}

impl Ticket {
    pub(crate) fn has_place(&self) -> bool {
        self.places.state().holders.contains_key(&self.id)
    }

    /// Lets a request in, unless the connection has no place and none can be freed for it.
    pub(crate) fn admit(self: &Arc<Self>) -> Option<Unanswered> {
        let mut state = self.places.state();
        if self.evicted.is_cancelled() {
            return None;
        }
        if !state.holders.contains_key(&self.id) && state.holders.len() >= self.places.limit {
            let (oldest, evicted) = state.evictable.pop_first()?;
            state.holders.remove(&oldest);
            evicted.cancel();
        }
        state.evictable.remove(&self.id);
        state.holders.entry(self.id).or_default().unanswered += 1;
        Some(Unanswered(Arc::clone(self)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.places.state();
        state.holders.remove(&self.id);
        state.evictable.remove(&self.id);
    }
}

impl Unanswered {
    /// Notes that the request's key or token was accepted, so its connection is anonymous no more.
    pub(crate) fn vouch(&self) {
        self.0.places.state().holders.entry(self.0.id).and_modify(|it| it.is_known = true);
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        let Ticket { places, id, evicted } = &*self.0;
        let State { holders, evictable, .. } = &mut *places.state();
        let Some(holder) = holders.get_mut(id) else { return };
        holder.unanswered -= 1;
        if holder.unanswered == 0 && !holder.is_known {
            evictable.insert(*id, evicted.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_takes_the_place_of_the_oldest_anonymous_connection_that_waits_for_nothing() {
        let places = Places::new(4);
        let [known, waiting, refused, silent, first, second, third] =
            [(); 7].map(|()| places.arrive());
        known.admit().unwrap().vouch();
        let _unanswered = waiting.admit().unwrap();
        drop(refused.admit());

        first.admit().unwrap().vouch();
        assert!(refused.evicted.is_cancelled() && silent.has_place());
        second.admit().unwrap().vouch();
        assert!(silent.evicted.is_cancelled() && silent.admit().is_none());
        assert!(third.admit().is_none());

        drop(known);
        assert!(third.admit().is_some() && waiting.has_place());
    }
}
