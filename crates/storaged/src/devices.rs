//! Layer stacks as [`Device`]s.

use std::io;
use std::sync::Arc;

use blockdev::Device;
use overlaybd_lite::{Disk, Stack};

use crate::error::with_causes;

pub(crate) struct DiskDevice(pub(crate) Disk);

impl Device for DiskDevice {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_at(buffer, offset).map_err(report)
    }

    fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_at(data, offset).map_err(report)
    }

    fn discard(&self, offset: u64, length: u64) -> io::Result<()> {
        self.0.discard(offset, length).map_err(report)
    }
}

pub(crate) struct MemoryDevice(pub(crate) Arc<Stack>);

impl Device for MemoryDevice {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_at(buffer, offset).map_err(report)
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn discard(&self, _: u64, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}

/// The guest gets only a number, so the file and the cause go to the log.
fn report(error: overlaybd_lite::Error) -> io::Error {
    tracing::error!(error = with_causes(&error), "a guest's I/O failed");
    io::Error::from_raw_os_error(error.raw_os_error())
}
