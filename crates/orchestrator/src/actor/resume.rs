//! From paused to running. If any part of it fails, the sandbox stays paused, with all that it had.

use node_store::Snapshot;
use node_tasks::warn_if_failed;
use sandbox_model::{Event, LogEntry, Record, Resume};
use snapshot_repo::Manifest;
use tokio::time::Instant;
use vm_runtime::{DOUBTFUL_GUEST_TIMEOUT, LingeringVm, StartPermit, Vm, VmSpec};
use vmm::Machine;

use super::{RETRY_INTERVAL, SandboxActor, save};
use crate::admission::{Admitted, Reservation};
use crate::error::{Error, Result};
use crate::origins::IfUnflushed;

/// What happens if a template's start command or ready command fails after a boot.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfServiceFails {
    /// The start fails, with the command's output.
    Refuse,
    /// The sandbox runs, and its log has a warning.
    Warn,
}

impl IfServiceFails {
    /// The choice for booting a copy of `source`. If `source` has no memory, a boot is the only way to its files, and
    /// its workload may well have broken the template's service. So a failed service then gives only a warning.
    pub(crate) fn for_copy_of(source: &Manifest) -> Self {
        if source.has_memory() { Self::Refuse } else { Self::Warn }
    }
}

/// Applies `if_fails` to a VM that has just started. Returns the VM, with any warning for the sandbox's log.
pub(crate) async fn check_service(
    vm: Box<dyn Vm>,
    if_fails: IfServiceFails,
) -> Result<(Box<dyn Vm>, Option<LogEntry>)> {
    let Some(failure) = vm.startup_failure().map(str::to_owned) else { return Ok((vm, None)) };
    if if_fails == IfServiceFails::Refuse {
        vm.end().await;
        return Err(Error::Invalid(failure));
    }
    let warning = LogEntry::lifecycle("running without its template's service")
        .with("error", failure)
        .warning();
    Ok((vm, Some(warning)))
}

/// How a paused sandbox gets a running VM.
enum Start {
    /// If the wake fails, the sandbox is restored after all.
    Wake(Box<dyn LingeringVm>),
    Restore(StartPermit),
}

impl SandboxActor {
    pub(super) async fn resume(&mut self, event: Event) -> Result<()> {
        let (request, cause) = self.resume_request(event)?;
        let machine = request.size.applied_to(self.head.machine, self.deps.largest_machine)?;
        // An idle sandbox has kept its reservation.
        let mut new_reservation = match self.reservation {
            Some(_) => None,
            None => Some(self.deps.admission.admit(machine).await?),
        };
        let origin = self.origin_for(request, machine).await?;
        let lingering = self.lingering.take().filter(|_| origin.id == self.head.id);
        let start = match lingering.filter(|vm| vm.is_kept()) {
            Some(vm) => Start::Wake(vm),
            None => {
                self.deps.transfers.prefetch_in_background(&origin);
                Start::Restore(self.wait_for_start(&mut new_reservation).await?)
            }
        };

        // Renewing the claim gives the record a new epoch (version), which is saved only once the start has succeeded
        // or failed. If it were saved now, the paused record could be committed under that epoch, and would pass for
        // the present state while the sandbox runs.
        let saved_epoch = self.record.epoch;
        if self.record.is_publishable() {
            let mut renewed = self.record.clone();
            self.renew_claim(&mut renewed).await?;
            self.record.epoch = renewed.epoch;
        }
        if let Err(error) = self.run_from(start, &origin, event).await {
            if self.record.epoch != saved_epoch {
                warn_if_failed("save an epoch", save(&self.deps, &self.record, false).await);
                self.show();
            }
            return Err(error);
        }
        self.reservation = new_reservation.or(self.reservation.take());
        let message = if origin.has_memory() { "resumed" } else { "booted from its disk" };
        self.log(LogEntry::lifecycle(message).with("cause", cause)).await;
        Ok(())
    }

    /// Waits for the turn to start a VM. Only a sandbox with a `new_reservation` can be refused.
    async fn wait_for_start(
        &self,
        new_reservation: &mut Option<Reservation>,
    ) -> Result<StartPermit> {
        let admission = &self.deps.admission;
        let Some(reservation) = new_reservation.take() else {
            return self.unless_killed(admission.permits.acquire()).await;
        };
        let Admitted { permit, reservation } =
            self.unless_killed(admission.wait_for_start(reservation)).await??;
        *new_reservation = Some(reservation);
        Ok(permit)
    }

    /// Returns how to resume, and the cause for the log.
    fn resume_request(&self, event: Event) -> Result<(Resume, &'static str)> {
        match (event, &self.failed_start) {
            (Event::Resume(request) | Event::Connect(request), _) => Ok((request, "request")),
            // Otherwise each request that was waiting behind a failed start would repeat that start.
            (_, Some((failed_at, why))) if failed_at.elapsed() < RETRY_INTERVAL => {
                Err(Error::WakeFailed(why.clone()))
            }
            (Event::AutoResume, _) => Ok((Resume::default(), "room")),
            _ => Ok((Resume::default(), "traffic")),
        }
    }

    async fn origin_for(&self, request: Resume, machine: Machine) -> Result<Snapshot> {
        if request.reboot || !self.head.has_memory() {
            return Ok(self
                .deps
                .origins
                .disk_only(&self.head, machine, &self.record, IfUnflushed::LoseWrites)
                .await?);
        }
        if machine != self.head.machine {
            return Err(Error::Invalid(
                "a sandbox changes its size only by a boot: resume it without its memory".into(),
            ));
        }
        Ok(self.head.clone())
    }

    async fn run_from(&mut self, start: Start, origin: &Snapshot, event: Event) -> Result<()> {
        let started = self.wake_or_restore(start, origin).await;
        // A storage process that is down is replaced within moments, so that failure does not delay the next try.
        let lasting_failure = started.as_ref().err().filter(|error| !error.is_storage_down());
        self.failed_start = lasting_failure.map(|error| (Instant::now(), error.with_causes()));
        let (vm, head) = started?;
        if let Err(error) = self.save_as_running(event, vm.as_ref(), origin, &head).await {
            vm.end().await;
            return Err(error);
        }
        self.head = head;
        self.vm = Some(vm);
        self.handle.incidents.set_to_blame_for_shortage(false);
        Ok(())
    }

    async fn wake_or_restore(
        &self,
        start: Start,
        origin: &Snapshot,
    ) -> Result<(Box<dyn Vm>, Snapshot)> {
        let permit = match start {
            Start::Wake(vm) => match vm.wake(origin, &self.spec_for(origin, &self.record)).await {
                Some(vm) => return Ok((vm, origin.clone())),
                None => self.wait_for_start(&mut None).await?,
            },
            Start::Restore(permit) => permit,
        };
        self.start_vm(permit, origin, &self.record, IfServiceFails::Warn).await
    }

    fn spec_for(&self, origin: &Snapshot, record: &Record) -> VmSpec {
        let mut spec = VmSpec::new(record.identity(&origin.guest), record.sandbox.egress.clone());
        spec.is_origin_shared = record.lineage.contains(&origin.id);
        spec.cancelled = self.handle.kill_requested();
        spec.starting = self.handle.starting_vm.clone();
        spec
    }

    /// Starts a VM from `origin` as the sandbox of `record`, and returns it with the sandbox's head. A kill cancels
    /// the start.
    pub(super) async fn start_vm(
        &self,
        permit: StartPermit,
        origin: &Snapshot,
        record: &Record,
        if_service_fails: IfServiceFails,
    ) -> Result<(Box<dyn Vm>, Snapshot)> {
        let mut spec = self.spec_for(origin, record);
        spec.volumes = self.deps.mounter.missing(&record.sandbox, origin).await?.into();
        // A guest that did not answer before its pause may only have been slow. So it is tried, with a short timeout.
        let is_doubtful = record.sandbox.unresponsive_at_pause && origin.has_memory();
        if is_doubtful {
            spec.guest_timeout = DOUBTFUL_GUEST_TIMEOUT;
        }
        let vm =
            self.deps.runtime.restore(permit, origin, spec).await.map_err(|error| match error {
                vm_runtime::Error::Cancelled => Error::NoSuchSandbox(self.id()),
                _ if is_doubtful
                    && (error.is_timeout() || matches!(error, vm_runtime::Error::Envd(_))) =>
                {
                    Error::SavedUnresponsive(self.id())
                }
                other => other.into(),
            })?;
        let (vm, warning) = check_service(vm, if_service_fails).await?;
        if let Some(warning) = warning {
            self.log(warning).await;
        }
        self.deps.mounter.with_head(vm).await
    }

    async fn save_as_running(
        &mut self,
        event: Event,
        vm: &dyn Vm,
        origin: &Snapshot,
        head: &Snapshot,
    ) -> Result<()> {
        if self.record.rolled_back || !origin.has_memory() {
            self.handle.monitor.skip_old_events(vm.handle().as_ref()).await?;
        }
        // Computed again, so that the sandbox's time counts from when it runs.
        let running = self.lifecycle_after(event)?.expect("the event led to running a moment ago");
        let change = |record: &mut Record| {
            let paused = record.sandbox.lifecycle;
            if paused.auto_paused.is_none() {
                record.last_pause = Some(paused.deadline);
            }
            record.sandbox.lifecycle = running;
            record.place(vm.placement(), origin, head.id);
        };
        self.update(change).await
    }
}
