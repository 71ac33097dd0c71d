//! A trial device, which shows that ublk really serves I/O on this host, and not only that its driver
//! answers.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use blockdev::Device;

const FILLING: u8 = 0xae;

struct Filled;

impl Device for Filled {
    fn size(&self) -> u64 {
        1 << 20
    }

    fn read_at(&self, buffer: &mut [u8], _: u64) -> io::Result<()> {
        buffer.fill(FILLING);
        Ok(())
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn discard(&self, _: u64, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}

/// Adds a device, reads from it and removes it.
///
/// On some kernels, such as 6.18.4, adding a device never returns. So call this in a process of its own,
/// and give that a time limit.
pub fn try_device() -> io::Result<()> {
    let export = crate::exporter(0)?.export("trial", Arc::new(Filled))?;
    let path = export.path();
    let mut sector = [0; 512];
    let read = File::open(path).and_then(|device| device.read_exact_at(&mut sector, 0));
    let read = read.map_err(|error| io::Error::other(format!("{}: {error}", path.display())));
    export.close().and(read)?;
    if sector != [FILLING; 512] {
        return Err(io::Error::other("a trial device gave other bytes than it holds"));
    }
    Ok(())
}
