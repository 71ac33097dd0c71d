//! The kernel's errors, such as the kills that it makes when memory runs out.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rustix::time::{ClockId, clock_gettime};

use super::now;

/// The mildest level that is kept: `KERN_ERR`.
const ERROR: u32 = 3;

/// The kernel refuses a read that its longest record might not fit.
const MAX_RECORD: usize = 8192;

/// How many records one look takes, so that a flood cannot hold the event loop.
const MAX_BATCH: usize = 2048;

pub(super) struct KernelLog {
    device: File,
    /// When there was last nothing left to read.
    emptied: Duration,
}

impl KernelLog {
    /// Starts after all that booting has logged.
    pub(super) fn open() -> io::Result<Self> {
        let device = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        let mut log = Self { device, emptied: Duration::ZERO };
        log.skip();
        Ok(log)
    }

    /// Passes over all that has been logged so far.
    pub(super) fn skip(&mut self) {
        let _ = self.device.seek(SeekFrom::End(0));
        self.emptied = now();
    }

    /// The errors since the last look, each with its time since the epoch.
    pub(super) fn errors(&mut self) -> Vec<(Duration, String)> {
        let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let (earliest, now) = (self.emptied, now());
        let (mut record, mut errors) = ([0; MAX_RECORD], Vec::new());
        for _ in 0..MAX_BATCH {
            match self.device.read(&mut record) {
                Ok(len) => errors.extend(parse_error(&record[..len])),
                // Records were overwritten, and the next read gives the oldest that is left.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Err(_) => {
                    self.emptied = now;
                    break;
                }
            }
        }
        // The log's clock only roughly follows the monotonic one.
        let date = |logged| now.saturating_sub(uptime.saturating_sub(logged)).max(earliest);
        errors.into_iter().map(|(logged, text)| (date(logged), text)).collect()
    }
}

/// Reads `priority,sequence,microseconds,flags;text`, in which odd bytes are written `\xNN`.
fn parse_error(record: &[u8]) -> Option<(Duration, String)> {
    let (head, text) = str::from_utf8(record).ok()?.lines().next()?.split_once(';')?;
    let mut head = head.split(',');
    head.next()?.parse().ok().filter(|priority: &u32| priority % 8 <= ERROR)?;
    let logged = Duration::from_micros(head.nth(1)?.parse().ok()?);
    let escaped = text.replace('%', "%25").replace("\\x", "%");
    Some((logged, percent_decode_str(&escaped).decode_utf8_lossy().into_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_are_kept_and_their_escapes_are_undone() {
        let record = b"11,7,1500,-;Killed; 9%41 (\\xc3\\xa9\\x5cx41)\n DEVICE=b254:0\n";
        let expected = (Duration::from_micros(1500), "Killed; 9%41 (é\\x41)".to_owned());
        assert_eq!(parse_error(record), Some(expected));
        assert_eq!(parse_error(b"4,8,1600,-;a warning\n"), None);
    }
}
