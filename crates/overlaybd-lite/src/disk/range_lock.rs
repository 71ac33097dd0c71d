//! A readers-writer lock over byte ranges. A request waits only for earlier ones that overlap it,
//! so unrelated I/O never waits and nobody starves.

use std::ops::Range;
use std::sync::{Condvar, Mutex};

use super::POISONED;

#[derive(Default)]
pub(super) struct RangeLock {
    queue: Mutex<Queue>,
    released: Condvar,
}

#[derive(Default)]
struct Queue {
    /// The requests that hold or wait for a range, in order of arrival. Each thread has at most one.
    claims: Vec<Claim>,
    next_ticket: u64,
    waiting: usize,
}

#[derive(Clone)]
struct Claim {
    ticket: u64,
    range: Range<u64>,
    exclusive: bool,
}

impl Claim {
    fn waits_for(&self, other: &Self) -> bool {
        other.ticket < self.ticket
            && (self.exclusive || other.exclusive)
            && other.range.start < self.range.end
            && self.range.start < other.range.end
    }
}

pub(super) struct RangeGuard<'a> {
    lock: &'a RangeLock,
    ticket: u64,
}

impl RangeLock {
    pub(super) fn shared(&self, range: Range<u64>) -> RangeGuard<'_> {
        self.claim(range, false)
    }

    pub(super) fn exclusive(&self, range: Range<u64>) -> RangeGuard<'_> {
        self.claim(range, true)
    }

    fn claim(&self, range: Range<u64>, exclusive: bool) -> RangeGuard<'_> {
        let mut queue = self.queue.lock().expect(POISONED);
        let claim = Claim { ticket: queue.next_ticket, range, exclusive };
        queue.next_ticket += 1;
        queue.claims.push(claim.clone());
        while queue.claims.iter().any(|other| claim.waits_for(other)) {
            queue.waiting += 1;
            queue = self.released.wait(queue).expect(POISONED);
            queue.waiting -= 1;
        }
        RangeGuard { lock: self, ticket: claim.ticket }
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        let mut queue = self.lock.queue.lock().expect(POISONED);
        queue.claims.retain(|claim| claim.ticket != self.ticket);
        // Notify only if there is a waiter, because a notification is a system call even when nobody waits.
        if queue.waiting > 0 {
            self.lock.released.notify_all();
        }
    }
}
