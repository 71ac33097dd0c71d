//! Records what the first restore of a named snapshot reads, so that later restores can prefetch it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use node_store::{Snapshot, Transfers};
use node_tasks::{Tasks, warn_if_failed};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::interface::VmHandle;
use crate::link::Link;

/// How long a VM's reads are recorded. It is long enough for a client's first commands.
const RECORDING_TIME: Duration = Duration::from_secs(30);

pub(crate) struct WorkingSetRecorder {
    pub(crate) storage: storaged::Client,
    pub(crate) transfers: Transfers,
    pub(crate) tasks: Tasks,
}

/// A recording that is under way. It reads the counters of the VM's exports, so the slot must outlast it.
pub(crate) struct Recording(oneshot::Receiver<()>);

impl Recording {
    /// Resolves once the recording no longer needs the slot.
    pub(crate) async fn released_slot(self) {
        let _ = self.0.await;
    }
}

impl WorkingSetRecorder {
    /// Starts to record what a VM reads of `origin`, as that snapshot's working set. Returns `None` if the
    /// snapshot needs no recording, or if another restore has already begun one.
    pub(crate) fn start(&self, link: &Arc<Link>, origin: &Snapshot) -> Option<Recording> {
        if !origin.wants_working_set.swap(false, Ordering::Relaxed) {
            return None;
        }
        let (needs_slot, released) = oneshot::channel();
        let link = Arc::clone(link);
        let storage = self.storage.clone();
        let transfers = self.transfers.clone();
        let record = async move {
            let _ = timeout(RECORDING_TIME, link.ended().cancelled()).await;
            let working_set = storage.working_set(&link.origin.to_string(), &link.slot).await?;
            drop(needs_slot);
            transfers.save_working_set(link.origin, &working_set).await
        };
        self.tasks
            .spawn_until_closing(async { warn_if_failed("record a working set", record.await) });
        Some(Recording(released))
    }
}
