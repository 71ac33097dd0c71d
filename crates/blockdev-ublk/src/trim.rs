//! Keeps a device's page cache small.
//!
//! A VMM reads through the host's cache, so each device would hold its own copy of data that the
//! layers beneath cache once for all. The kernel has no limit for clean pages, so they are dropped.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};

use rustix::fs::{Advice, fadvise};

/// Far more than is read ahead, which would have to be read again.
const TRIM_EVERY: u64 = 4 << 20;

enum Order {
    Trim,
    Stop,
}

/// Counts the bytes that a device moves.
#[derive(Clone)]
pub(crate) struct Meter {
    untrimmed: Arc<AtomicU64>,
    orders: Sender<Order>,
}

pub(crate) struct Trimmer {
    untrimmed: Arc<AtomicU64>,
    orders: Receiver<Order>,
}

/// Dropping it ends [`Trimmer::run`].
pub(crate) struct Stop(Sender<Order>);

pub(crate) fn new() -> (Meter, Trimmer, Stop) {
    let (untrimmed, (sender, orders)) = (Arc::default(), mpsc::channel());
    let meter = Meter { untrimmed: Arc::clone(&untrimmed), orders: sender.clone() };
    (meter, Trimmer { untrimmed, orders }, Stop(sender))
}

impl Meter {
    pub(crate) fn count(&self, bytes: u64) {
        let before = self.untrimmed.fetch_add(bytes, Ordering::Relaxed);
        if before < TRIM_EVERY && before + bytes >= TRIM_EVERY {
            let _ = self.orders.send(Order::Trim);
        }
    }
}

impl Trimmer {
    /// Not for the queue's thread, since the advice also starts to write dirty pages.
    pub(crate) fn run(&self, device: &Path) {
        while let Ok(Order::Trim) = self.orders.recv() {
            self.untrimmed.store(0, Ordering::Relaxed);
            // What stays, the kernel evicts once it needs the room.
            let _ = File::open(device).map(|file| fadvise(file, 0, None, Advice::DontNeed));
        }
    }
}

impl Drop for Stop {
    fn drop(&mut self) {
        let _ = self.0.send(Order::Stop);
    }
}
