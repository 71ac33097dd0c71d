//! A template's tags and builds, which are all names in the repository.
//!
//! A build's name is `template:<its id>`. That outlasts its tags for a day, for the sake of those who
//! looked a tag up just before it moved.

use std::sync::Arc;

use futures_util::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use snapshot_repo::{Built, Name, Named, Summary, Tag};
use uuid::Uuid;
use vmm::Machine;

use crate::error::{Error, Result};
use crate::node::Node;
use crate::store::Snapshot;
use crate::{base, names};

const REPLACED_BUILDS_STAY: SignedDuration = SignedDuration::from_hours(24);

/// What one name refers to.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Version {
    /// The name.
    pub tag: Tag,
    /// The id of its build, or else of its snapshot.
    pub build: Uuid,
    /// Its size.
    pub machine: Machine,
    /// Its disk's size in bytes.
    pub disk_size: u64,
    /// The version of its envd.
    pub envd_version: String,
}

impl Version {
    fn new(Summary { tag, snapshot, machine, disk_size, envd_version, .. }: Summary) -> Self {
        let build = tag.built.as_ref().map_or(snapshot.into(), |built| built.id);
        Self { tag, build, machine, disk_size, envd_version }
    }

    fn of(named: Named) -> Self {
        Self::new(Summary::new(named.tag, &named.snapshot.manifest))
    }
}

/// Of all the kinds of `base`, only this node's is shown.
async fn own_base(node: &Arc<Node>) -> Result<Option<Version>> {
    Ok(base::ensure(node).await?.map(|base| {
        let mut tag = Tag::new(base::name());
        tag.created_at = base.created_at;
        Version::new(Summary::new(tag, &base))
    }))
}

pub(crate) async fn all(node: &Arc<Node>, wanted: fn(&Tag) -> bool) -> Result<Vec<Version>> {
    let base = own_base(node).await?;
    let listed = node.catalog.list(node.repository().await?, None).await?;
    let listed =
        listed.iter().filter(|it| wanted(&it.tag) && names::check_not_base(&it.tag.name).is_ok());
    Ok(listed.map(|summary| Version::new(Summary::clone(summary))).chain(base).collect())
}

pub(crate) async fn look_up(node: &Arc<Node>, name: &Name) -> Result<Option<Version>> {
    match *name == base::name() {
        true => own_base(node).await,
        false => Ok(node.repository().await?.resolve(name).await?.map(Version::of)),
    }
}

/// The tags of the template of `name`, and `with_builds` its builds too.
pub(crate) async fn versions(
    node: &Arc<Node>,
    name: &Name,
    with_builds: bool,
) -> Result<Vec<Version>> {
    if names::check_not_base(name).is_err() {
        return Ok(Vec::from_iter(own_base(node).await?));
    }
    let mut siblings = node.repository().await?.siblings(name).await?;
    siblings.retain(|(name, _)| with_builds || name.build().is_none());
    let found = try_join_all(siblings.iter().map(|(name, _)| look_up(node, name))).await?;
    Ok(found.into_iter().flatten().collect())
}

/// The names that a template gets with `tags`.
pub(crate) fn tagged(template: &Name, tags: &[String]) -> Result<Vec<Name>> {
    names::check_not_base(template)?;
    let name = |tag: &String| match template.with_tag(tag) {
        Ok(name) if name.build().is_none() => Ok(name),
        Ok(_) => Err(Error::Invalid(format!("the tag {tag} has the form of a build's id"))),
        Err(error) => Err(Error::Invalid(error.to_string())),
    };
    tags.iter().map(name).collect()
}

/// Gives what a build made its own name, and then each of its tags that no later build has taken.
pub(crate) async fn publish(
    node: &Arc<Node>,
    snapshot: &Snapshot,
    tags: &[Name],
    built: Built,
) -> Result<()> {
    let own = tags[0].with_tag(&built.id.to_string()).expect("an id is a valid tag");
    let _in_turn = node.builds.locks.lock(own.template()).await;
    for name in [&own].into_iter().chain(tags) {
        let holder = look_up(node, name).await.ok().flatten().and_then(|it| it.tag.built);
        if holder.is_some_and(|holder| holder.requested_at > built.requested_at) {
            continue;
        }
        let mut tag = Tag::new(name.clone());
        tag.built = Some(built.clone());
        names::commit(node, snapshot.clone(), tag).await?;
    }
    Ok(())
}

pub(crate) async fn remove_replaced_builds(node: &Arc<Node>, template: &Name) -> Result<()> {
    let mut old = node.repository().await?.siblings(template).await?;
    old.retain(|(name, at)| {
        name.build().is_some() && Timestamp::now().duration_since(*at) > REPLACED_BUILDS_STAY
    });
    if old.is_empty() {
        return Ok(());
    }
    let current = versions(node, template, false).await?;
    old.retain(|(name, _)| current.iter().all(|it| Some(it.build) != name.build()));
    names::remove(node, template, |name| old.iter().any(|(it, _)| it == name)).await.map(drop)
}

/// Gives what `target` names further tags.
pub(crate) async fn assign(node: &Arc<Node>, target: &str, tags: &[String]) -> Result<Version> {
    let (name, snapshot) = names::resolve(node, target).await?;
    let new = tagged(&name, tags)?;
    let version =
        look_up(node, &name).await?.ok_or_else(|| Error::NoSuchTemplate(target.into()))?;
    if version.tag.built.as_ref().is_some_and(|built| built.image.is_some()) {
        return Err(Error::Invalid(format!(
            "{target} is a pulled image, whose tags are its registry's: build a template from it"
        )));
    }
    for name in &new {
        names::check_hides_no_image(node.repository().await?, name).await?;
    }
    for name in new {
        let mut tag = version.tag.clone();
        tag.name = name;
        names::commit(node, snapshot.clone(), tag).await?;
    }
    Ok(version)
}
