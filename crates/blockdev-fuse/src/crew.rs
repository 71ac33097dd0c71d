//! Keeps most of a mount's threads in reserve.
//!
//! There are many, because a read may wait for a remote store while others need not. But the kernel
//! gives each request to the thread that has waited longest, whose stack and buffers have left the
//! CPU's caches. So a thread that finds enough others listening rests, and the last listener to take a
//! request calls one back.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, MutexGuard};

pub(crate) struct Crew(Mutex<Roll>);

struct Roll {
    enough: usize,
    /// With those that have been called, and have yet to wake.
    listening: usize,
    /// Dropping one calls its thread. The last to rest is the first to be called.
    resting: Vec<SyncSender<()>>,
}

impl Crew {
    /// Of `threads` that all listen at first, `enough` go on doing so.
    pub(crate) fn new(threads: usize, enough: usize) -> Self {
        Self(Roll { enough, listening: threads, resting: Vec::new() }.into())
    }

    fn roll(&self) -> MutexGuard<'_, Roll> {
        self.0.lock().expect("not poisoned")
    }

    /// Runs `answer`, and returns when this thread is wanted for another request.
    pub(crate) fn serve(&self, answer: impl FnOnce()) {
        let mut roll = self.roll();
        let relief = if roll.listening == 1 { roll.resting.pop() } else { None };
        roll.listening -= usize::from(relief.is_none());
        drop((roll, relief));

        answer();

        let mut roll = self.roll();
        if roll.listening < roll.enough {
            roll.listening += 1;
        } else {
            let (call, called) = mpsc::sync_channel(0);
            roll.resting.push(call);
            drop(roll);
            let _ = called.recv();
        }
    }

    /// Sends every thread back for good, so that each learns of the unmount.
    pub(crate) fn dismiss(&self) {
        let mut roll = self.roll();
        roll.enough = usize::MAX;
        roll.listening += roll.resting.drain(..).count();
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
        let (crew, all_busy) = (Crew::new(THREADS, 2), Barrier::new(THREADS + 1));
        let (kernel, requests) = mpsc::channel::<bool>();
        let (requests, (reply, replies)) = (Mutex::new(requests), mpsc::channel());
        let next = || requests.lock().unwrap().recv();
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    while let Ok(blocks) = next() {
                        crew.serve(|| match blocks {
                            true => _ = all_busy.wait(),
                            false => reply.send(()).unwrap(),
                        });
                    }
                });
            }
            while crew.roll().resting.len() < THREADS - 2 {
                kernel.send(false).unwrap();
                replies.recv().unwrap();
            }

            (0..THREADS).for_each(|_| kernel.send(true).unwrap());
            all_busy.wait();

            assert!(crew.roll().listening <= 2);
            crew.dismiss();
            drop(kernel);
        });
    }
}
