//! Reads files in a folder that a VMM owns, where nothing need be what its name says.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;

use rustix::fs::{Mode, OFlags};

const MAX_DEVICE_STATE: u64 = 16 << 20;

/// Opens a regular file in `jail`, and nothing that merely has its name.
pub fn open_jailed(jail: impl AsFd, name: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(jail, name, flags, Mode::empty())?);
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other(format!("{name} is not a regular file"))),
    }
}

/// Reads the state of a VM's devices from such a file, if it has a size that this can have.
pub fn read_device_state(jail: impl AsFd, name: &str) -> io::Result<Vec<u8>> {
    let mut state = Vec::new();
    open_jailed(jail, name)?.take(MAX_DEVICE_STATE + 1).read_to_end(&mut state)?;
    match state.len() as u64 <= MAX_DEVICE_STATE {
        true => Ok(state),
        false => Err(io::ErrorKind::FileTooLarge.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_and_an_endless_state_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let (jail, state) = (File::open(dir.path()).unwrap(), dir.path().join("state"));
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
