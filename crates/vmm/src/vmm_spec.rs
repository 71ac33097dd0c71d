//! What a VMM's process is given before it knows its VM.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use crate::Cgroup;

/// The environment in which a VMM process runs: its folder, network, user and cgroup.
#[derive(Debug)]
#[non_exhaustive]
pub struct VmmSpec {
    /// The absolute path of a folder for this VMM alone. The guest's console is written to `console.log`
    /// there.
    pub dir: PathBuf,
    /// The network namespace to run in.
    pub network: OwnedFd,
    /// The name of the tap device in that namespace.
    pub tap: String,
    /// The guest's hardware address.
    pub mac: [u8; 6],
    /// The user and group id to run under.
    pub uid: u32,
    /// The cgroup to run in.
    pub cgroup: Option<Cgroup>,
}

impl VmmSpec {
    /// A spec with no cgroup.
    pub fn new(dir: PathBuf, network: OwnedFd, tap: String, mac: [u8; 6], uid: u32) -> Self {
        Self { dir, network, tap, mac, uid, cgroup: None }
    }

    /// The guest's hardware address in the colon-separated form that engines take.
    pub fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }
}
