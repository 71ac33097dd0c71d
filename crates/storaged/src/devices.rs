//! Layer stacks as [`Device`]s. Each records the ranges read first, the reads in flight and its last error.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blockdev::Device;
use overlaybd_lite::{Disk, Stack};

use crate::protocol::{Fault, Stalls};
use crate::room::Waiters;
use crate::touched::Touched;

/// A read that takes longer than this counts as stalled. No local disk is that slow.
const STALL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct History {
    pub(crate) touched: Touched,
    fault: Mutex<Option<Fault>>,
    /// When each read that is under way began.
    reading: Mutex<Vec<Instant>>,
    waiters: Waiters,
}

impl History {
    pub(crate) fn fault(&self) -> Option<Fault> {
        self.fault.lock().expect("not poisoned").clone()
    }

    pub(crate) fn stalls(&self) -> Stalls {
        let read = self.reading.lock().expect("not poisoned").iter().any(|it| it.elapsed() > STALL);
        Stalls {
            read,
            write: self.waiters.are_stuck(),
            has_lacked_room: self.waiters.have_waited(),
        }
    }

    pub(crate) fn abandon(&self) {
        self.waiters.abandon();
    }

    fn read(
        &self,
        buffer: &mut [u8],
        offset: u64,
        read: impl FnOnce(&mut [u8]) -> overlaybd_lite::Result<()>,
    ) -> io::Result<()> {
        self.touched.add(offset, buffer.len());
        let start = Instant::now();
        self.reading.lock().expect("not poisoned").push(start);
        let outcome = read(buffer);
        let mut reading = self.reading.lock().expect("not poisoned");
        if let Some(place) = reading.iter().position(|other| *other == start) {
            reading.swap_remove(place);
        }
        outcome.map_err(|error| self.report(&error))
    }

    /// Logs `error`, records it for later queries, and converts it to the errno that the guest
    /// gets.
    fn report(&self, error: &overlaybd_lite::Error) -> io::Error {
        let fault = Fault::of(error);
        tracing::error!(error = fault.message, "a guest's I/O failed");
        *self.fault.lock().expect("not poisoned") = Some(fault);
        io::Error::from_raw_os_error(error.raw_os_error())
    }
}

pub(crate) struct DiskDevice(pub(crate) Disk, pub(crate) Arc<History>);

impl Device for DiskDevice {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.read(buffer, offset, |buffer| self.0.read_at(buffer, offset))
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_at(data, offset).map_err(|error| {
            match io::Error::from_raw_os_error(error.raw_os_error()) {
                full if full.kind() == io::ErrorKind::StorageFull => full,
                _ => self.1.report(&error),
            }
        })
    }

    fn write_patiently(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.1.waiters.retry_while_full(|| self.write_at(data, offset))
    }

    fn discard(&self, offset: u64, length: u64) -> io::Result<()> {
        self.0.discard(offset, length).map_err(|error| self.1.report(&error))
    }
}

pub(crate) struct MemoryDevice(pub(crate) Arc<Stack>, pub(crate) Arc<History>);

impl Device for MemoryDevice {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.read(buffer, offset, |buffer| self.0.read_at(buffer, offset))
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn discard(&self, _: u64, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}
