//! Reads files from a folder that a VMM owns. A compromised VMM could put a link, a FIFO or a huge file
//! there. So only regular files are opened, and the device state has a limit on its size.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags};

const MAX_DEVICE_STATE: u64 = 16 << 20;

/// Opens `name` in `jail`, and fails unless it is a regular file. Symbolic links are not followed.
pub fn open_jailed(jail: impl AsFd, name: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(jail, name, flags, Mode::empty())?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other(format!("{name} is not a regular file")))
    }
}

/// Reads a VM's device state from a regular file in `jail`. Fails if the file is too large to be a device
/// state.
pub fn read_device_state(jail: impl AsFd, name: &str) -> io::Result<Vec<u8>> {
    let mut state = Vec::new();
    open_jailed(jail, name)?.take(MAX_DEVICE_STATE + 1).read_to_end(&mut state)?;
    if state.len() as u64 <= MAX_DEVICE_STATE {
        Ok(state)
    } else {
        Err(io::ErrorKind::FileTooLarge.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_and_an_endless_state_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let jail = File::open(dir.path()).unwrap();
        let state = dir.path().join("state");
        std::fs::write(&state, "fine").unwrap();
        std::os::unix::fs::symlink(&state, dir.path().join("link")).unwrap();
        assert_eq!(read_device_state(&jail, "state").unwrap(), b"fine");
        assert!(read_device_state(&jail, "link").is_err());

        File::create(&state).unwrap().set_len(1 << 40).unwrap();
        assert_eq!(
            read_device_state(&jail, "state").unwrap_err().kind(),
            io::ErrorKind::FileTooLarge
        );
    }
}
