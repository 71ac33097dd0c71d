//! I/O that goes on during freezes, seals and rebases.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use overlaybd_lite::{Disk, Layer, MAX_ENTRIES, Source, Stack, merge};

use crate::support::*;

const DEADLINE: Duration = Duration::from_secs(60);

/// Runs `main` while `workers` threads each call `step` with their number, over and over.
fn alongside(workers: u64, step: impl Fn(u64) + Sync, main: impl FnOnce()) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let stop = &AtomicBool::new(false);
    let step = &step;
    thread::scope(|scope| {
        for worker in 0..workers {
            scope.spawn(move || {
                while !stop.load(SeqCst) {
                    step(worker);
                }
            });
        }
        let _stop = StopOnDrop(stop);
        main();
    });
}

#[test]
fn a_freeze_splits_concurrent_writes_cleanly() {
    const WRITERS: u64 = 3;
    const PAGES_EACH: u64 = 8;
    const SIZE: u64 = WRITERS * PAGES_EACH * PAGE;
    // A writer cycles through its own pages, and its nth write fills the next page with the number n.
    let offset = |writer: u64, n: u64| (n % PAGES_EACH * WRITERS + writer) * PAGE;
    let page = |n: u64| n.to_le_bytes().repeat(512);

    for max_entries in [MAX_ENTRIES, 4] {
        let dir = temp_dir();
        let disk = empty_disk(SIZE, &dir).with_max_entries(max_entries);
        let done = [const { AtomicU64::new(0) }; WRITERS as usize];
        let progress = || done.each_ref().map(|count| count.load(SeqCst));
        let write_next = |writer: u64| {
            let n = done[writer as usize].load(SeqCst) + 1;
            disk.write_at(&page(n), offset(writer, n)).unwrap();
            done[writer as usize].store(n, SeqCst);
            // The oldest page is the likeliest to be in a layer that is being sealed.
            let oldest = (n + 1).saturating_sub(PAGES_EACH);
            let mut buf = [0xee; 4096];
            disk.read_at(&mut buf, offset(writer, n + 1)).unwrap();
            assert_same(&buf, &page(oldest));
        };
        alongside(WRITERS, write_next, || {
            let deadline = Instant::now() + DEADLINE;
            for round in 1..=60 {
                let target = progress().iter().sum::<u64>() + PAGES_EACH;
                while progress().iter().sum::<u64>() < target {
                    assert!(Instant::now() < deadline, "the writers are stuck");
                    thread::yield_now();
                }
                let before = progress();
                disk.freeze().unwrap();
                let after = progress();
                let layers = disk.seal().unwrap();

                let image = stack_content(&reopen(SIZE, &layers));
                for writer in 0..WRITERS {
                    let at = |n| &image[offset(writer, n) as usize..][..4096];
                    let last = (0..PAGES_EACH).map(|n| crate::reference::word(at(n), 0)).max();
                    let last = last.unwrap();
                    let possible = before[writer as usize]..=after[writer as usize] + 1;
                    assert!(possible.contains(&last), "write {last} is not in {possible:?}");
                    for n in (1..=last).rev().take(PAGES_EACH as usize) {
                        assert_same(at(n), &page(n));
                    }
                }
                if round % 4 == 0 {
                    let merged = open_all(&merge(&layers, dir.path()).unwrap());
                    disk.rebase(Stack::new(SIZE, merged).unwrap()).unwrap();
                }
            }
        });
    }
}

#[test]
fn a_reused_place_never_shows_through_elsewhere() {
    // Slots are large, so that the threads spend most of their time between looking up a file offset and
    // finishing the I/O on it.
    const SLOT: u64 = MIB / 2;
    const SLOTS: u64 = 4;
    let dir = temp_dir();
    let disk = empty_disk(SLOTS * SLOT, &dir);
    let contents: Vec<_> = (0..=SLOTS).map(|n| vec![n as u8; SLOT as usize]).collect();
    let (zeros, contents) = contents.split_first().unwrap();
    let churn = |worker: u64| {
        for slot in (0..SLOTS).map(|slot| (slot + worker) % SLOTS) {
            disk.discard((slot + 1) % SLOTS * SLOT, SLOT).unwrap();
            disk.write_at(&contents[slot as usize], slot * SLOT).unwrap();
        }
    };
    alongside(3, churn, || {
        for _ in 0..300 {
            for (read, own) in disk_content(&disk).chunks(SLOT as usize).zip(contents) {
                assert!(read == own || read == zeros, "slot {} is torn or foreign", own[0]);
            }
        }
    });
}

#[test]
fn a_read_sees_the_same_data_throughout_a_seal_that_moves_it() {
    let dir = temp_dir();
    let data = pattern(1, 64 * PAGE);
    let disk = empty_disk(64 * PAGE, &dir).with_max_entries(16);
    disk.write_at(&data, 0).unwrap();
    let read = |_| assert_same(&disk_content(&disk), &data);
    alongside(3, read, || {
        for _ in 0..50 {
            for (page, bytes) in data.chunks(4096).enumerate().rev() {
                disk.write_at(bytes, page as u64 * PAGE).unwrap();
            }
            capture(&disk);
        }
    });
}

/// Holds up reads of the first data sector, as a slow network would.
struct Stalling {
    bytes: Bytes,
    stalled: mpsc::Sender<()>,
    resume: Mutex<mpsc::Receiver<()>>,
}

impl Source for Stalling {
    fn name(&self) -> &str {
        self.bytes.name()
    }

    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        if offset == 4096 {
            self.stalled.send(()).unwrap();
            self.resume.lock().unwrap().recv_timeout(DEADLINE).map_err(io::Error::other)?;
        }
        self.bytes.read_exact_at(buf, offset)
    }
}

#[test]
fn a_stalled_read_from_beneath_holds_nothing_up() {
    let old = pattern(1, PAGE);
    let new = pattern(2, PAGE);
    let bytes = Bytes(layer_bytes(PAGE, |writer| writer.write(0, &old).unwrap()));
    let (stalled, has_stalled) = mpsc::channel();
    let (resume, may_resume) = mpsc::channel();
    let layer = Layer::open(Stalling { bytes, stalled, resume: Mutex::new(may_resume) }).unwrap();
    let dir = temp_dir();
    let disk = Disk::new(Stack::new(PAGE, vec![Arc::new(layer)]).unwrap(), &dir).unwrap();

    thread::scope(|scope| {
        let reader = scope.spawn(|| disk_content(&disk));
        has_stalled.recv_timeout(DEADLINE).unwrap();
        disk.write_at(&new, 0).unwrap();
        let top = capture(&disk).split_off(1);
        disk.rebase(Stack::new(PAGE, top).unwrap()).unwrap();
        assert_same(&disk_content(&disk), &new);
        resume.send(()).unwrap();
        assert_same(&reader.join().unwrap(), &old);
    });
}
