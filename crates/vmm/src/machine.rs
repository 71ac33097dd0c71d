//! A VM's size, which engines, cgroups and snapshots all need.

use serde::{Deserialize, Serialize};

/// The size of a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Machine {
    /// The number of vCPUs.
    pub cpus: u32,
    /// Guest memory, in MiB.
    pub memory_mib: u32,
}

impl Machine {
    /// A machine with `cpus` vCPUs and `memory_mib` MiB of memory.
    pub const fn new(cpus: u32, memory_mib: u32) -> Self {
        Self { cpus, memory_mib }
    }

    /// Guest memory, in bytes.
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}
