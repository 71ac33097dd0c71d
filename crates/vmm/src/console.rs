//! A VM's two output files: the guest's console, whose content is untrusted, and the VMM's own log.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};

use crate::{Context, Error};

pub(crate) const FILE: &str = "console.log";
/// The file in a VM's folder that gets the VMM's standard error, and whatever else the VMM logs.
pub const VMM_LOG: &str = "vmm.log";
const KEPT: u64 = 1 << 20;
const QUOTED: u64 = 4096;

pub(crate) fn create(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path)
}

/// The end of the guest's console in `dir`, followed by the end of the VMM's log without its routine lines. A
/// file that cannot be read counts as empty.
pub fn last_output(dir: &Path) -> String {
    let console = tail(&dir.join(FILE));
    let log = tail(&dir.join(VMM_LOG));
    let complaints = log.lines().filter(|line| !is_routine(line));
    Vec::from_iter(console.lines().chain(complaints)).join("\n")
}

/// Whether a log line is routine: QEMU's trace of its run states, or a Firecracker message at the info level.
fn is_routine(line: &str) -> bool {
    line.contains("runstate_set ") || line.contains(":INFO]")
}

pub(crate) fn tail(path: &Path) -> String {
    let read = || {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(QUOTED)))?;
        let mut bytes = Vec::new();
        file.take(QUOTED).read_to_end(&mut bytes)?;
        io::Result::Ok(bytes)
    };
    let mut text = String::from_utf8_lossy(&read().unwrap_or_default()).trim().to_owned();
    // Remove control characters, so that the guest cannot send escape sequences to a terminal.
    text.retain(|c| c == '\n' || !c.is_control());
    text
}

/// Frees all but the last MiB of the console and of the VMM's log in `dir`, for each that has grown past 2
/// MiB.
pub fn trim_console(dir: &Path) -> Result<(), Error> {
    let trim = |name| {
        let file = File::options().write(true).open(dir.join(name))?;
        let metadata = file.metadata()?;
        if metadata.blocks() * 512 > 2 * KEPT {
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(file, mode, 0, metadata.len().saturating_sub(KEPT))?;
        }
        io::Result::Ok(())
    };
    match [FILE, VMM_LOG].into_iter().try_for_each(trim) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.cannot(format!("trim the console in {}", dir.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_flooded_console_shrinks_to_its_end_and_goes_on() {
        let dir = tempfile::tempdir().unwrap();
        let mut console = create(&dir.path().join(FILE)).unwrap();
        console.write_all(&vec![b' '; 8 << 20]).unwrap();
        console.write_all(b"before \x1b").unwrap();
        trim_console(dir.path()).unwrap();
        console.write_all(b"after").unwrap();

        assert!(console.metadata().unwrap().blocks() * 512 < 2 * KEPT);
        assert_eq!(last_output(dir.path()), "before after");
    }
}
