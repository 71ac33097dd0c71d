//! Records and finds the process that runs in a VM's folder.
//!
//! The pid is recorded with the process's start time, so a later process with the same pid is never mistaken
//! for it.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::console;

pub(crate) const FILE: &str = "process.json";

/// The values that distinguish a process from every other that has had the same pid.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) pid: i32,
    pub(crate) boot_id: String,
    pub(crate) start_ticks: String,
}

impl Identity {
    pub(crate) fn of(pid: i32) -> io::Result<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        // The start time is the twentieth field after the command name. That name may contain any character.
        let ticks = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(19));
        Ok(Self {
            pid,
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned(),
            start_ticks: ticks.ok_or(io::ErrorKind::InvalidData)?.to_owned(),
        })
    }

    pub(crate) fn record(pid: i32, dir: &Path) -> io::Result<()> {
        fs::write(dir.join(FILE), serde_json::to_vec(&Self::of(pid)?)?)
    }

    pub(crate) fn forget(dir: &Path) -> io::Result<()> {
        match fs::remove_file(dir.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// Returns the identity of the process that was started in `dir`. If its parent died before recording it,
    /// this finds the process whose standard output is the console file in `dir`.
    pub(crate) fn started_in(dir: &Path) -> io::Result<Self> {
        match fs::read(dir.join(FILE)).map(|json| serde_json::from_slice(&json)) {
            Ok(Ok(recorded)) => Ok(recorded),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Self::of(writer_of(&dir.join(console::FILE))?),
        }
    }
}

fn writer_of(console: &Path) -> io::Result<i32> {
    let wanted = console.metadata()?;
    let writer = |entry: io::Result<fs::DirEntry>| {
        let pid = entry.ok()?.file_name().to_str()?.parse().ok()?;
        let output = format!("/proc/{pid}/fd/1");
        // Check the link's name before calling `stat`, which could hang on an unrelated process's file.
        fs::read_link(&output).ok().filter(|path| path.ends_with(console::FILE))?;
        let found = fs::metadata(output).ok()?;
        ((found.dev(), found.ino()) == (wanted.dev(), wanted.ino())).then_some(pid)
    };
    fs::read_dir("/proc")?.find_map(writer).ok_or(io::ErrorKind::NotFound.into())
}
