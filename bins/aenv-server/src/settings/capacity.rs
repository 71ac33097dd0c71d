//! The `[capacity]` and `[pool]` tables of the settings file, which say how much runs at once.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Capacity {
    max_sandboxes: Option<NonZeroU32>,
    max_total_memory_mib: Option<NonZeroU32>,
    min_free_memory_mib: Option<u32>,
    min_free_disk_mib: Option<u32>,
    max_concurrent_starts: Option<NonZeroU16>,
    max_queue_seconds: Option<u32>,
}

impl Capacity {
    pub(super) fn apply_to(&self, config: &mut orchestrator::Capacity) {
        let bytes = |mib: u32| u64::from(mib) << 20;
        config.max_sandboxes = self.max_sandboxes.map(NonZeroU32::get);
        config.max_total_memory = self.max_total_memory_mib.map(|mib| bytes(mib.get()));
        config.min_free_memory = self.min_free_memory_mib.map_or(config.min_free_memory, bytes);
        config.min_free_disk = self.min_free_disk_mib.map_or(config.min_free_disk, bytes);
        config.max_concurrent_starts = self
            .max_concurrent_starts
            .map_or(config.max_concurrent_starts, |count| count.get().into());
        if let Some(seconds) = self.max_queue_seconds {
            config.max_queue_time = Duration::from_secs(seconds.into());
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Pool {
    spares_per_template: Option<u16>,
    max_spares: Option<u16>,
    standby_vmms: Option<u16>,
    max_lingering: Option<u16>,
}

impl Pool {
    pub(super) fn apply_to(&self, config: &mut orchestrator::PoolConfig) {
        config.spares_per_template =
            self.spares_per_template.map_or(config.spares_per_template, usize::from);
        config.max_spares = self.max_spares.map_or(config.max_spares, usize::from);
        config.standby_vmms = self.standby_vmms.map_or(config.standby_vmms, usize::from);
        config.max_lingering = self.max_lingering.map_or(config.max_lingering, usize::from);
    }
}
