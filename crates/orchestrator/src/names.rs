//! Templates and named snapshots, which are one thing: a name in the repository.

use std::sync::Arc;

use snapshot_repo::{Name, Tag};

use crate::base;
use crate::error::{Error, Result, warn_if_failed};
use crate::node::Node;
use crate::store::Snapshot;

/// The snapshot that `text` names, ready to be restored.
pub(crate) async fn resolve(node: &Arc<Node>, text: &str) -> Result<(Name, Snapshot)> {
    let missing = || Error::NoSuchTemplate(text.to_owned());
    let name: Name = text.parse().map_err(|_| missing())?;
    if name == base::name() {
        base::ensure(node).await?;
    }
    let wanted = name.clone();
    let found = node.blocking(move |node| {
        let mut tag = node.repository.resolve(&wanted)?;
        while let Some(current) = tag {
            let fetched = node.store.fetch(current.snapshot, &node.repository);
            // The name may have been moved or deleted meanwhile, and its snapshot swept.
            tag = if fetched.is_err() { node.repository.resolve(&wanted)? } else { None };
            if fetched.is_ok() || tag.as_ref() == Some(&current) {
                return fetched.map(Some);
            }
        }
        Ok(None)
    });
    Ok((name, found.await?.ok_or_else(missing)?))
}

/// Commits `snapshot` under `name`, and frees what the name referred to before.
pub(crate) async fn commit(
    node: &Arc<Node>,
    snapshot: Snapshot,
    name: Name,
    sandbox: Option<String>,
) -> Result<Tag> {
    let commit = node.blocking(move |node| {
        let moves = !matches!(node.repository.resolve(&name), Ok(None));
        // The store's copy is used in the repository's stead, so it must be as durable.
        node.store.sync_files(&snapshot)?;
        let tag = node.repository.commit(&snapshot, &node.store.dir, name, sandbox);
        if moves || tag.is_err() {
            sweep(node);
        }
        Ok(tag?)
    });
    node.metrics.step("commit", commit).await
}

/// Deletes `template:tag`, or every tag of `template`.
pub(crate) async fn delete(node: &Arc<Node>, text: &str) -> Result<()> {
    let missing = || Error::NoSuchTemplate(text.to_owned());
    let name: Name = text.parse().map_err(|_| missing())?;
    check_not_base(&name)?;
    let one_tag = text.contains(':');
    let deleted = node.blocking(move |node| {
        let mut names = vec![name.clone()];
        if !one_tag {
            names = node.repository.tags()?.into_iter().map(|tag| tag.name).collect();
            names.retain(|other| other.template() == name.template());
        }
        let mut deleted = false;
        for name in &names {
            deleted |= node.repository.untag(name)?;
        }
        if deleted {
            sweep(node);
        }
        Ok(deleted)
    });
    deleted.await?.then_some(()).ok_or_else(missing)
}

pub(crate) fn check_not_base(name: &Name) -> Result<()> {
    match name.template() == base::name().template() {
        true => Err(Error::Invalid(
            "the template `base` is built in: it cannot be replaced or deleted".into(),
        )),
        false => Ok(()),
    }
}

/// What this fails to free, the next sweep does.
fn sweep(node: &Node) {
    warn_if_failed("free space in the repository", node.repository.sweep().map_err(Into::into));
    node.store.released.notify_one();
}
