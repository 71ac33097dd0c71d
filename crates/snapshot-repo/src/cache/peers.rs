//! Fetches chunks from other nodes' caches where possible, and only the rest from the repository.
//!
//! Bytes from a peer are not verified here, and neither are bytes from the repository: the reader verifies
//! both. A reader that finds damage [distrusts the peers](Shared::distrust_peers_with) for that blob, so its
//! retry goes straight to the repository.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::chunk_store::Key;
use super::{CHUNK, Cache, Object, Origin, Shared, chunks_of, lock};
use crate::Blob;
use crate::blob::to_usize;
use crate::error::Result;

/// Other nodes that cache the same repository.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Asks the peers for a range of a blob's object, which they serve with [`Cache::share`]. Returns `None`
    /// if no peer has it or answers in a short time.
    async fn read(&self, blob: Blob, range: Range<u64>) -> Option<Bytes>;
}

impl Cache {
    /// Makes the cache ask `peers` before the repository. `None` turns that off.
    pub fn use_peers(&self, peers: Option<Arc<dyn Peers>>) {
        *lock(&self.0.peers) = peers;
    }

    /// Answers a peer's [request](Peers::read) for a range within one chunk. Returns `None` if the chunk is
    /// not cached or the range is not within one chunk. It never fetches anything.
    pub fn share(&self, blob: Blob, range: Range<u64>) -> Option<Vec<u8>> {
        let chunks = chunks_of(&range);
        if chunks.end != chunks.start + 1 || range.end > blob.table().end {
            return None;
        }
        let mut bytes = vec![0; to_usize(range.end - range.start)];
        let key = Key(blob.sha256, chunks.start);
        self.0.chunk_store.read(key, range.start % CHUNK, &mut bytes, false).then_some(bytes)
    }
}

impl Shared {
    pub(super) fn distrust_peers_with(&self, blob: Blob) {
        if lock(&self.peers).is_some() {
            lock(&self.distrusted).insert(blob);
        }
    }

    /// Fetches `range` from peers as far as they have it, and the rest from the origin. `range` must start at
    /// a chunk boundary.
    pub(super) async fn fetch_via_peers(
        &self,
        object: &Object,
        range: Range<u64>,
    ) -> Result<Bytes> {
        let peers = lock(&self.peers).clone();
        let (peers, blob) = match (peers, &object.origin) {
            (Some(peers), Origin::Repository(blob)) if !lock(&self.distrusted).contains(blob) => {
                (peers, *blob)
            }
            _ => return self.fetch(object, range).await,
        };
        let mut asked = Vec::new();
        let mut runs = Vec::<(Range<u64>, Option<Bytes>)>::new();
        for chunk in chunks_of(&range) {
            asked.push(chunk * CHUNK..range.end.min((chunk + 1) * CHUNK));
        }
        let answers = Vec::from_iter(asked.iter().map(|part| peers.read(blob, part.clone())));
        for (part, found) in asked.iter().cloned().zip(join_all(answers).await) {
            match (found.filter(|it| it.len() as u64 == part.end - part.start), runs.last_mut()) {
                (None, Some((gap, None))) => gap.end = part.end,
                (found, _) => runs.push((part, found)),
            }
        }
        let filled = Vec::from_iter(runs.into_iter().map(|(part, found)| async move {
            match found {
                Some(bytes) => Ok(bytes),
                None => self.fetch(object, part).await,
            }
        }));
        Ok(try_join_all(filled).await?.concat().into())
    }
}
