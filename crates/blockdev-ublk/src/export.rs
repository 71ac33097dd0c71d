//! The life of one ublk device.
//!
//! libublk ties a device's handle to the thread that made it. So each device has a control thread, which adds
//! the device, cleans its page cache while the queue's thread serves requests, and finally deletes it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use blockdev::{Device, Export, Exporter, Kind};
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkError, UblkFlags, sys};

use crate::cache::{self, Cleaner, Stop};
use crate::{queue, unscanned};

/// One thread serves the requests in turn, so a deeper queue would only hold more buffers.
const DEPTH: u16 = 8;
const BUFFER_BYTES: u32 = 256 << 10;

pub(crate) struct Ublk {
    owner: u64,
}

impl Ublk {
    pub(crate) fn new(owner: u64) -> io::Result<Self> {
        unscanned::install_udev_rule()?;
        // Query the driver on a temporary thread, because libublk leaves an io_uring open on each thread that
        // calls it.
        let features = thread::spawn(UblkCtrl::get_features).join().ok().flatten();
        features.map(|_| Self { owner }).ok_or_else(|| {
            io::Error::other("the ublk driver does not answer; it needs Linux 6.5 and io_uring")
        })
    }
}

impl Exporter for Ublk {
    fn kind(&self) -> Kind {
        Kind::Ublk
    }

    fn export(&self, _name: &str, device: Arc<dyn Device>) -> io::Result<Box<dyn Export>> {
        let lost_write = Arc::new(AtomicBool::new(false));
        let (meter, cleaner, stop) = cache::new();
        let served = queue::Served { device, lost_write: Arc::clone(&lost_write), meter };
        let owner = self.owner;
        let (started, path) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("ublk".into())
            .spawn(move || run(owner, served, started, cleaner).map_err(io::Error::other))?;
        let Ok(path) = path.recv() else {
            return Err(join(thread)
                .err()
                .unwrap_or_else(|| io::Error::other("ublk did not start")));
        };
        Ok(Box::new(UblkExport { path, lost_write, running: Mutex::new(Some((stop, thread))) }))
    }
}

/// Adds a device, sends its path to `started`, and deletes the device when `cleaner` is stopped.
fn run(
    owner: u64,
    served: queue::Served,
    started: mpsc::Sender<PathBuf>,
    cleaner: Cleaner,
) -> Result<(), UblkError> {
    let control = UblkCtrlBuilder::default()
        .name("aenv")
        .ctrl_target_flags(owner)
        .nr_queues(1_u16)
        .depth(DEPTH)
        .io_buf_bytes(BUFFER_BYTES)
        .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
        .build()?;
    let mark = unscanned::Mark::new(control.dev_info().dev_id)?;
    let size = served.device.size();
    let cleaner = Mutex::new(cleaner);
    control.run_target(
        |device| {
            describe(device, size);
            Ok(())
        },
        move |queue, device| served.serve(queue, device),
        move |control| {
            let path = PathBuf::from(control.get_bdev_path());
            if started.send(path.clone()).is_ok() {
                cleaner.lock().expect("not poisoned").run(&path);
            }
            if let Err(error) = control.kill_dev() {
                tracing::error!(%error, "cannot stop a ublk device");
            }
        },
    )?;
    // Remove the udev marker file before the device's id is freed. After that, the file could belong to the
    // next device with that id.
    drop(mark);
    control.del_dev().map(drop)
}

fn describe(device: &mut UblkDev, size: u64) {
    device.set_default_params(size);
    let parameters = &mut device.tgt.params;
    // Advertise no volatile write cache. A flush would not make a completed write any more durable.
    parameters.basic.attrs = 0;
    parameters.types |= sys::UBLK_PARAM_TYPE_DISCARD;
    parameters.discard = sys::ublk_param_discard {
        discard_granularity: 4096,
        max_discard_sectors: 1 << 22,
        max_write_zeroes_sectors: 1 << 22,
        max_discard_segments: 1,
        ..Default::default()
    };
}

type Running = JoinHandle<io::Result<()>>;

fn join(thread: Running) -> io::Result<()> {
    thread.join().map_err(|_| io::Error::other("a ublk thread panicked"))?
}

struct UblkExport {
    path: PathBuf,
    lost_write: Arc<AtomicBool>,
    running: Mutex<Option<(Stop, Running)>>,
}

impl Export for UblkExport {
    fn path(&self) -> &Path {
        &self.path
    }

    fn flush(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()?;
        // The kernel reports a failed write-back only once, possibly to the VMM, so check our own flag too.
        if self.lost_write.load(Ordering::Acquire) {
            Err(io::Error::other("a write that the guest believes done has failed"))
        } else {
            Ok(())
        }
    }

    fn close(&self) -> io::Result<()> {
        let running = self.running.lock().expect("not poisoned").take();
        running.map_or(Ok(()), |(stop, thread)| {
            drop(stop);
            join(thread)
        })
    }
}
