//! Gets the present content of a living sandbox's copy of a volume, from whichever node has the sandbox.

use node_store::Snapshot;
use sandbox_model::WhichCopy;

use super::Volumes;
use crate::error::{Error, Result};
use crate::handle::{Captured, Purpose};
use crate::origins::IfUnflushed;

impl Volumes {
    /// Returns `None` if the sandbox `id` has no such copy.
    pub(super) async fn copy_in(&self, id: &str, which: &WhichCopy) -> Result<Option<Snapshot>> {
        let Some(owner) = self.users.ownership.other_owner_of(id).await? else {
            return self.copy_here(id, which).await;
        };
        match self.users.other_nodes.borrow_copy(&owner, id, which).await? {
            Some(content) => Ok(Some(self.transfers.import(&content).await?)),
            None => Ok(None),
        }
    }

    /// Like [`copy_in`](Self::copy_in), for a sandbox of this node.
    pub(crate) async fn copy_here(&self, id: &str, which: &WhichCopy) -> Result<Option<Snapshot>> {
        let sandbox =
            self.users.registry.find(id).ok_or_else(|| Error::NoSuchSandbox(id.into()))?;
        let Captured { head, record, .. } = sandbox.capture(Purpose::VolumeRead).await?;
        let state = match self.origins.flushed(&head, &record, IfUnflushed::Fail).await {
            Err(vm_runtime::Error::Unflushed(_)) => return Err(Error::UnflushedCopy(id.into())),
            outcome => outcome?,
        };
        match state.volumes.iter().find(|copy| which.is(copy)) {
            Some(copy) => Ok(Some(self.store.content_of(copy.stack.clone()).await?)),
            None => Ok(None),
        }
    }
}
