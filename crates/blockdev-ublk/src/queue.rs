//! Serves the requests of one ublk queue from a [`Device`].

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use blockdev::Device;
use libublk::io::{BufDescList, UblkDev, UblkQueue};
use libublk::{BufDesc, UblkIORes, sys};
use rustix::io::Errno;

use crate::cache::Meter;
use crate::unscanned;

#[derive(Clone)]
pub(crate) struct Served {
    pub(crate) device: Arc<dyn Device>,
    /// Set permanently once a write has failed. The page cache had already accepted that write, so the guest
    /// believes that it succeeded.
    pub(crate) lost_write: Arc<AtomicBool>,
    pub(crate) meter: Meter,
}

impl Served {
    /// Serves the queue's requests, and returns when the device is stopped.
    pub(crate) fn serve(&self, index: u16, device: &UblkDev) {
        let mut buffers = device.alloc_queue_io_bufs();
        let queue = UblkQueue::new(index, device).and_then(|queue| {
            unscanned::forgo_partition_scan()?;
            queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))
        });
        let queue = match queue {
            Ok(queue) => queue,
            Err(error) => {
                // Report the failure to the thread that is waiting to start the device, so that it does not
                // hang.
                device.notify_buffer_registration_complete(true);
                return tracing::error!(%error, "cannot start a ublk queue");
            }
        };
        queue.wait_and_handle_io(|queue, tag, _| {
            let buffer = &mut buffers[usize::from(tag)];
            let request = queue.get_iod(tag);
            let is_write = request.op_flags & 0xff == sys::UBLK_IO_OP_WRITE;
            let result = match self.handle(request, buffer.as_mut_slice()) {
                Ok(length) => length,
                Err(error) => -error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()),
            };
            self.meter.count(result.try_into().unwrap_or(0), is_write);
            let answer = Ok(UblkIORes::Result(result));
            if let Err(error) = queue.complete_io_cmd_unified(tag, BufDesc::Slice(buffer), answer) {
                tracing::error!(%error, "cannot answer a ublk request");
            }
        });
    }

    /// Carries out one request, and returns how many bytes were transferred.
    fn handle(&self, request: &sys::ublksrv_io_desc, buffer: &mut [u8]) -> io::Result<i32> {
        let offset = request.start_sector * 512;
        let length = u64::from(request.nr_sectors) * 512;
        let data = usize::try_from(length).ok().and_then(|length| buffer.get_mut(..length));
        let moved = i32::try_from(length).unwrap_or(0);
        let written = match (request.op_flags & 0xff, data) {
            (sys::UBLK_IO_OP_READ, Some(data)) => {
                return self.device.read_at(data, offset).map(|()| moved);
            }
            (sys::UBLK_IO_OP_WRITE, Some(data)) => {
                self.device.write_patiently(data, offset).map(|()| moved)
            }
            (sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES, _) => {
                self.device.discard(offset, length).map(|()| 0)
            }
            (sys::UBLK_IO_OP_FLUSH, _) => Ok(0),
            _ => return Err(Errno::INVAL.into()),
        };
        written.inspect_err(|_| self.lost_write.store(true, Ordering::Release))
    }
}
