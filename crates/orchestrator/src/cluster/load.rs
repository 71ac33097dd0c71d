//! What a node tells those who place sandboxes: how full it is, and what it has.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use overlaybd_lite::LayerId;
use serde::{Deserialize, Serialize};
use snapshot_repo::{Manifest, Provenance};
use tokio::time::timeout;
use vmm::Machine;

use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::{base, limits, names, room};

/// The repository is there if the peers are not, so a start does not wait longer to learn of them.
const PEERS_LIMIT: Duration = Duration::from_secs(1);

/// How full a node is. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    /// Its sandboxes that run, are idle or are starting.
    pub running: u32,
    /// Its others.
    pub paused: u32,
    /// The most that may run.
    pub max_running: Option<u32>,
    /// The memory that those have been promised.
    pub promised_memory: u64,
    /// The most that they may be.
    pub max_promised_memory: Option<u64>,
    /// The host's memory.
    pub memory: u64,
    /// How much more of it may be used before the node refuses sandboxes.
    pub free_memory: u64,
    /// The host's CPUs.
    pub cpus: u32,
    /// The share of them that was busy lately, from 0 to 1.
    pub busy: f32,
    /// Whether it is ready, is not draining, and has memory and disk to spare.
    pub has_room: bool,
}

/// One layer of a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// Stands for it on every node.
    pub key: u64,
    /// Its size in bytes.
    pub size: u64,
}

/// What a sandbox asks of a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Need {
    /// Its size, if it is to run.
    pub machine: Option<Machine>,
    /// Where its memory was captured, if that is to be restored.
    pub provenance: Option<Provenance>,
    /// What it reads.
    pub layers: Vec<Layer>,
}

fn key_of(layer: LayerId) -> u64 {
    xxhash_rust::xxh3::xxh3_64(layer.file_name().as_bytes())
}

impl Need {
    /// Of a snapshot that is on this node.
    pub(crate) fn of(node: &Node, snapshot: &Manifest) -> Self {
        Self::sized_by(snapshot, |file| node.store.staging.size(file).ok())
    }

    fn sized_by(snapshot: &Manifest, size: impl Fn(&str) -> Option<u64>) -> Self {
        let layer =
            |id: LayerId| Layer { key: key_of(id), size: size(&id.file_name()).unwrap_or(0) };
        Self {
            machine: Some(snapshot.machine),
            provenance: snapshot.has_memory().then(|| snapshot.provenance.clone()),
            layers: snapshot.layers().map(layer).collect(),
        }
    }
}

/// Looks a template up, without bringing it here.
pub(crate) async fn need_of(node: &Arc<Node>, template: &str) -> Result<Need> {
    for name in names::meanings(template) {
        // Every node has one that suits it.
        if name == base::name() {
            return Ok(Need { machine: Some(node.config.base), ..Need::default() });
        }
        if let Some(named) = node.repository().await?.resolve(&name).await? {
            let size = |file: &str| named.snapshot.files.get(file).map(|blob| blob.size());
            return Ok(Need::sized_by(&named.snapshot.manifest, size));
        }
    }
    Err(Error::NoSuchTemplate(template.to_owned()))
}

pub(crate) fn load(node: &Node, is_ready: bool) -> Load {
    let (capacity, (running, promised_memory)) = (&node.config.capacity, node.seats.total());
    let is_paused = |it: &&crate::handle::Handle| {
        it.view.borrow().sandbox.lifecycle.apparent_state() == crate::State::Paused
    };
    let paused = node.sandboxes().values().filter(is_paused).count();
    let (memory, free) = (limits::host_size().memory_bytes(), room::free_memory(node));
    let cpus = crate::limits::host_cpus();
    Load {
        running,
        paused: paused.try_into().unwrap_or(u32::MAX),
        max_running: capacity.max_sandboxes,
        promised_memory,
        max_promised_memory: capacity.max_total_memory,
        memory,
        free_memory: free.min(memory).saturating_sub(capacity.min_free_memory),
        cpus: cpus.try_into().unwrap_or(u32::MAX),
        busy: node.cpu_meter.busy(),
        has_room: is_ready
            && node.check_not_draining().is_ok()
            && free >= capacity.min_free_memory
            && room::free_disk(node) >= capacity.min_free_disk,
    }
}

/// The keys of the layers of the templates that were used here lately.
pub(crate) fn layers(node: &Node) -> BTreeSet<u64> {
    let snapshots = node.recent.snapshots().into_iter().chain(node.base.get().cloned().flatten());
    snapshots.flat_map(|it| Vec::from_iter(it.layers().map(key_of))).collect()
}

/// Tells the storage process which other nodes may have a snapshot's layers. No failure matters.
pub(crate) async fn point_to_peers(node: &Node, snapshot: &Manifest) {
    let Some(cluster) = node.cluster().filter(|_| node.config.peers.is_some()) else { return };
    let point = async {
        let peers = cluster.peers(&Need::of(node, snapshot).layers).await?;
        Ok(node.storage.point_to_peers(snapshot.layers().zip(peers).collect()).await?)
    };
    warn_if_failed("find peers", timeout(PEERS_LIMIT, point).await.unwrap_or(Ok(())));
}
