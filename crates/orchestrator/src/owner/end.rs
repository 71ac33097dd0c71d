//! From any state to the end. What can explain it later is gathered first, while the VM is there.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{Owner, RETRY};
use crate::capture::Frozen;
use crate::ending::{Cause, Ending, Reason};
use crate::error::{Error, Result, warn_if_failed};
use crate::instance::Instance;
use crate::lifecycle::Scope;
use crate::link::Link;
use crate::node::Node;
use crate::store::Snapshot;
use crate::{compact, fork_point, history, log};

/// How long a kill waits for a guest to tell of its last commands.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// And to write out its cache, if its disk is kept.
const LAST_FLUSH: Duration = Duration::from_secs(10);

impl Owner {
    /// Ends a sandbox whose VM, if it has one, is alive. If this fails, it goes on.
    pub(super) async fn end(&mut self, reason: Reason) -> Result<()> {
        // Or the loss of this node could bring it back, as paused.
        if self.record.is_publishable() && self.node.cluster().is_some() {
            let mut record = self.record.clone();
            self.fence(&mut record).await.inspect_err(|_| self.undoom())?;
        }
        if timeout(LAST_WORDS, self.check_in()).await.is_err() {
            tracing::info!("ending it without the guest's last report");
        }
        let view = self.view.borrow().clone();
        let cause = match (reason, self.monitor.note_storage(&self.node, &view).await) {
            (Reason::TimedOut, Some(stall)) => {
                Cause(Reason::StorageFailure, Some(stall.to_string()))
            }
            _ => Cause(reason, None),
        };
        let keeps_disk = self.node.config.keep_final_disk.is_some();
        let _shut = view.link.as_ref().filter(|_| keeps_disk).map(Link::shut_valve);
        let disk = if keeps_disk { self.final_disk().await } else { None };
        if let Err(error) = self.record_end(&Ending::new(self.record.clone(), cause), &disk).await {
            if let Some(instance) = &mut self.instance {
                warn_if_failed("thaw the guest", instance.vm.thaw().await.map_err(Into::into));
            }
            self.undoom();
            return Err(error);
        }
        self.leave().await;
        Ok(())
    }

    /// After a kill that failed, it must be able to resume.
    fn undoom(&mut self) {
        self.doomed = CancellationToken::new();
        let id = self.record.sandbox.id.clone();
        self.node.sandboxes().entry(id).and_modify(|it| it.doomed = self.doomed.clone());
    }

    /// Ends a sandbox whose VM has exited, or has lost its storage.
    pub(super) async fn bury(&mut self) {
        let Some(instance) = &self.instance else { return };
        let cause = instance.cause_of_loss(&self.node).await;
        warn_if_failed("end a VM", instance.kill(&self.node).await);
        let has_storage = !instance.storage.is_cancelled();
        fork_point::secure_now(&self.node, &mut self.record).await;
        let disk = if has_storage {
            history::disk_left(&self.node, &self.record, cause.0).await
        } else {
            None
        };
        let ending = Ending::new(self.record.clone(), cause);
        // Its loss must not go untold. If this server ends first, the next one finds it out.
        while let failed @ Err(_) = self.record_end(&ending, &disk).await {
            warn_if_failed("record a sandbox's end", failed);
            if self.node.closing.run_until_cancelled(sleep(RETRY)).await.is_none() {
                self.ended = true;
                return;
            }
        }
        self.leave().await;
    }

    async fn record_end(&self, ending: &Ending, disk: &Option<Snapshot>) -> Result<()> {
        let ending = Ending { final_disk: disk.as_ref().map(|disk| disk.id), ..ending.clone() };
        let process = self.instance.as_ref().map(|instance| instance.vm.process().clone());
        let entry = ending.entry();
        let node = &self.node;
        let recorded = node.blocking(move |node| {
            let console = process.as_ref().map(vmm::Process::last_output).unwrap_or_default();
            history::record(node, &ending, &console)?;
            // A power cut would bring a paused sandbox back. It would only mislabel a running one's end.
            if process.is_none() {
                warn_if_failed("sync a sandbox's end", node.store.sync_records());
            }
            Ok(())
        });
        node.metrics.step("record", recorded).await.inspect(|()| log::announce(&entry))
    }

    pub(super) async fn leave(&mut self) {
        self.ended = true;
        // By now a restore may have listed its successor.
        let id = &self.record.sandbox.id;
        self.node.unlist(id, &self.view.subscribe());
        if let Some(instance) = self.instance.take() {
            instance.end(&self.node).await;
        }
    }

    /// The disk of a sandbox that is still alive. Not getting it does not hold up the end.
    async fn final_disk(&mut self) -> Option<Snapshot> {
        let (node, guest, lineage) = (&self.node, self.guest(), self.record.lineage.clone());
        let Some(instance) = &mut self.instance else { return Some(self.head.clone()) };
        compact::make_room(node, &self.head).await;
        let stored = async {
            let frozen = freeze(node, instance).await?;
            let disk = instance.store(node, frozen, &self.head, guest, lineage).await?.snapshot;
            node.blocking(move |node| node.store.sync_files(&disk).map(|()| disk)).await
        };
        let complain = |error: &Error| {
            tracing::warn!(error = error.with_causes(), "cannot keep the final disk");
        };
        Box::pin(stored).await.inspect_err(complain).ok()
    }
}

async fn freeze(node: &Node, instance: &mut Instance) -> Result<Frozen> {
    warn_if_failed("flush the final disk", instance.flush(node, LAST_FLUSH).await);
    match timeout(LAST_FLUSH, instance.freeze(node, Scope::Filesystem)).await {
        Ok(frozen) => frozen,
        Err(_) => instance.salvage(node).await,
    }
}
