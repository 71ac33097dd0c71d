//! Keeps a device's page cache small, both its dirty pages and its clean ones.
//!
//! A VMM writes through the host's cache, which a capture must flush while the guest is frozen. So
//! write-back is started on a timer. The kernel's own limit for a device, the bdi's `max_bytes`, is kept
//! as a share of the host's memory, and on a large host it rounds to zero and throttles every write.
//!
//! A VMM also reads through that cache, so each device would hold its own copy of data that the layers
//! beneath cache once for all. The kernel has no limit for clean pages, so they are dropped.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use rustix::fs::{Advice, fadvise};

/// Far more than is read ahead, which would have to be read again.
const TRIM_EVERY: u64 = 4 << 20;
/// How often write-back is started while the guest writes. The interval doubles while it does not.
const BUSY_INTERVAL: Duration = Duration::from_millis(20);
const IDLE_INTERVAL: Duration = Duration::from_millis(640);

enum Order {
    Trim,
    Stop,
}

#[derive(Default)]
struct Traffic {
    untrimmed: AtomicU64,
    has_writes: AtomicBool,
}

/// Counts the bytes that a device moves.
#[derive(Clone)]
pub(crate) struct Meter {
    traffic: Arc<Traffic>,
    orders: Sender<Order>,
}

pub(crate) struct Cleaner {
    traffic: Arc<Traffic>,
    orders: Receiver<Order>,
}

/// Dropping it ends [`Cleaner::run`].
pub(crate) struct Stop(Sender<Order>);

pub(crate) fn new() -> (Meter, Cleaner, Stop) {
    let traffic = Arc::default();
    let (sender, orders) = mpsc::channel();
    let meter = Meter { traffic: Arc::clone(&traffic), orders: sender.clone() };
    (meter, Cleaner { traffic, orders }, Stop(sender))
}

impl Meter {
    pub(crate) fn count(&self, bytes: u64, is_write: bool) {
        self.traffic.has_writes.fetch_or(is_write, Ordering::Relaxed);
        let before = self.traffic.untrimmed.fetch_add(bytes, Ordering::Relaxed);
        if before < TRIM_EVERY && before + bytes >= TRIM_EVERY {
            let _ = self.orders.send(Order::Trim);
        }
    }
}

impl Cleaner {
    /// Not for the queue's thread, which has to serve the writes that this starts.
    ///
    /// No failure matters here: a capture flushes the rest, and the kernel evicts it once it needs the room.
    pub(crate) fn run(&self, device: &Path) {
        let mut interval = IDLE_INTERVAL;
        loop {
            match self.orders.recv_timeout(interval) {
                Ok(Order::Trim) => {
                    self.traffic.untrimmed.store(0, Ordering::Relaxed);
                    // This starts write-back too.
                    let _ = File::open(device).map(|file| fadvise(file, 0, None, Advice::DontNeed));
                }
                Err(RecvTimeoutError::Timeout) => _ = File::open(device).map(start_write_back),
                Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
            interval = if self.traffic.has_writes.swap(false, Ordering::Relaxed) {
                BUSY_INTERVAL
            } else {
                IDLE_INTERVAL.min(2 * interval)
            };
        }
    }
}

/// It does not wait for the writes, and so uses up no error that a flush has to see.
#[expect(unsafe_code, reason = "rustix has no sync_file_range")]
fn start_write_back(device: File) {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    unsafe { libc::sync_file_range(device.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

impl Drop for Stop {
    fn drop(&mut self) {
        let _ = self.0.send(Order::Stop);
    }
}
