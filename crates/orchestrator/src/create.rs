//! Starts a new sandbox from a template or a snapshot.

use std::sync::Arc;

use futures_util::future::{BoxFuture, join};
use node_store::Snapshot;
use sandbox_model::{LogEntry, NewSandbox, Record, Sandbox, limits};
use template_builder::Templates;
use vm_runtime::{PendingVolumes, SparePool, Vm, VolumeToLoad};
use vmm::Machine;

use crate::actor::IfServiceFails;
use crate::admission::{Admission, Reservation};
use crate::egress::{EgressChecker, check_guest};
use crate::error::Result;
use crate::origins::Origins;
use crate::supervisor::{Start, Supervisor};
use crate::volumes::Volumes;

pub(crate) struct Creator {
    pub(crate) node_id: Arc<str>,
    pub(crate) largest_machine: Machine,
    pub(crate) templates: Arc<Templates>,
    pub(crate) egress: Arc<EgressChecker>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) origins: Origins,
    pub(crate) spares: Arc<SparePool>,
    pub(crate) supervisor: Arc<Supervisor>,
}

impl Creator {
    pub(crate) async fn create(&self, request: NewSandbox) -> Result<Sandbox> {
        let (name, template) = self.templates.resolve(&request.template).await?;
        check_guest(&request.egress, &template.guest)?;
        self.egress.check(&request.egress).await?;
        self.templates.count_start(&name);
        let machine = request.size.applied_to(template.machine, self.largest_machine)?;
        let NewSandbox { timeout, reboot, .. } = request;
        let mounts = request.volumes.clone();
        let mut record = Record::new(&self.node_id, name.clone(), &template, request);
        limits::check_variables(&record.env_vars)?;
        let planned = self.volumes.plan(&mut record.sandbox, &template, &mounts).await?;

        let reservation = self.admission.admit(machine).await?;
        let origin = self.origins.choose(&template, machine, &record, reboot).await?;
        let log_entry = LogEntry::lifecycle("created").with("template", &name);
        let if_service_fails = IfServiceFails::for_copy_of(&template);
        let start = Start { record, timeout, log_entry };
        if planned.is_empty() {
            let no_volumes = Box::pin(async { Ok(Vec::new()) });
            return self.start(start, &origin, no_volumes, reservation, if_service_fails).await;
        }

        let sandbox = start.record.sandbox.clone();
        let mounter = &self.volumes.mounter;
        let _starting = mounter.note_starting(&sandbox);
        let take = Box::pin(self.volumes.take(&sandbox, planned));
        let started =
            Box::pin(self.start(start, &origin, take, reservation, if_service_fails)).await;
        if started.is_err() {
            mounter.release(&sandbox).await;
        }
        started
    }

    /// Starts the sandbox in a spare VM if there is one, and else in a new one. It takes its volumes only once its turn has
    /// come.
    async fn start(
        &self,
        start: Start,
        origin: &Snapshot,
        take_volumes: BoxFuture<'_, Result<Vec<VolumeToLoad>>>,
        reservation: Reservation,
        if_service_fails: IfServiceFails,
    ) -> Result<Sandbox> {
        if origin.has_memory() {
            let Sandbox { template, egress, .. } = &start.record.sandbox;
            let identity = start.record.identity(&origin.guest);
            if let Some(mut vm) = self.spares.take(template, origin, &identity, egress).await {
                let add_volumes = async { Ok(vm.add_volumes(take_volumes.await?).await?) };
                if let Err(error) = add_volumes.await {
                    Box::new(vm).end().await;
                    return Err(error);
                }
                return self.supervisor.start_in(start, Box::new(vm), reservation).await;
            }
        }
        let admitted = self.admission.wait_for_start(reservation).await?;
        // Taking a volume writes to the repository, which can last as long as a restore. So the two overlap.
        let (sender, volumes) = PendingVolumes::channel();
        let take = async { take_volumes.await.map(|taken| _ = sender.send(taken)) };
        let start = self.supervisor.start(start, origin, volumes, admitted, if_service_fails);
        let (taken, started) = join(take, start).await;
        taken.and(started)
    }
}
