//! Commits each paused sandbox in the background, with its record, so that it outlasts this node.
//!
//! Every change to a paused sandbox's record gives it the next epoch. The repository keeps the last
//! one that was committed, also while the sandbox runs again, until the sandbox ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use snapshot_repo::Paused;
use tokio::time::{sleep, timeout};

use crate::cluster::claims;
use crate::database::Epochs;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::lifecycle::State;
use crate::log::{self, LogEntry};
use crate::node::Node;
use crate::sandbox::Record;
use crate::store::{Snapshot, Stage};

const RETRY: Duration = Duration::from_secs(5);

/// What the repository has of a sandbox, besides its snapshot. It is a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Published {
    #[serde(flatten)]
    pub(crate) record: Record,
    /// Only in a cluster, where another node may go on with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) log: Vec<LogEntry>,
}

impl Published {
    pub(crate) fn read(paused: &Paused) -> Result<Self> {
        Self::deserialize(&paused.record).map_err(|error| Error::Io {
            action: format!("read the record of sandbox {} in the repository", paused.sandbox),
            source: error.into(),
        })
    }
}

/// Keeps the repository up to date with one sandbox, to its end.
pub(crate) async fn follow(node: Arc<Node>, mut sandbox: Handle) {
    let (id, mut failing) = (sandbox.view().sandbox.id, false);
    loop {
        sandbox.view.mark_unchanged();
        let view = sandbox.view();
        // An idle one would be uploaded between any two of its commands.
        let is_paused = view.sandbox.lifecycle.apparent_state() == State::Paused;
        let is_due = is_paused && view.sandbox.stage != Stage::Committed;
        let delay = async {
            match is_due {
                true => drop(timeout(node.config.commit_delay, node.stopping.cancelled()).await),
                false => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            changed = sandbox.view.changed() => if changed.is_ok() { continue } else { break },
            () = delay => {}
        }
        let outcome = publish(&node, &id).await;
        if let Ok(Some(epoch)) = outcome {
            sandbox.published.store(epoch, Ordering::Relaxed);
        }
        if let Err(error) = &outcome {
            if !failing {
                let entry = LogEntry::lifecycle("cannot be committed yet")
                    .with("error", error.with_causes());
                log::note(&node, &id, entry.warning()).await;
            }
            sleep(RETRY).await;
        }
        failing = outcome.is_err();
    }
    if !node.closing.is_cancelled() {
        withdraw(node, id).await;
    }
}

/// Commits a sandbox if it is paused, and gives the epoch that the repository then has.
pub(crate) async fn publish(node: &Arc<Node>, id: &str) -> Result<Option<u64>> {
    let _only_one = node.commits.lock(id).await;
    let _turn = node.uploads.acquire().await.expect("it is never closed");
    let owned = id.to_owned();
    let Some((published, head)) = node.blocking(move |node| look_up(node, &owned)).await? else {
        return Ok(None);
    };
    let epoch = published.record.epoch;
    if node.store.database(|db| db.epochs(id))?.is_none_or(|it| it.finished != epoch) {
        commit(node, &published, &head).await?;
    }
    Ok(Some(epoch))
}

fn look_up(node: &Node, id: &str) -> Result<Option<(Published, Snapshot)>> {
    let record = node.store.database(|db| db.sandbox(id))?.filter(Record::is_publishable);
    let Some(record) = record else { return Ok(None) };
    let Some(head) = node.store.get(record.head)? else { return Ok(None) };
    let log = node.cluster().map(|_| node.store.database(|db| db.log(id))).transpose()?;
    Ok(Some((Published { record, log: log.unwrap_or_default() }, head)))
}

pub(crate) async fn commit(node: &Arc<Node>, published: &Published, head: &Snapshot) -> Result<()> {
    let (id, epoch) = (&published.record.sandbox.id, published.record.epoch);
    let (repository, staging, owned) =
        (node.patient_repository().await?, &node.store.staging, id.clone());
    let begin = node.blocking(move |node| {
        node.store.database(|db| {
            db.put_epochs(&owned, Epochs { begun: epoch, ..db.epochs(&owned)?.unwrap_or_default() })
        })?;
        node.store.sync_records()
    });
    begin.await?;
    let json = serde_json::to_value(published).map_err(|it| Error::Database(it.into()))?;
    let write = async {
        if node.cluster().is_some() {
            // The upload may take long, so the claim is looked at on both sides of it.
            claims::confirm(node, id).await?;
            staging.commit_files(repository, head).await?;
            claims::confirm(node, id).await?;
        }
        Ok::<_, Error>(staging.commit_paused(repository, head, id, epoch, json).await?)
    };
    node.metrics.step("commit", write).await?;
    repository.forget_paused(id, epoch - 1).await?;

    let (owned, epochs) = (id.clone(), Epochs { begun: epoch, finished: epoch });
    node.blocking(move |node| node.store.database(|db| db.put_epochs(&owned, epochs))).await?;
    Arc::clone(node).offload(head.clone()).await;
    node.untidy.notify_one();
    Ok(())
}

/// Removes from the cluster and the repository a sandbox that has ended.
// Boxed, since settling a claim can start an owner, whose follower calls this.
pub(crate) fn withdraw(node: Arc<Node>, id: String) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        while let Err(error) = try_to_withdraw(&node, &id).await {
            let error = error.with_causes();
            tracing::warn!(sandbox_id = id, error, "cannot withdraw an ended sandbox yet");
            sleep(RETRY).await;
        }
    })
}

async fn try_to_withdraw(node: &Arc<Node>, id: &str) -> Result<()> {
    let owner = claims::settle(node, id, None).await?;
    // It may have been restored since.
    let epochs = node.store.database(|db| match db.sandbox(id)? {
        None if owner.as_ref() != Some(&node.store.node_id) => db.epochs(id),
        _ => Ok(None),
    });
    if let Some(Epochs { begun, .. }) = epochs? {
        // Its next node removes what this one wrote, once it no longer needs that.
        if owner.is_none() {
            node.patient_repository().await?.forget_paused(id, begun).await?;
        }
        node.store.database(|db| db.delete_epochs(id, begun))?;
        node.untidy.notify_one();
    }
    Ok(())
}
