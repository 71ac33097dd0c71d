//! Makes a template of a finished disk: a fresh guest on it, with the start command running.

use std::time::Duration;

use envd_proto::build::Task;
use node_store::Snapshot;
use tokio::time::timeout;
use vm_runtime::{Agent, StartupLog, run_startup_commands};

use super::{Run, State};
use crate::error::Result;
use crate::journal::Journal;
use crate::record::FINALIZE;

const WARM_UP_TIMEOUT: Duration = Duration::from_secs(30);

impl Run {
    pub(super) async fn finish(&self, mut state: State) -> Result<Snapshot> {
        let mut vm = self.start_working_vm(&state).await?;
        vm.configure(&state.guest, None).await?;
        let start = self.plan.start.as_deref();
        let ready = self.plan.ready.as_deref();
        if start.is_none() && ready.is_none() {
            // Loads the shell into the memory that the template's sandboxes share. An image need not have a shell.
            let _ = timeout(WARM_UP_TIMEOUT, vm.agent.run_script(":")).await;
        }
        run_startup_commands(&vm.agent, start, ready, &*self.journal).await?;
        self.warm_files(&vm.agent, &state.guest).await?;
        self.warn_if_disk_is_short(&vm.agent).await?;
        self.journal.info(FINALIZE, "Saving the template");
        vm.agent.task(Task::Checkpoint).await?;
        state.guest.start_command.clone_from(&self.plan.start);
        state.guest.ready_command.clone_from(&self.plan.ready);
        vm.finish(state.guest).await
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

    fn output(&self, line: &str) {
        self.add_output(FINALIZE, line);
    }
}
