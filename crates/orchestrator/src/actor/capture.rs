//! Captures a sandbox for a fork, a named snapshot, a comparison or a read of a volume. The sandbox stays running or paused,
//! as it was.

use std::time::Duration;

use node_store::Snapshot;
use sandbox_model::{LogEntry, Record, Scope, extend_lineage};
use vm_runtime::{AfterCapture, Capture, Contents};

use super::SandboxActor;
use crate::error::{Error, Result};
use crate::handle::{Captured, Purpose};

/// A guest chooses how long its flush takes, and every other request for its sandbox waits meanwhile. This is the
/// limit for a request that fails without the flush.
const REQUIRED_FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit for a request that can fall back to a snapshot with memory.
const OPTIONAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

impl SandboxActor {
    pub(super) async fn capture(&mut self, purpose: Purpose) -> Result<Captured> {
        // A paused sandbox already is a snapshot.
        if let Some(vm) = &self.vm {
            let is_flushed = self.flush_for(purpose).await?;
            // The snapshot and the children inherit an I/O error, so one that has just happened must be known.
            self.handle.incidents.check_storage(vm.handle().as_ref()).await;
            // The memory is captured whatever the purpose, because the VM's next capture builds on this one.
            let snapshot = self.capture_vm(Scope::Full, is_flushed, AfterCapture::Thaw).await?;
            self.make_head(snapshot).await?;
        }
        let lineage = extend_lineage(&self.record.lineage, self.head.id);
        let has_descendants = matches!(purpose, Purpose::Fork | Purpose::Snapshot(_));
        if has_descendants && lineage != self.record.lineage {
            self.update(|record| record.lineage = lineage).await?;
        }
        self.show();
        let message = match purpose {
            Purpose::Fork => Some("captured for a fork"),
            Purpose::Snapshot(_) => Some("captured for a snapshot"),
            Purpose::Comparison => Some("captured for a comparison"),
            // A client that polls a volume would push all else out of the log.
            Purpose::VolumeRead => None,
        };
        if let Some(message) = message {
            self.log(LogEntry::lifecycle(message)).await;
        }
        let restore_point = match self.record.restore_point {
            Some(point) => self.deps.snapshots.get(point.snapshot).await?,
            None => None,
        };
        Ok(Captured {
            record: self.current_record(),
            head: self.head.clone(),
            _restore_point: restore_point,
        })
    }

    /// Flushes the guest if the snapshot's disk may be used without its memory. Returns whether it did.
    async fn flush_for(&self, purpose: Purpose) -> Result<bool> {
        match purpose {
            Purpose::Fork => Ok(false),
            Purpose::Snapshot(Scope::Filesystem) => {
                if !self.poll_guest().await {
                    return Err(Error::Unresponsive(self.id()));
                }
                self.flush().await?;
                Ok(true)
            }
            // A named snapshot may one day be booted, at another size or on another engine.
            Purpose::Snapshot(_) | Purpose::Comparison | Purpose::VolumeRead => {
                Ok(self.poll_guest().await && self.try_flush().await)
            }
        }
    }

    /// Captures the running VM. The caller records the snapshot.
    pub(super) async fn capture_vm(
        &mut self,
        scope: Scope,
        is_flushed: bool,
        afterwards: AfterCapture,
    ) -> Result<Snapshot> {
        let contents = Contents {
            guest: self.current_record().guest_after(&self.head),
            lineage: self.record.lineage.clone(),
        };
        let vm = self.vm.as_mut().expect("only a running sandbox's VM is captured");
        Ok(vm.capture(Capture { scope, is_flushed, afterwards, contents }).await?)
    }

    /// Saves `snapshot` in the record as the sandbox's head, its latest capture. Only then may the VM's
    /// next capture build on it.
    pub(super) async fn make_head(&mut self, snapshot: Snapshot) -> Result<()> {
        self.make_head_with(snapshot, |_| {}).await
    }

    /// Like [`make_head`](Self::make_head), and makes `change` to the record in the same write.
    pub(super) async fn make_head_with(
        &mut self,
        snapshot: Snapshot,
        change: impl FnOnce(&mut Record),
    ) -> Result<()> {
        let change = |record: &mut Record| {
            record.head = snapshot.id;
            change(record);
        };
        self.update(change).await?;
        self.head = snapshot;
        if let Some(vm) = &mut self.vm {
            vm.acknowledge(&self.head).await;
        }
        Ok(())
    }

    /// Has the guest write its cache to its disk, for a request that is of no use without that.
    pub(super) async fn flush(&self) -> Result<()> {
        match self.flush_within(REQUIRED_FLUSH_TIMEOUT).await {
            Err(Error::Runtime(cause)) if cause.is_timeout() => Err(Error::Unresponsive(self.id())),
            outcome => outcome,
        }
    }

    /// Flushes if it can, for callers that can fall back to a snapshot with memory. Returns true on success.
    pub(super) async fn try_flush(&self) -> bool {
        self.flush_within(OPTIONAL_FLUSH_TIMEOUT).await.is_ok()
    }

    async fn flush_within(&self, timeout: Duration) -> Result<()> {
        let Some(vm) = &self.vm else { return Ok(()) };
        Ok(self.unless_killed(vm.flush(timeout)).await??)
    }
}
