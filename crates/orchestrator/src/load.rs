//! What a node tells the schedulers, which place sandboxes: how full it is, and which layers it has.

use std::collections::BTreeSet;

use node_store::{Layer, Names};
use sandbox_model::State;
use serde::{Deserialize, Serialize};
use template_builder::{BaseTemplate, base_name, meanings};
use vm_runtime::{host_cpus, host_size};

use crate::admission::Admission;
use crate::cluster::Need;
use crate::error::Result;
use crate::registry::Registry;

/// How full a node is. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    /// How many of its sandboxes run, are idle or are starting.
    pub running: u32,
    /// How many are paused.
    pub paused: u32,
    /// The most that may run.
    pub max_running: Option<u32>,
    /// The sum of the running sandboxes' memory sizes.
    pub promised_memory: u64,
    /// The limit on that sum.
    pub max_promised_memory: Option<u64>,
    /// The host's memory.
    pub memory: u64,
    /// How much more of the host's memory may be used before the node refuses sandboxes.
    pub free_memory: u64,
    /// The number of the host's CPUs.
    pub cpus: u32,
    /// The share of the CPUs that was busy since the previous measurement, from 0 to 1.
    pub busy: f32,
    /// Whether the node is ready, is not draining, and has memory and disk to spare.
    pub has_room: bool,
}

impl Load {
    pub(crate) fn measure(admission: &Admission, registry: &Registry, is_ready: bool) -> Self {
        let Admission { capacity, reservations, resources, .. } = admission;
        let reserved = reservations.total();
        let paused = registry.count(|sandbox| sandbox.lifecycle.apparent_state() == State::Paused);
        let memory = host_size().memory_bytes();
        let free_memory = resources.free_memory();
        Self {
            running: reserved.sandboxes,
            paused: paused.try_into().unwrap_or(u32::MAX),
            max_running: capacity.max_sandboxes,
            promised_memory: reserved.memory,
            max_promised_memory: capacity.max_total_memory,
            memory,
            free_memory: free_memory.min(memory).saturating_sub(capacity.min_free_memory),
            cpus: host_cpus().try_into().unwrap_or(u32::MAX),
            busy: resources.cpu_load(),
            has_room: is_ready
                && !admission.is_draining()
                && free_memory >= capacity.min_free_memory
                && resources.free_disk() >= capacity.min_free_disk,
        }
    }
}

/// Says what a sandbox of `template` would need of a node, without importing the template.
pub(crate) async fn need_of_template(
    template: &str,
    names: &Names,
    base: &BaseTemplate,
) -> Result<Need> {
    for name in meanings(template) {
        // Every node has a `base` that suits it.
        if name == base_name() {
            return Ok(Need { machine: Some(base.machine()), ..Need::default() });
        }
        if let Some(named) = names.look_up(&name).await? {
            let snapshot = &named.snapshot;
            let layers = Layer::all_of(&snapshot.manifest, |file| {
                snapshot.files.get(file).map(|blob| blob.size())
            });
            return Ok(Need::to_run(&snapshot.manifest, layers));
        }
    }
    Err(template_builder::Error::NoSuchTemplate(template.to_owned()).into())
}

/// The [keys](Layer::key) of the layers of the templates that were used here lately.
pub(crate) fn recent_layers(names: &Names, base: &BaseTemplate) -> BTreeSet<u64> {
    let snapshots = names.recently_used().into_iter().chain(base.get_if_ready());
    snapshots.flat_map(|snapshot| Vec::from_iter(snapshot.layers().map(Layer::key_of))).collect()
}
