//! Templates and named snapshots, which are one thing: a name in the repository.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use image_oci::{Digest, Reference};
use snapshot_repo::{Name, Named, Repository, Tag};

use crate::cluster::{claims, load};
use crate::error::{Error, Result};
use crate::node::Node;
use crate::store::{Snapshot, Stage};
use crate::{base, history, pool, prefetch};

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

    pub(crate) fn snapshots(&self) -> Vec<Snapshot> {
        self.all().values().map(|(snapshot, _)| snapshot.clone()).collect()
    }

    pub(crate) fn drop_idle(&self) {
        self.all().retain(|_, (_, used)| used.elapsed() < KEPT_FOR);
    }

    pub(crate) fn clear(&self) {
        self.all().clear();
    }
}

/// The name under which an image is pulled. No two images have the same.
pub(crate) fn of_image(image: &Reference) -> Name {
    let spelled = |text: &str, marks: &str| {
        let plain = |c: char| {
            if c.is_ascii_alphanumeric() || marks.contains(c) {
                c.to_ascii_lowercase()
            } else {
                '-'
            }
        };
        String::from_iter(text.chars().map(plain).take(100))
    };
    let short = |text: &str| Digest::of(text).hex()[..10].to_owned();
    let last = image.repository().rsplit('/').next().unwrap_or_default();
    let template = format!(
        "{}-{}",
        spelled(last, "_"),
        short(&format!("{}/{}", image.registry(), image.repository()))
    );
    let version = image.version();
    let name = |tag: &str| format!("{template}:{tag}").parse::<Name>();
    match name(&version) {
        _ if version == "latest" => name("default"),
        Ok(name) if version != "default" && name.build().is_none() => Ok(name),
        _ => name(&format!("{:.19}-{}", spelled(&version, "_."), short(&version))),
    }
    .expect("it has only what a name may")
}

/// Whether `text` stands for `name`: as itself, as its template, or as the image that it was pulled of.
pub fn is_named(name: &Name, text: &str) -> bool {
    let is_image = || text.parse().is_ok_and(|image| of_image(&image) == *name);
    text == name.template() || text == name.to_string() || is_image()
}

/// What `text` may stand for: a name, or else a pulled image.
pub(crate) fn meanings(text: &str) -> impl Iterator<Item = Name> + use<> {
    text.parse().ok().into_iter().chain(text.parse().ok().as_ref().map(of_image))
}

/// Refuses a new name that would be found in place of a pulled image.
pub(crate) async fn check_hides_no_image(repository: &Repository, name: &Name) -> Result<()> {
    let text = name.to_string();
    let text = text.strip_suffix(":default").unwrap_or(&text);
    let Ok(image) = text.parse::<Reference>() else { return Ok(()) };
    if repository.resolve(&of_image(&image)).await?.is_some()
        && repository.resolve(name).await?.is_none()
    {
        return Err(Error::Invalid(format!(
            "{text} means the pulled image {image}: choose another name, or delete that image first"
        )));
    }
    Ok(())
}

/// Refuses to pull an image whose short reference is the name of a template or a snapshot already.
pub(crate) async fn check_not_hidden(node: &Arc<Node>, image: &Reference) -> Result<()> {
    let last = image.repository().rsplit('/').next().unwrap_or_default();
    for text in [format!("{last}:{}", image.version()), last.to_owned()] {
        let is_its_reference = text.parse().is_ok_and(|it| of_image(&it) == of_image(image));
        if let Ok(name) = text.parse()
            && is_its_reference
            && node.repository().await?.resolve(&name).await?.is_some()
        {
            return Err(Error::Invalid(format!(
                "{text} is the name of a template or a snapshot, and would not start the image: delete that first"
            )));
        }
    }
    Ok(())
}

/// The snapshot that `text` names, ready to be restored. An ended sandbox's id names its final disk.
pub(crate) async fn resolve(node: &Arc<Node>, text: &str) -> Result<(Name, Snapshot)> {
    for name in meanings(text) {
        let snapshot = match name == base::name() {
            true => base::ensure(node).await?,
            false => check_out(node, &name).await?,
        };
        if let Some(snapshot) = snapshot {
            return Ok((name, snapshot));
        }
    }
    let found = text.parse().ok().zip(Box::pin(history::final_disk(node, text)).await?);
    found.ok_or_else(|| Error::NoSuchTemplate(text.to_owned()))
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
    let snapshot = node.insert(manifest).await?;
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
    load::point_to_peers(node, &snapshot).await;
    prefetch::fetch(node, &snapshot, working_set).await?;
    Ok(Some(snapshot))
}

/// Commits `snapshot` under a name, in place of what that referred to.
pub(crate) async fn commit(node: &Arc<Node>, snapshot: Snapshot, tag: Tag) -> Result<Tag> {
    commit_while_ours(node, snapshot, tag, None).await
}

/// The same, unless the snapshot's `sandbox` has gone to another node by the time its files are up.
pub(crate) async fn commit_while_ours(
    node: &Arc<Node>,
    snapshot: Snapshot,
    tag: Tag,
    sandbox: Option<&str>,
) -> Result<Tag> {
    let commit = async {
        let (staging, mut repository) = (&node.store.staging, node.patient_repository().await?);
        if let Some(id) = sandbox.filter(|_| node.cluster().is_some()) {
            staging.commit_files(repository, &snapshot).await?;
            claims::confirm(node, id).await?;
            // A write that waited out an outage could replace what the next node has saved meanwhile.
            repository = node.repository().await?;
        }
        Ok::<_, Error>(staging.commit(repository, &snapshot, tag).await?)
    };
    let commit = node.metrics.step("commit", Box::pin(commit));
    let tag = node.closing.run_until_cancelled(commit).await.ok_or(Error::ShuttingDown);
    // Whether it failed or replaced another, it may have left garbage.
    node.untidy.notify_one();
    node.catalog.outdate();
    let tag = tag??;
    snapshot.progress.reach(Stage::Committed);
    snapshot.wants_working_set.store(true, Ordering::Relaxed);
    node.recent.note(&tag.name, &snapshot);
    node.tasks.spawn(Arc::clone(node).offload(snapshot));
    Ok(tag)
}

/// Deletes `template:tag` or a pulled image, or every tag and build of `template`.
pub(crate) async fn delete(node: &Arc<Node>, text: &str) -> Result<()> {
    for name in meanings(text) {
        // One kind of `base` can go, as when it is damaged. The next server to start builds it again.
        if name.tag() == base::name().tag() {
            check_not_base(&name)?;
        }
        let is_whole = name.template() == text;
        let stopped = is_whole && node.builds.cancel(text).await;
        if remove(node, &name, |other| is_whole || *other == name).await? || stopped {
            return Ok(());
        }
    }
    Err(Error::NoSuchTemplate(text.to_owned()))
}

/// Removes the `doomed` names of a template, and says whether there were any. Its builds go with its
/// last tag.
pub(crate) async fn remove(
    node: &Arc<Node>,
    template: &Name,
    doomed: impl Fn(&Name) -> bool,
) -> Result<bool> {
    let repository = node.repository().await?;
    let all = repository.siblings(template).await?.into_iter().map(|(name, _)| name);
    let (mut names, rest): (Vec<_>, Vec<_>) = all.partition(doomed);
    if names.iter().any(|name| name.build().is_none())
        && rest.iter().all(|name| name.build().is_some())
    {
        names.extend(rest);
    }
    let mut deleted = false;
    for name in &names {
        deleted |= repository.untag(name).await?;
        node.catalog.outdate();
        node.recent.all().remove(name);
        pool::drain(node, |other| other == name);
        node.untidy.notify_one();
    }
    Ok(deleted)
}

pub(crate) fn check_not_base(name: &Name) -> Result<()> {
    match name.template() == base::name().template() {
        true => Err(Error::Invalid(
            "the template `base` is built in: it cannot be replaced or deleted".into(),
        )),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_that_differ_in_any_way_get_different_names() {
        let name = |text: &str| of_image(&text.parse().unwrap()).to_string();
        assert_eq!(name("python:3.12"), name("docker.io/library/python:3.12"));
        assert!(
            name("a.test/swe/x.y__z").starts_with("x-y__z-")
                && name("python").ends_with(":default")
        );
        let pinned = format!("a@{}", Digest::of(""));
        let all =
            ["a", "a:default", "a:v1", "a:V1", "b/a", "a.test/a", "a.b", "a-b", &pinned].map(name);
        assert_eq!(std::collections::HashSet::<_>::from_iter(&all).len(), all.len());
    }
}
