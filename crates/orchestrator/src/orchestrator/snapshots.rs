//! What can be asked of a node about snapshots and their repository.

use jiff::Timestamp;
use snapshot_repo::{Garbage, Name, Tag};

use super::Orchestrator;
use crate::adoption::{self, Adopted};
use crate::boot::Loss;
use crate::diff::{self, Comparison, Diff};
use crate::error::{Error, Result, warn_if_failed};
use crate::handle::Purpose;
use crate::lifecycle::Scope;
use crate::lineage::{self, Relative};
use crate::sandbox::Durable;
use crate::{boot, history, names, random, tidy};

impl Orchestrator {
    /// Every template and named snapshot, in no particular order.
    pub async fn tags(&self) -> Result<Vec<Tag>> {
        self.tags_before(None, usize::MAX, |_| true).await
    }

    /// Up to `count` of those that are `wanted`, the newest first. To go on from an earlier call, give the
    /// time and the name of its last as `last`.
    pub async fn tags_before(
        &self,
        last: Option<(Timestamp, String)>,
        count: usize,
        wanted: impl Fn(&Tag) -> bool,
    ) -> Result<Vec<Tag>> {
        let before = last.as_ref().map(|(time, _)| *time);
        let all = self.node.catalog.list(self.node.repository().await?, before).await?;
        let start = last.map_or(0, |last| all.partition_point(|it| it.place() >= last));
        let tags = all[start..].iter().map(|it| &it.tag).filter(|tag| wanted(tag));
        Ok(tags.take(count).cloned().collect())
    }

    /// Deletes the snapshot `name:tag`, or every tag and build of `name`. Sandboxes started from it go on.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        names::delete(&self.node, name).await
    }

    /// Commits a sandbox's present state under `name`, or under a random one. A name that is in use
    /// moves to the new snapshot. The sandbox stays as it was.
    pub async fn snapshot(&self, id: &str, name: Option<Name>, scope: Scope) -> Result<Tag> {
        let is_chosen = name.is_some();
        let name = name.unwrap_or_else(|| random::id().parse().expect("an id is a valid name"));
        names::check_not_base(&name)?;
        let sandbox = self.node.handle(id)?;
        self.operate("snapshot", |node| async move {
            let (record, mut snapshot, _) =
                sandbox.capture(&node, Purpose::Snapshot(scope)).await?;
            let since = snapshot.created_at;
            if scope == Scope::Filesystem {
                snapshot =
                    boot::disk_of(&node, snapshot, record.sandbox.machine, &record, Loss::Refused)
                        .await?;
            }
            if is_chosen {
                let checked = names::check_hides_no_image(node.patient_repository().await?, &name);
                node.closing.run_until_cancelled(checked).await.ok_or(Error::ShuttingDown)??;
            }
            let (id, mut tag) = (record.sandbox.id, Tag::new(name));
            tag.sandbox = Some(id.clone());
            (tag.template, tag.metadata) = (Some(record.sandbox.template), record.sandbox.metadata);
            let tag = names::commit_while_ours(&node, snapshot.clone(), tag, Some(&id)).await?;
            let durable = Durable { snapshot: snapshot.id, since };
            let anchored = match sandbox.anchor(&node, Some(tag.name.clone()), durable).await {
                Err(Error::Ended { sandbox, .. }) => {
                    history::anchor(&node, &sandbox, durable).await
                }
                other => other,
            };
            if !matches!(anchored, Err(Error::NoSuchSandbox(_) | Error::Moved(_))) {
                warn_if_failed("note a sandbox's durable snapshot", anchored);
            }
            Ok(tag)
        })
        .await
    }

    /// Gives a sandbox the files, memory and size of a snapshot. It keeps its id, tokens, deadline
    /// and settings, and runs or is paused as before. If this fails, it is as it was.
    pub async fn roll_back(&self, id: &str, snapshot: &str) -> Result<()> {
        let (sandbox, text) = (self.node.handle(id)?, snapshot.to_owned());
        self.operate("rollback", |node| async move {
            let (name, snapshot) = names::resolve(&node, &text).await?;
            sandbox.roll_back(&node, name, snapshot).await
        })
        .await
    }

    /// Lists the files that differ. Each side is a sandbox's id or else a snapshot's name.
    pub async fn diff(&self, from: &str, to: &str, how: Comparison) -> Result<Diff> {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.operate("diff", |node| async move { diff::diff(&node, &from, &to, how).await }).await
    }

    /// This node's sandboxes and the repository's snapshots, with who comes of whom. Oldest first.
    pub async fn lineage(&self) -> Result<Vec<Relative>> {
        lineage::family(&self.node).await
    }

    /// Frees what no snapshot, sandbox or node of the repository uses, or with `dry_run` only counts it.
    pub async fn collect_garbage(&self, dry_run: bool) -> Result<Garbage> {
        self.operate("collect", |node| async move { tidy::collect_now(&node, dry_run).await }).await
    }

    /// The ids of the nodes for whose sake the repository keeps files.
    pub async fn holders(&self) -> Result<Vec<String>> {
        Ok(self.node.repository().await?.holders().await?.into_iter().collect())
    }

    /// Takes over the sandboxes that another node has committed, each as it was at its last committed
    /// pause. That node must be gone for good.
    pub async fn adopt(&self, node: &str) -> Result<Adopted> {
        let from = node.to_owned();
        self.operate("adopt", |node| async move { adoption::adopt(&node, &from).await }).await
    }

    /// Has the repository keep nothing more for another node, which must be gone for good.
    pub async fn forget_node(&self, id: &str) -> Result<()> {
        // A gateway may have chosen the very node that is named, which must answer as the others would.
        let cluster = self.node.cluster();
        if !crate::is_id(id) || (id == self.id() && cluster.is_none()) {
            return Err(Error::Invalid(format!("{id:?} is not another node's id")));
        }
        if let Some(cluster) = cluster
            && (id == self.id() || !cluster.forget(id).await?)
        {
            return Err(Error::NodeInUse(id.to_owned()));
        }
        Ok(self.node.repository().await?.forget_node(id).await?)
    }
}
