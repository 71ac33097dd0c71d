//! Commits each paused sandbox in the background, with its record, so that it outlasts this node.
//!
//! Every change to a paused sandbox's record gives it the next epoch. The repository keeps the last
//! one that was committed, also while the sandbox runs again, until the sandbox ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::database::Epochs;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::lifecycle::State;
use crate::log::{self, LogEntry};
use crate::node::Node;
use crate::sandbox::Record;
use crate::store::{Snapshot, Stage};

const RETRY: Duration = Duration::from_secs(5);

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
        let outcome = publish(&node, &id, &sandbox).await;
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

async fn publish(node: &Arc<Node>, id: &str, sandbox: &Handle) -> Result<()> {
    let _turn = node.uploads.acquire().await.expect("it is never closed");
    let (repository, owned) = (node.patient_repository().await?, id.to_owned());
    let Some((record, head)) = node.blocking(move |node| begin(node, &owned)).await? else {
        return Ok(());
    };
    let (epoch, json) =
        (record.epoch, serde_json::to_value(&record).map_err(|it| Error::Database(it.into()))?);
    node.metrics
        .step("commit", node.store.staging.commit_paused(repository, &head, id, epoch, json))
        .await?;
    repository.forget_paused(id, epoch - 1).await?;

    let (owned, epochs) = (id.to_owned(), Epochs { begun: epoch, finished: epoch });
    node.blocking(move |node| node.store.database(|db| db.put_epochs(&owned, epochs))).await?;
    Arc::clone(node).offload(head).await;
    sandbox.published.store(epoch, Ordering::Relaxed);
    node.untidy.notify_one();
    Ok(())
}

/// Notes for good that a sandbox is about to be in the repository, if it is still paused.
fn begin(node: &Node, id: &str) -> Result<Option<(Record, Snapshot)>> {
    let record = node.store.database(|db| db.sandbox(id))?.filter(|it| it.placement.is_none());
    let Some(record) = record else { return Ok(None) };
    let Some(head) = node.store.get(record.head)? else { return Ok(None) };
    node.store.database(|db| {
        db.put_epochs(id, Epochs { begun: record.epoch, ..db.epochs(id)?.unwrap_or_default() })
    })?;
    node.store.sync_records().map(|()| Some((record, head)))
}

/// Removes from the repository a sandbox that has ended.
pub(crate) async fn withdraw(node: Arc<Node>, id: String) {
    let attempt = async || {
        // It may have been restored since.
        let epochs = node.store.database(|db| match db.sandbox(&id)? {
            Some(_) => Ok(None),
            None => db.epochs(&id),
        });
        if let Some(Epochs { begun, .. }) = epochs? {
            node.patient_repository().await?.forget_paused(&id, begun).await?;
            node.store.database(|db| db.delete_epochs(&id, begun))?;
            node.untidy.notify_one();
        }
        Ok::<_, Error>(())
    };
    while let Err(error) = attempt().await {
        tracing::warn!(
            sandbox_id = id,
            error = error.with_causes(),
            "cannot leave the repository yet"
        );
        sleep(RETRY).await;
    }
}
