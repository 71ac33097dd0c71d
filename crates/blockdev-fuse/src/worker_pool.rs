//! Keeps most of a mount's threads parked until they are needed.
//!
//! A mount has many threads, because some reads wait for a remote store and must not hold up the others. But
//! the kernel gives each request to the thread that has waited longest, whose stack and buffers have left the
//! CPU's caches. So after a request, a thread parks if enough others are listening for requests. When the
//! last listening thread takes a request, it unparks one thread.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, MutexGuard};

pub(crate) struct WorkerPool(Mutex<State>);

struct State {
    enough: usize,
    /// How many threads are listening for requests, including those that are unparked but have yet to wake.
    listening: usize,
    /// One sender for each parked thread. Dropping a sender unparks its thread. The last thread to park is
    /// the first to be unparked.
    parked: Vec<SyncSender<()>>,
}

impl WorkerPool {
    /// Makes a pool of `threads` threads. All listen at first, and then park until only `enough` are
    /// listening.
    pub(crate) fn new(threads: usize, enough: usize) -> Self {
        Self(State { enough, listening: threads, parked: Vec::new() }.into())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("not poisoned")
    }

    /// Runs `answer`, then parks this thread if enough others are listening. Returns when the thread should
    /// listen again.
    pub(crate) fn serve(&self, answer: impl FnOnce()) {
        let mut state = self.state();
        let replacement = if state.listening == 1 { state.parked.pop() } else { None };
        state.listening -= usize::from(replacement.is_none());
        drop((state, replacement));

        answer();

        let mut state = self.state();
        if state.listening < state.enough {
            state.listening += 1;
        } else {
            let (unpark, unparked) = mpsc::sync_channel(0);
            state.parked.push(unpark);
            drop(state);
            let _ = unparked.recv();
        }
    }

    /// Unparks every thread and stops further parking, so that each thread notices the unmount.
    pub(crate) fn shut_down(&self) {
        let mut state = self.state();
        state.enough = usize::MAX;
        state.listening += state.parked.drain(..).count();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};
    use std::thread;

    use super::*;

    #[test]
    fn after_a_quiet_time_every_thread_can_be_busy_at_once() {
        const THREADS: usize = 8;
        let workers = WorkerPool::new(THREADS, 2);
        let all_busy = Barrier::new(THREADS + 1);
        let (kernel, requests) = mpsc::channel::<bool>();
        let requests = Mutex::new(requests);
        let (reply, replies) = mpsc::channel();
        let next = || requests.lock().unwrap().recv();
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    while let Ok(blocks) = next() {
                        workers.serve(|| {
                            if blocks { _ = all_busy.wait() } else { reply.send(()).unwrap() }
                        });
                    }
                });
            }
            while workers.state().parked.len() < THREADS - 2 {
                kernel.send(false).unwrap();
                replies.recv().unwrap();
            }

            (0..THREADS).for_each(|_| kernel.send(true).unwrap());
            all_busy.wait();

            assert!(workers.state().listening <= 2);
            workers.shut_down();
            drop(kernel);
        });
    }
}
