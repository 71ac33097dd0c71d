//! A summary of every name, kept in memory so that a list reads only the documents that have changed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::ObjectMeta;
use object_store::path::Path;
use tokio::sync::Mutex;
use tokio::time::Instant;
use vmm::Machine;

use crate::error::{Error, Result};
use crate::layout::NAMES;
use crate::objects::FAN_OUT;
use crate::{Manifest, Named, Repository, SnapshotId, Tag};

/// How long a listing of the repository may be reused for the later pages of a paginated list.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// The longest time between a name's `created_at` and its appearance in the repository, including clock skew
/// between nodes.
const SETTLED_AFTER: Duration = Duration::from_secs(5);

/// What a list shows of one name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The name, with when and from what it was made.
    pub tag: Tag,
    /// The id of the snapshot that has this name.
    pub snapshot: SnapshotId,
    /// The snapshot's vCPU count and memory size.
    pub machine: Machine,
    /// The size of the snapshot's disk in bytes.
    pub disk_size: u64,
    /// The version of envd in the snapshot's guest.
    pub envd_version: String,
    /// The revision of that envd.
    pub envd_revision: u32,
}

impl Summary {
    /// Summarises the name `tag` and the snapshot that it refers to.
    pub fn new(tag: Tag, manifest: &Manifest) -> Self {
        let Manifest { id, machine, disk_size, .. } = *manifest;
        let envd_version = manifest.guest.envd_version.clone();
        Self {
            tag,
            snapshot: id,
            machine,
            disk_size,
            envd_version,
            envd_revision: manifest.guest.envd_revision,
        }
    }

    /// The sort key for lists: the creation time, and then the name to break ties.
    pub fn place(&self) -> (Timestamp, String) {
        (self.tag.created_at, self.tag.name.to_string())
    }
}

/// The names in one repository. Concurrent calls to [`list`](Self::list) share one listing of the repository.
#[derive(Default)]
pub struct Catalog {
    state: Mutex<State>,
    is_outdated: AtomicBool,
}

#[derive(Default)]
struct State {
    /// When the last listing began.
    listed: Option<(Instant, Timestamp)>,
    /// Each name document's metadata at the last listing, and its summary. That is `None` if the document is
    /// malformed or too new.
    documents: HashMap<Path, (ObjectMeta, Option<Arc<Summary>>)>,
    newest_first: Arc<[Arc<Summary>]>,
}

impl Catalog {
    /// Notes that this process has changed a name. The next list, even a later page, lists the repository
    /// again.
    pub fn outdate(&self) {
        self.is_outdated.store(true, Ordering::SeqCst);
    }

    /// Returns every name, newest first. A document that is malformed or too new is logged and left out.
    ///
    /// A caller that needs only the names created `before` some time, as for a later page, may get a listing
    /// that is a few seconds old.
    pub async fn list(
        &self,
        repository: &Repository,
        before: Option<Timestamp>,
    ) -> Result<Arc<[Arc<Summary>]>> {
        let asked = Instant::now();
        let mut state = self.state.lock().await;
        let will_do = |(instant, time): (Instant, Timestamp)| {
            let has_them_all = before.is_some_and(|before| before < time - SETTLED_AFTER);
            instant >= asked || has_them_all && instant.elapsed() < FRESH_FOR
        };
        if self.is_outdated.swap(false, Ordering::SeqCst) || !state.listed.is_some_and(will_do) {
            state.refresh(repository).await?;
        }
        Ok(Arc::clone(&state.newest_first))
    }
}

impl State {
    async fn refresh(&mut self, repository: &Repository) -> Result<()> {
        self.listed = None;
        let began = (Instant::now(), Timestamp::now());
        let found = repository.objects.list_documents(NAMES).await?;
        let known = &self.documents;
        let entries = stream::iter(found).map(|meta| async move {
            let summary = match known.get(&meta.location) {
                Some((seen, summary)) if *seen == meta => summary.clone(),
                _ => summarize(repository, &meta.location).await?,
            };
            Ok::<_, Error>((meta.location.clone(), (meta, summary)))
        });
        self.documents = entries.buffer_unordered(FAN_OUT).try_collect().await?;
        let mut all = Vec::from_iter(self.documents.values().filter_map(|(_, it)| it.clone()));
        all.sort_by_cached_key(|summary| Reverse(summary.place()));
        self.newest_first = all.into();
        self.listed = Some(began);
        Ok(())
    }
}

async fn summarize(repository: &Repository, path: &Path) -> Result<Option<Arc<Summary>>> {
    match repository.objects.read::<Named>(path).await {
        Err(error @ (Error::Malformed { .. } | Error::TooNew { .. })) => {
            tracing::warn!("{error}");
            Ok(None)
        }
        named => Ok(named?.map(|it| Summary::new(it.tag, &it.snapshot.manifest).into())),
    }
}
