//! What can be asked of a node about snapshots and their repository.

use jiff::Timestamp;
use sandbox_model::Scope;
use snapshot_repo::{Garbage, Name, Tag};
use template_builder::check_not_base;

use super::Orchestrator;
use crate::diff::{Comparison, Diff};
use crate::error::Result;
use crate::lineage::Relative;
use crate::ownership::Adopted;

impl Orchestrator {
    /// Returns every template and named snapshot, in no particular order.
    pub async fn tags(&self) -> Result<Vec<Tag>> {
        self.tags_before(None, usize::MAX, |_| true).await
    }

    /// Returns up to `count` templates and named snapshots that are `wanted`, the newest first. To continue an earlier
    /// call, give the time and the name of its last tag as `last`.
    pub async fn tags_before(
        &self,
        last: Option<(Timestamp, String)>,
        count: usize,
        wanted: impl Fn(&Tag) -> bool,
    ) -> Result<Vec<Tag>> {
        let all = self.0.store.names.list(last.as_ref().map(|(time, _)| *time)).await?;
        let start = last.map_or(0, |last| all.partition_point(|summary| summary.place() >= last));
        let tags = all[start..].iter().map(|summary| &summary.tag).filter(|tag| wanted(tag));
        Ok(tags.take(count).cloned().collect())
    }

    /// Deletes the snapshot `name:tag`, or every tag and build of `name`. Sandboxes that started from it go on.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        Ok(self.0.builder.delete(name).await?)
    }

    /// Saves a sandbox's present state in the repository under `name`, or under a random name. A name that is in use
    /// moves to the new snapshot. The sandbox stays as it was.
    pub async fn snapshot(&self, id: &str, name: Option<Name>, scope: Scope) -> Result<Tag> {
        name.iter().try_for_each(check_not_base)?;
        let sandbox = self.0.registry.get(id).await?;
        self.operate("snapshot", |parts| async move {
            parts.snapshotter.snapshot(&sandbox, name, scope).await
        })
        .await
    }

    /// Gives a sandbox the files, memory and size of a snapshot. It keeps its id, tokens, deadline
    /// and settings, and runs or is paused as before. If this fails, it is as it was.
    pub async fn roll_back(&self, id: &str, snapshot: &str) -> Result<()> {
        let sandbox = self.0.registry.get(id).await?;
        let text = snapshot.to_owned();
        self.operate("rollback", |parts| async move {
            let (name, snapshot) = parts.builder.templates.resolve(&text).await?;
            sandbox.roll_back(name, snapshot).await
        })
        .await
    }

    /// Lists the files that differ between `from` and `to`. Each is a sandbox's id, or else a snapshot's name.
    pub async fn diff(&self, from: &str, to: &str, how: Comparison) -> Result<Diff> {
        let from = from.to_owned();
        let to = to.to_owned();
        self.operate("diff", |parts| async move { parts.differ.diff(&from, &to, how).await }).await
    }

    /// Returns this node's sandboxes, the repository's named snapshots and the forks between them, each with its
    /// parent. The oldest comes first.
    pub async fn lineage(&self) -> Result<Vec<Relative>> {
        self.0.lineage.family().await
    }

    /// Frees what no snapshot, sandbox or node of the repository uses. With `dry_run`, only counts it. Even a dry run
    /// discards this node's spare VMs and cached templates.
    pub async fn collect_garbage(&self, dry_run: bool) -> Result<Garbage> {
        self.operate("collect", |parts| async move {
            parts.release_caches(dry_run).await?;
            Ok(parts.store.collector.collect_repository(dry_run).await?)
        })
        .await
    }

    /// Returns the ids of the nodes for whose sake the repository keeps files.
    pub async fn holders(&self) -> Result<Vec<String>> {
        Ok(self.0.store.repository.fail_fast().await?.holders().await?.into_iter().collect())
    }

    /// Takes over the sandboxes that another node has committed, each as it was at its last committed
    /// pause. That node must be gone for good.
    pub async fn adopt(&self, node: &str) -> Result<Adopted> {
        let node = node.to_owned();
        self.operate("adopt", |parts| async move { parts.ownership.adopt_from(&node).await }).await
    }

    /// Has the repository keep nothing more for another node, which must be gone for good.
    pub async fn forget_node(&self, id: &str) -> Result<()> {
        self.0.ownership.forget_node(id).await
    }
}
