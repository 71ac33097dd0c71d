//! Makes a template of a finished disk: a fresh guest on it, with its services running.

use std::time::Duration;

use envd_proto::build::Task;
use node_store::Snapshot;
use sandbox_model::limits;
use snapshot_repo::{Guest, OwnStart};
use tokio::time::timeout;
use vm_runtime::{Agent, StartupLog, start_container, start_services};

use super::{Run, State, bashrc};
use crate::build_vm::{BuildVm, Mode};
use crate::error::Result;
use crate::journal::Journal;
use crate::plan::MainService;
use crate::record::FINALIZE;

const WARM_UP_TIMEOUT: Duration = Duration::from_secs(30);

impl Run {
    pub(super) async fn finish(&self, mut state: State) -> Result<Snapshot> {
        let mut vm = self.start_working_vm(&state, Mode::Working).await?;
        let guest = &mut state.guest;
        guest.start_command.clone_from(&self.plan.start);
        guest.ready_command.clone_from(&self.plan.ready);
        vm.configure(guest, None).await?;
        if let Some(main) = &self.plan.main_service {
            self.enter_main_service(main, guest, &mut vm).await?;
        } else {
            guest.own_start = self.own_start(guest)?;
            bashrc::activate_for_all(&vm.agent, guest).await?;
            vm.agent.task(Task::KillAll).await?;
            start_container(&vm.agent, &guest.own_start, &*self.journal).await?;
        }
        // Loads the shell into the memory that the template's sandboxes share. An image need not have a shell.
        let _ = timeout(WARM_UP_TIMEOUT, vm.agent.run_script(":")).await;
        start_services(&vm.agent, guest, &*self.journal).await?;
        self.warm_files(&vm.agent, guest).await?;
        self.warn_if_disk_is_short(&vm.agent).await?;
        let product = if self.plan.is_engine { "container engine" } else { "template" };
        self.journal.info(FINALIZE, format!("Saving the {product}"));
        vm.agent.task(Task::Checkpoint).await?;
        vm.finish(state.guest).await
    }

    /// Starts a Compose project, and has commands run as they would in `docker compose exec`.
    async fn enter_main_service(
        &self,
        main: &MainService,
        guest: &mut Guest,
        vm: &mut BuildVm,
    ) -> Result<()> {
        guest.own_start = OwnStart::default();
        guest.own_start.container_launcher = Some(main.launcher.clone());
        start_container(&vm.agent, &guest.own_start, &*self.journal).await?;
        limits::check_variables(&main.config.env)?;
        guest.env_vars.clone_from(&main.config.env);
        guest.built_env_vars = None;
        guest.user = Some(main.config.user.clone().unwrap_or_else(|| "0".into()));
        guest.workdir.clone_from(&main.config.workdir);
        vm.configure(guest, None).await?;
        bashrc::activate_for_all(&vm.agent, guest).await
    }

    async fn warn_if_disk_is_short(&self, agent: &Agent) -> Result<()> {
        let Some(wanted) = self.plan.min_free_mib else { return Ok(()) };
        let usage = agent.watch(agent.connect().await?.report(agent.control_key(), 0)).await?.usage;
        let free = usage.disk_total.saturating_sub(usage.disk_used) >> 20;
        if free < wanted.into() {
            self.journal.warn(
                FINALIZE,
                format!("The disk has {free} MiB free, of the {wanted} that were asked for"),
            );
        }
        Ok(())
    }
}

impl StartupLog for Journal {
    fn progress(&self, message: String) {
        self.info(FINALIZE, message);
    }

    fn warn(&self, message: String) {
        Journal::warn(self, FINALIZE, message);
    }

    fn output(&self, line: &str) {
        self.add_output(FINALIZE, line);
    }
}
