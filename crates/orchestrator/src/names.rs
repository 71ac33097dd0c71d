//! Templates and named snapshots, which are one thing: a name in the repository.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use snapshot_repo::{Name, Named, Tag};

use crate::error::{Error, Result};
use crate::node::Node;
use crate::store::{Snapshot, Stage};
use crate::{base, prefetch};

/// Until then, a collection on any node spares a snapshot that another has deleted.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// The named snapshots that were used lately. While one is here, its memory stays in the page cache,
/// and starting it takes only one question to the repository.
#[derive(Default)]
pub(crate) struct Recent(Mutex<HashMap<Name, (Snapshot, Instant)>>);

impl Recent {
    fn all(&self) -> MutexGuard<'_, HashMap<Name, (Snapshot, Instant)>> {
        self.0.lock().expect("not poisoned")
    }

    fn note(&self, name: &Name, snapshot: &Snapshot) {
        self.all().insert(name.clone(), (snapshot.clone(), Instant::now()));
    }

    pub(crate) fn drop_idle(&self) {
        self.all().retain(|_, (_, used)| used.elapsed() < KEPT_FOR);
    }

    pub(crate) fn clear(&self) {
        self.all().clear();
    }
}

/// The snapshot that `text` names, ready to be restored.
pub(crate) async fn resolve(node: &Arc<Node>, text: &str) -> Result<(Name, Snapshot)> {
    let missing = || Error::NoSuchTemplate(text.to_owned());
    let name: Name = text.parse().map_err(|_| missing())?;
    let snapshot = match name == base::name() {
        true => base::ensure(node).await?,
        false => check_out(node, &name).await?,
    };
    Ok((name, snapshot.ok_or_else(missing)?))
}

pub(crate) async fn check_out(node: &Arc<Node>, name: &Name) -> Result<Option<Snapshot>> {
    let repository = node.repository().await?;
    while let Some(named) = node.metrics.step("resolve", repository.resolve(name)).await? {
        let id = named.snapshot.manifest.id;
        let recent = node.recent.all().get(name).map(|(it, _)| it.clone()).filter(|it| it.id == id);
        let snapshot = match recent {
            Some(snapshot) => Some(snapshot),
            None => node.metrics.step("prefetch", bring(node, &named)).await?,
        };
        if let Some(snapshot) = snapshot {
            node.recent.note(name, &snapshot);
            return Ok(Some(snapshot));
        }
    }
    node.recent.all().remove(name);
    Ok(None)
}

/// Gives `None` if the name has been moved or deleted meanwhile.
async fn bring(node: &Arc<Node>, named: &Named) -> Result<Option<Snapshot>> {
    let (repository, manifest) = (node.repository().await?, named.snapshot.manifest.clone());
    let not_freeing = node.freeing.lock().await;
    let snapshot = node.blocking(|node| node.store.insert(manifest)).await?;
    drop(not_freeing);
    let (linked, working_set) = tokio::join!(
        node.store.staging.link(repository, named),
        prefetch::look_up(repository, &snapshot)
    );
    if !linked? {
        return Ok(None);
    }
    snapshot.progress.reach(Stage::Committed);
    let (working_set, is_own) = working_set;
    snapshot.wants_working_set.store(!is_own, Ordering::Relaxed);
    prefetch::fetch(node, &snapshot, working_set).await?;
    Ok(Some(snapshot))
}

/// Commits `snapshot` under `name`, in place of what the name referred to.
pub(crate) async fn commit(
    node: &Arc<Node>,
    snapshot: Snapshot,
    name: Name,
    sandbox: Option<String>,
) -> Result<Tag> {
    let repository = node.patient_repository().await?;
    let commit = node
        .metrics
        .step("commit", node.store.staging.commit(repository, &snapshot, name, sandbox));
    let tag = node.closing.run_until_cancelled(commit).await.ok_or(Error::ShuttingDown);
    // Whether it failed or replaced another, it may have left garbage.
    node.untidy.notify_one();
    let tag = tag??;
    snapshot.progress.reach(Stage::Committed);
    snapshot.wants_working_set.store(true, Ordering::Relaxed);
    node.recent.note(&tag.name, &snapshot);
    node.tasks.spawn(Arc::clone(node).offload(snapshot));
    Ok(tag)
}

/// Deletes `template:tag`, or every tag of `template`.
pub(crate) async fn delete(node: &Arc<Node>, text: &str) -> Result<()> {
    let missing = || Error::NoSuchTemplate(text.to_owned());
    let name: Name = text.parse().map_err(|_| missing())?;
    // One kind of `base` can go, as when it is damaged. The next server to start builds it again.
    if name.tag() == base::name().tag() {
        check_not_base(&name)?;
    }
    let repository = node.repository().await?;
    let mut names =
        if text.contains(':') { vec![name.clone()] } else { repository.names().await? };
    names.retain(|other| other.template() == name.template());
    let mut deleted = false;
    for name in &names {
        deleted |= repository.untag(name).await?;
        node.recent.all().remove(name);
        node.untidy.notify_one();
    }
    deleted.then_some(()).ok_or_else(missing)
}

pub(crate) fn check_not_base(name: &Name) -> Result<()> {
    match name.template() == base::name().template() {
        true => Err(Error::Invalid(
            "the template `base` is built in: it cannot be replaced or deleted".into(),
        )),
        false => Ok(()),
    }
}
