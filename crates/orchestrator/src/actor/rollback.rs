//! Gives a sandbox the state of a snapshot, and keeps its identity.
//!
//! The new VM starts beside the old one, which runs on until the record names the new one. So if any part of
//! this fails, the sandbox is as it was.

use node_store::Snapshot;
use node_tasks::warn_if_failed;
use sandbox_model::{
    LogEntry, Record, RestorePoint, Scope, extend_lineage, limits, mounts_in_state,
};
use snapshot_repo::Name;

use super::{IfServiceFails, SandboxActor};
use crate::egress::check_guest;
use crate::error::Result;

impl SandboxActor {
    pub(super) async fn roll_back(&mut self, name: Name, target: Snapshot) -> Result<()> {
        check_guest(&self.record.sandbox.egress, &target.guest)?;
        let restore_point = RestorePoint::now(target.id);
        let mut next = self.record.clone();
        next.replace_head(&target);
        next.sandbox.volumes = mounts_in_state(&next.sandbox.volumes, &target)?;
        self.deps.mounter.check_rollback(&next.sandbox, &self.head, &target).await?;
        next.reset_incidents(&target);
        next.begin_timeline();
        next.restore_point = Some(restore_point);
        next.named_restore_point = Some((name.clone(), restore_point));
        next.lineage = extend_lineage(&target.lineage, target.id);
        next.env_vars = target.guest.env_vars.clone().into_iter().chain(next.env_vars).collect();
        limits::check_variables(&next.env_vars)?;
        if self.vm.is_some() {
            self.replace_vm(next, target).await?;
        } else {
            self.replace_pause(next, target).await?;
        }
        self.handle.incidents.replace(self.record.sandbox.incidents.clone());
        self.log(LogEntry::lifecycle("rolled back").with("snapshot", name)).await;
        Ok(())
    }

    async fn replace_vm(&mut self, mut next: Record, target: Snapshot) -> Result<()> {
        let admission = &self.deps.admission;
        let origin = self.deps.origins.for_copy(&target, &next).await?;
        let permit = self.unless_killed(admission.permits.acquire()).await?;
        let reservation = admission.reservations.force(origin.machine);
        let start = self.start_vm(permit, &origin, &next, IfServiceFails::for_copy_of(&target));
        // The old guest is polled meanwhile, so that its last commands stay in the log.
        let (started, _) = tokio::join!(start, self.poll_guest());
        let (new_vm, head) = started?;
        next.place(new_vm.placement(), &origin, head.id);
        if let Err(error) = self.update(|record| *record = next).await {
            new_vm.end().await;
            return Err(error);
        }
        warn_if_failed(
            "find the log's place",
            self.handle.monitor.skip_old_events(new_vm.handle().as_ref()).await,
        );
        let old_vm = self.vm.replace(new_vm);
        self.head = head;
        self.show();
        if let Some(old_vm) = old_vm {
            old_vm.end().await;
        }
        self.reservation = Some(reservation);
        Ok(())
    }

    async fn replace_pause(&mut self, mut next: Record, target: Snapshot) -> Result<()> {
        self.deps.runtime.check_restorable(&target)?;
        // The resume attaches the volumes that `target` lacks, so find out now whether it can.
        self.deps.mounter.missing(&next.sandbox, &target).await?;
        next.sandbox.lifecycle.saved =
            if target.has_memory() { Scope::Full } else { Scope::Filesystem };
        next.rolled_back = true;
        self.deps.snapshots.sync(&target).await?;
        self.update(|record| *record = next).await?;
        // An idle sandbox keeps a reservation, and the target may have another size.
        if self.reservation.is_some() {
            self.reservation = Some(self.deps.admission.reservations.force(target.machine));
        }
        self.head = target;
        self.lingering = None;
        self.show();
        Ok(())
    }
}
