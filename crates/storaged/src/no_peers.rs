//! A stub that replaces the `peers` module in builds without the cargo feature `peers`.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use snapshot_repo::{Blob, Cache};

use crate::protocol::PeerSettings;

/// Never constructed, because `join` always fails.
pub(crate) struct Swarm {
    pub(crate) settings: PeerSettings,
}

impl Swarm {
    pub(crate) async fn join(_: PeerSettings, _: Cache) -> io::Result<Arc<Self>> {
        let why = "this storage process was built without the cargo feature `peers`";
        Err(io::Error::new(io::ErrorKind::Unsupported, why))
    }

    pub(crate) async fn leave(&self) {}

    pub(crate) fn address(&self) -> Option<String> {
        None
    }

    pub(crate) fn hint(&self, _: Blob, _: Vec<String>) {}
}

#[async_trait]
impl snapshot_repo::Peers for Swarm {
    async fn read(&self, _: Blob, _: Range<u64>) -> Option<Bytes> {
        None
    }
}
