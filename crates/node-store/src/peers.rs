//! The other nodes from whose caches layers can be read.

use async_trait::async_trait;
use overlaybd_lite::LayerId;
use serde::{Deserialize, Serialize};
use snapshot_repo::Manifest;

/// One layer of a snapshot, as the nodes of a cluster describe it to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// A hash of the layer's id, which is the same on every node.
    pub key: u64,
    /// The layer's size in bytes, or 0 if it is not known.
    pub size: u64,
}

impl Layer {
    /// The [key](Self::key) of the layer with this id.
    pub fn key_of(id: LayerId) -> u64 {
        xxhash_rust::xxh3::xxh3_64(id.file_name().as_bytes())
    }

    /// Describes each layer of `snapshot`, except those in a registry. `size_of` gives a file's size by its name.
    pub fn all_of(snapshot: &Manifest, size_of: impl Fn(&str) -> Option<u64>) -> Vec<Self> {
        let describe = |id: LayerId| Self {
            key: Self::key_of(id),
            size: size_of(&id.file_name()).unwrap_or(0),
        };
        snapshot.layers().map(describe).collect()
    }
}

/// Finds the nodes that may have a layer in their cache.
#[async_trait]
pub trait PeerLocator: Send + Sync {
    /// Returns, for each of `layers` in order, the addresses of some other nodes that may have it. The outer list may
    /// be shorter than `layers`, or empty, if nothing is known about the remaining layers.
    async fn peers(&self, layers: &[Layer]) -> Vec<Vec<String>>;
}

/// A locator that finds no peers, for a node that reads only from the repository.
pub struct NoPeers;

#[async_trait]
impl PeerLocator for NoPeers {
    async fn peers(&self, _: &[Layer]) -> Vec<Vec<String>> {
        Vec::new()
    }
}
