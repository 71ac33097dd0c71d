//! What can still be done with a sandbox that has ended, until it is forgotten.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use node_store::{Logs, Records, Snapshot, Snapshots};
use node_tasks::KeyedMutex;
use sandbox_model::{
    Ended, Ending, ExitReport, LogEntry, RestorePoint, Resume, Sandbox, SandboxId, extend_lineage,
    mounts_in_state,
};
use vmm::Machine;

use crate::actor::IfServiceFails;
use crate::admission::Admission;
use crate::claims::Claims;
use crate::error::{Error, Result};
use crate::origins::Origins;
use crate::publisher::Publisher;
use crate::registry::Registry;
use crate::supervisor::{Start, Supervisor};
use crate::volumes::Users;

pub(crate) struct History {
    pub(crate) keep_endings: Duration,
    pub(crate) keep_final_disks: Duration,
    pub(crate) largest_machine: Machine,
    /// Held for an ended sandbox while its ending is restored, changed or forgotten.
    pub(crate) changing: KeyedMutex,
    pub(crate) records: Records,
    pub(crate) logs: Logs,
    pub(crate) snapshots: Snapshots,
    pub(crate) registry: Arc<Registry>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) origins: Origins,
    pub(crate) claims: Arc<dyn Claims>,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) volume_users: Arc<Users>,
}

impl History {
    /// Returns up to `count` ended sandboxes that are wanted, the latest first. `after` is the time and the id of the
    /// last sandbox of the previous page.
    pub(crate) async fn list(
        &self,
        after: Option<(Timestamp, SandboxId)>,
        count: usize,
        is_wanted: impl Fn(&Ended) -> bool,
    ) -> Result<Vec<Ended>> {
        let (mut last_time, mut last_id) = after.unwrap_or((Timestamp::MAX, "".into()));
        let mut found = Vec::new();
        while found.len() < count {
            let batch = self.records.endings_before(last_time, &last_id).await?;
            let Some(last) = batch.last() else { break };
            last_time = last.at;
            last_id = last.record.id().clone();
            found.extend(batch.into_iter().map(Ended::from).filter(&is_wanted));
        }
        found.truncate(count);
        Ok(found)
    }

    pub(crate) async fn exit_report(&self, id: &SandboxId) -> Result<ExitReport> {
        let ended = self.find(id).await?.into();
        Ok(ExitReport::new(ended, self.records.console(id).await?, self.logs.read(id).await?))
    }

    /// Runs a lost sandbox again: from the disk that its guest's reboot or panic left, or else from its restore
    /// point. If this fails, the ending stays as it was.
    pub(crate) async fn restore(&self, id: &SandboxId, how: Resume) -> Result<Sandbox> {
        let _only_change = self.changing.lock(id).await;
        let ending = self.find(id).await?;
        let disk_to_boot = if how.with_memory { None } else { ending.disk_to_boot() };
        let Ending { mut record, reason, .. } = ending;
        let not_restorable = |why: String| Error::NotRestorable { sandbox: id.clone(), why };
        let point = disk_to_boot
            .or(record.restore_point)
            .ok_or_else(|| not_restorable(reason.to_string()))?;
        if record.sandbox.lifecycle.end_of_life.is_some_and(|end| end <= Timestamp::now()) {
            return Err(not_restorable("its lifetime is over".into()));
        }
        let machine = how.size.applied_to(record.sandbox.machine, self.largest_machine)?;
        let reservation = self.admission.admit(machine).await?;
        let source = self.snapshot_of(id, point).await?;
        // Even after a boot of its disk, the sandbox keeps its restore point, for a later restore with memory.
        let _restore_point = match record.restore_point {
            Some(point) => Some(self.snapshot_of(id, point).await?),
            None => None,
        };
        record.lineage = extend_lineage(&source.lineage, source.id);
        let origin = self.origins.choose(&source, machine, &record, how.reboot).await?;
        let lifecycle = &mut record.sandbox.lifecycle;
        lifecycle.on_timeout = how.on_timeout.unwrap_or(lifecycle.on_timeout);
        record.sandbox.restores += 1;
        record.begin_timeline();
        record.sandbox.volumes = mounts_in_state(&record.sandbox.volumes, &origin)?;
        self.claims.renew(&mut record).await?;

        let mounter = &self.supervisor.deps.mounter;
        let sandbox = record.sandbox.clone();
        let _starting = mounter.note_starting(&sandbox);
        let start = async {
            let mut log_entry =
                LogEntry::lifecycle("restored").with("as_of", point.as_of).warning();
            let copies = self.volume_users.take_back(&mut record.sandbox).await?;
            if !copies.is_empty() {
                log_entry = log_entry.with("no_longer_writer_of", copies.join(", "));
            }
            let volumes = mounter.missing(&record.sandbox, &origin).await?;
            let admitted = self.admission.wait_for_start(reservation).await?;
            let start = Start { record, timeout: how.timeout, log_entry };
            self.supervisor
                .start(start, &origin, volumes.into(), admitted, IfServiceFails::Warn)
                .await
        };
        let started = start.await;
        if started.is_err() {
            mounter.release(&sandbox).await;
        }
        started
    }

    /// Notes a snapshot that became durable only after its sandbox was lost.
    pub(crate) async fn note_restore_point(
        &self,
        id: &SandboxId,
        point: RestorePoint,
    ) -> Result<()> {
        let _only_change = self.changing.lock(id).await;
        let mut ending = self.find(id).await?;
        // A sandbox without a restore point was ended on request, and must stay unrestorable.
        if ending.record.restore_point.is_none_or(|present| present.as_of >= point.as_of) {
            return Ok(());
        }
        ending.record.restore_point = Some(point);
        Ok(self.records.save_restore_point(ending).await?)
    }

    pub(crate) async fn forget(&self, id: &SandboxId) -> Result<()> {
        let _only_change = self.changing.lock(id).await;
        self.find(id).await?;
        self.records.delete_ending(id).await?;
        // In a cluster, a lost sandbox stays claimed by this node until its ending is deleted, so the claim goes now.
        self.publisher.withdraw(id.clone());
        Ok(())
    }

    /// Forgets the endings and the final disks whose time is up.
    pub(crate) async fn expire(&self) -> Result<()> {
        let ago = |age: Duration| Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
        Ok(self.records.expire(ago(self.keep_endings), ago(self.keep_final_disks)).await?)
    }

    async fn find(&self, id: &SandboxId) -> Result<Ending> {
        match self.records.ending(id).await? {
            Some(ending) => Ok(ending),
            None if self.registry.contains(id) => Err(Error::NotEnded(id.clone())),
            None => Err(Error::NoSuchSandbox(id.clone())),
        }
    }

    /// Returns the snapshot of `point`. It is missing only if the ending has just expired, so the
    /// error is `NoSuchSandbox`.
    async fn snapshot_of(&self, id: &SandboxId, point: RestorePoint) -> Result<Snapshot> {
        self.snapshots.get(point.snapshot).await?.ok_or_else(|| Error::NoSuchSandbox(id.clone()))
    }
}
