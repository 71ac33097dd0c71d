//! Reads errors from the kernel's log, such as the messages about OOM kills.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rustix::time::{ClockId, clock_gettime};

use super::now;

/// The least severe level that is kept: `KERN_ERR`.
const ERROR: u32 = 3;

/// The size of the read buffer. It must hold the longest record, because the kernel refuses a read whose
/// buffer is too small.
const MAX_RECORD: usize = 8192;

/// The maximum number of records that one call reads, so that a flood of messages cannot block the event
/// loop.
const MAX_BATCH: usize = 2048;

pub(super) struct KernelLog {
    device: File,
    /// The last time at which there was no record left to read.
    emptied: Duration,
}

impl KernelLog {
    /// Opens the log, and skips the messages from booting.
    pub(super) fn open() -> io::Result<Self> {
        let device = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        let mut log = Self { device, emptied: Duration::ZERO };
        log.skip();
        Ok(log)
    }

    /// Skips everything that has been logged so far.
    pub(super) fn skip(&mut self) {
        let _ = self.device.seek(SeekFrom::End(0));
        self.emptied = now();
    }

    /// Returns the errors that were logged since the last call, each with its time since the Unix epoch. One
    /// call reads at most `MAX_BATCH` records, and leaves the rest for the next.
    pub(super) fn errors(&mut self) -> Vec<(Duration, String)> {
        let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let earliest = self.emptied;
        let now = now();
        let mut record = [0; MAX_RECORD];
        let mut errors = Vec::new();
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
        // The log's clock only roughly follows the monotonic clock. So never date a record before the last
        // time at which the log was empty.
        let date = |logged| now.saturating_sub(uptime.saturating_sub(logged)).max(earliest);
        errors.into_iter().map(|(logged, text)| (date(logged), text)).collect()
    }
}

/// Parses a record of the form `priority,sequence,microseconds,flags;text`, where unprintable bytes are
/// escaped as `\xNN`. Returns `None` unless the record is an error.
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
