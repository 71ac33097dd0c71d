//! Saves a sandbox's present state under a name.

use std::sync::Arc;

use node_store::{Names, Snapshot};
use node_tasks::{Tasks, warn_if_failed};
use sandbox_model::{RestorePoint, SandboxId, Scope, random};
use snapshot_repo::{Name, Tag};
use template_builder::Templates;

use crate::claims::Claims;
use crate::error::{Error, Result};
use crate::handle::{Captured, Purpose, SandboxHandle};
use crate::history::History;
use crate::origins::{IfUnflushed, Origins};

pub(crate) struct Snapshotter {
    pub(crate) names: Names,
    pub(crate) templates: Arc<Templates>,
    pub(crate) origins: Origins,
    pub(crate) claims: Arc<dyn Claims>,
    pub(crate) history: Arc<History>,
    pub(crate) tasks: Tasks,
}

impl Snapshotter {
    /// With no `name`, the snapshot gets a random one.
    pub(crate) async fn snapshot(
        &self,
        sandbox: &SandboxHandle,
        name: Option<Name>,
        scope: Scope,
    ) -> Result<Tag> {
        let Captured { record, head, .. } = sandbox.capture(Purpose::Snapshot(scope)).await?;
        let snapshot = match scope {
            Scope::Filesystem => {
                self.origins
                    .disk_only(&head, record.sandbox.machine, &record, IfUnflushed::Fail)
                    .await?
            }
            _ => head.clone(),
        };
        if let Some(name) = &name {
            self.tasks.unless_closing(self.templates.check_name_of_snapshot(name)).await??;
        }
        let mut tag =
            Tag::new(name.unwrap_or_else(|| random::id().parse().expect("an id is a valid name")));
        tag.sandbox = Some(sandbox.id.to_string());
        tag.template = Some(record.sandbox.template);
        tag.metadata = record.sandbox.metadata;
        let tag = self.commit(&sandbox.id, snapshot.clone(), tag).await?;
        self.note_restore_point(
            sandbox,
            &tag.name,
            RestorePoint { snapshot: snapshot.id, as_of: head.created_at },
        )
        .await;
        Ok(tag)
    }

    async fn commit(&self, id: &SandboxId, snapshot: Snapshot, tag: Tag) -> Result<Tag> {
        if !self.claims.can_be_revoked() {
            return Ok(self.names.commit(snapshot, tag).await?);
        }
        // If the sandbox has moved during the upload, its new node may have saved a later state under this name.
        self.names.commit_if(snapshot, tag, async { self.claims.confirm(id).await.map(drop) }).await
    }

    /// The sandbox may have been lost during the commit. Its ending then gets the restore point.
    async fn note_restore_point(&self, sandbox: &SandboxHandle, name: &Name, point: RestorePoint) {
        let noted = match sandbox.note_restore_point(Some(name.clone()), point).await {
            Err(Error::Ended { .. }) => self.history.note_restore_point(&sandbox.id, point).await,
            other => other,
        };
        if !matches!(noted, Err(Error::NoSuchSandbox(_) | Error::NotEnded(_) | Error::Moved(_))) {
            warn_if_failed("note a sandbox's durable snapshot", noted);
        }
    }
}
