//! Makes a template of a finished disk: a fresh guest on it, with the start command running.

use std::time::Duration;

use envd_proto::build::Task;
use envd_proto::process::Config;
use tokio::time::timeout;

use super::record::FINALIZE;
use super::run::{Run, State};
use super::startup::Startup;
use super::workshop::Workshop;
use crate::error::Result;
use crate::store::Snapshot;

const WARM_UP_LIMIT: Duration = Duration::from_secs(30);

impl Run {
    pub(super) async fn finish(&self, mut state: State) -> Result<Snapshot> {
        let mut workshop = self.enter(&state).await?;
        workshop.act_as(&state.guest, None).await?;
        let (start, ready) = (self.plan.start.as_deref(), self.plan.ready.as_deref());
        if start.is_none() && ready.is_none() {
            warm_up(&workshop).await;
        }
        Startup { agent: &workshop.agent, journal: &self.journal }.run(start, ready).await?;
        self.check_room(&workshop).await?;
        self.journal.info(FINALIZE, "Saving the template");
        workshop.agent.task(Task::Checkpoint).await?;
        (state.guest.start_command, state.guest.ready_command) =
            (self.plan.start.clone(), self.plan.ready.clone());
        workshop.capture(state.guest).await
    }

    async fn check_room(&self, workshop: &Workshop) -> Result<()> {
        let Some(wanted) = self.plan.min_free_mib else { return Ok(()) };
        let usage = workshop
            .agent
            .watch(workshop.agent.connect().await?.report(workshop.agent.key(), 0))
            .await?
            .usage;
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

/// Brings the shell into the memory that all of the template's sandboxes share. An image need not have one.
async fn warm_up(workshop: &Workshop) {
    let run = async {
        let (process, mut envd): (Config, _) =
            (workshop.agent.shell(":", false).await?, workshop.agent.connect().await?);
        workshop.agent.watch(workshop.agent.start(&mut envd, process).await?.0.output()).await
    };
    let _ = timeout(WARM_UP_LIMIT, run).await;
}
