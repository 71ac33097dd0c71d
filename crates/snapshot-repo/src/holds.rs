//! The protocol that keeps garbage collection from deleting a blob that a node uses. It needs no lock and no
//! common clock. A *hold* is an empty object whose path says that one node uses one blob.
//!
//! | A node that is about to rely on a blob | A collection that is about to delete the blob |
//! |---|---|
//! | 1. writes a hold on the blob | 1. writes a notice that the blob is condemned |
//! | 2. waits until the blob is not condemned | 2. reads the holds, then the names and sandboxes |
//! | 3. checks that the blob still exists | 3. deletes the blob, if none of those refers to it |
//!
//! Each side writes before it reads, so at least one sees the other. A node releases a hold only after it has
//! written any name that the hold was for, which is why a collection reads the holds first.
//!
//! A collection may crash, so its notice says how long the notice is valid. The collection deletes nothing in the
//! second half of that time, and nodes stop waiting for the collection once the time is up.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use object_store::path::Path;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::error::Result;
use crate::layout::{CONDEMNED, HOLDS, SANDBOXES};
use crate::{Blob, Paused, Repository};

const POLL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub(crate) struct Condemned {
    pub(crate) id: Uuid,
    pub(crate) seconds: u64,
    pub(crate) blobs: BTreeSet<String>,
}

/// The path of a hold. Its token is never reused, so a delayed delete request cannot release a newer hold.
pub(crate) fn hold_path(node: &str, blob: &Blob, token: Uuid) -> Path {
    format!("{HOLDS}/{node}/{}.{token}", blob.digest()).into()
}

/// The digest and the token in a hold's path.
pub(crate) fn parse_hold(path: &Path) -> Option<(&str, Uuid)> {
    let (digest, token) = path.filename()?.split_once('.')?;
    Some((digest, token.parse().ok()?))
}

impl Repository {
    /// Writes a hold on each of `blobs`, and waits for any collection that has condemned one of them.
    /// Afterwards each blob is either already deleted, or stays until its hold is released.
    pub(crate) async fn hold(&self, node: &str, blobs: &[Blob], token: Uuid) -> Result<()> {
        let paths: Vec<_> = blobs.iter().map(|blob| hold_path(node, blob, token)).collect();
        futures_util::future::try_join_all(
            paths.iter().map(|path| self.objects.put(path, Vec::new())),
        )
        .await?;

        // A collection that starts later sees the holds, so only those seen now are waited for.
        let mut deadlines: Option<HashMap<Uuid, Instant>> = None;
        loop {
            let mut notices: Vec<Condemned> =
                self.objects.read_all(CONDEMNED).await?.into_iter().collect::<Result<_>>()?;
            notices.retain(|it| blobs.iter().any(|blob| it.blobs.contains(&blob.digest())));
            let time = |it: &Condemned| Duration::from_secs(it.seconds.min(24 * 3600));
            let end = |it: &Condemned| (it.id, Instant::now() + time(it));
            let deadlines = deadlines.get_or_insert_with(|| notices.iter().map(end).collect());
            if !notices
                .iter()
                .any(|it| deadlines.get(&it.id).is_some_and(|end| Instant::now() < *end))
            {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    /// The ids of the nodes that have a paused sandbox in the repository, or a hold, which marks a blob as in use.
    pub async fn holders(&self) -> Result<BTreeSet<String>> {
        let (holds, paused) = tokio::try_join!(self.objects.list(HOLDS), self.all_paused())?;
        let holding =
            holds.iter().filter_map(|it| Some(it.location.parts().nth(1)?.as_ref().to_owned()));
        Ok(holding.chain(paused.into_values().map(|it| it.node)).collect())
    }

    /// Releases all of a node's holds, and deletes its paused sandboxes. The node must be gone for good.
    pub async fn forget_node(&self, node: &str) -> Result<()> {
        for paused in self.all_paused().await?.values().filter(|it| it.node == node) {
            self.forget_paused(&paused.sandbox, paused.epoch).await?;
        }
        let mut holds: Vec<_> =
            self.objects.list(HOLDS).await?.into_iter().map(|it| it.location).collect();
        holds.retain(|path| path.parts().nth(1).is_some_and(|holder| holder.as_ref() == node));
        self.objects.delete_all(holds).await
    }

    /// The latest record of each paused sandbox, by the sandbox's id. Fails if any record cannot be read.
    pub async fn all_paused(&self) -> Result<HashMap<String, Paused>> {
        let mut records: Vec<Paused> =
            self.objects.read_all(SANDBOXES).await?.into_iter().collect::<Result<_>>()?;
        records.sort_by_key(|it| it.epoch);
        Ok(records.into_iter().map(|it| (it.sandbox.clone(), it)).collect())
    }
}
