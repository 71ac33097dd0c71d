//! Starts a new sandbox from a template or a snapshot.

use std::sync::Arc;

use sandbox_model::{LogEntry, NewSandbox, Record, Sandbox, limits};
use template_builder::Templates;
use vm_runtime::SparePool;
use vmm::Machine;

use crate::actor::IfServiceFails;
use crate::admission::Admission;
use crate::egress::{EgressChecker, check_guest};
use crate::error::Result;
use crate::origins::Origins;
use crate::supervisor::{Start, Supervisor};

pub(crate) struct Creator {
    pub(crate) node_id: Arc<str>,
    pub(crate) largest_machine: Machine,
    pub(crate) templates: Arc<Templates>,
    pub(crate) egress: Arc<EgressChecker>,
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
        let record = Record::new(&self.node_id, name.clone(), &template, request);
        limits::check_variables(&record.env_vars)?;

        let reservation = self.admission.admit(machine).await?;
        let origin = self.origins.choose(&template, machine, &record, reboot).await?;
        let mut spare = None;
        if origin.has_memory() {
            spare = self
                .spares
                .take(&name, &origin, &record.identity(&origin.guest), &record.sandbox.egress)
                .await;
        }
        let start = Start {
            record,
            timeout,
            log_entry: LogEntry::lifecycle("created").with("template", &name),
        };
        if let Some(vm) = spare {
            return self.supervisor.start_in(start, Box::new(vm), reservation).await;
        }
        let admitted = self.admission.wait_for_start(reservation).await?;
        self.supervisor
            .start(start, &origin, admitted, IfServiceFails::for_copy_of(&template))
            .await
    }
}
