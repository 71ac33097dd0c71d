//! Makes a template of a finished disk: a fresh guest on it, with the start command running.

use std::time::Duration;

use envd_proto::build::Task;
use envd_proto::process::Config;
use tokio::time::{sleep, timeout};

use super::journal::Transcript;
use super::record::{FINALIZE, plainly};
use super::run::{Run, State};
use super::workshop::{Workshop, succeeded};
use crate::error::{Error, Result};
use crate::store::Snapshot;

/// These three are E2B's.
const DEFAULT_WAIT: Duration = Duration::from_secs(20);
const READY_EVERY: Duration = Duration::from_secs(2);
const READY_LIMIT: Duration = Duration::from_secs(600);
const IDLE_POLL: Duration = Duration::from_millis(200);
const WARM_UP_LIMIT: Duration = Duration::from_secs(30);

impl Run {
    pub(super) async fn finish(&self, mut state: State) -> Result<Snapshot> {
        let mut workshop = self.enter(&state).await?;
        workshop.act_as(&state.guest, None).await?;
        let (start, ready) = (self.plan.start.as_deref(), self.plan.ready.as_deref());
        match (start, ready) {
            (Some(start), _) => self.start_up(&workshop, start, ready).await?,
            (None, Some(ready)) => self.await_ready(&workshop, ready).await?,
            (None, None) => warm_up(&workshop).await,
        }
        self.check_room(&workshop).await?;
        self.journal.info(FINALIZE, "Saving the template");
        workshop.task(Task::Checkpoint).await?;
        (state.guest.start_command, state.guest.ready_command) =
            (self.plan.start.clone(), self.plan.ready.clone());
        workshop.capture(state.guest).await
    }

    async fn start_up(&self, workshop: &Workshop, start: &str, ready: Option<&str>) -> Result<()> {
        self.journal.info(FINALIZE, format!("Starting {start:.200}"));
        let failed =
            |error| Error::Invalid(format!("the start command failed: {}", plainly(error)));
        let (process, mut envd) = (workshop.shell(start, true).await?, workshop.connect().await?);
        let (mut running, _) = workshop.start(&mut envd, process).await.map_err(failed)?;
        let follow = async {
            let mut transcript = Transcript::new(Some((&self.journal, FINALIZE)));
            let exit = workshop.follow(&mut running, &mut transcript).await?;
            succeeded(&exit, &transcript.finish()).map_err(failed)
        };
        let wait = async {
            match (ready, ready.map_or(Some(DEFAULT_WAIT), seconds_of_sleep)) {
                (Some(ready), None) => self.await_ready(workshop, ready).await.map(|()| false),
                (_, time) => sleep_unless_idle(workshop, time.unwrap_or_default()).await,
            }
        };
        tokio::pin!(follow, wait);
        tokio::select! {
            ended = &mut follow => {
                ended?;
                wait.await.map(drop)
            }
            // If nothing runs any more, its status is about to arrive.
            is_idle = &mut wait => if is_idle? { follow.await } else { Ok(()) },
        }
    }

    async fn await_ready(&self, workshop: &Workshop, ready: &str) -> Result<()> {
        self.journal.info(FINALIZE, format!("Waiting until this succeeds: {ready:.200}"));
        let (process, mut last) = (workshop.shell(ready, true).await?, "it never ended".to_owned());
        let tries = async {
            loop {
                let (mut envd, mut transcript) = (workshop.connect().await?, Transcript::new(None));
                let (mut running, _) = workshop.start(&mut envd, process.clone()).await?;
                let exit = workshop.follow(&mut running, &mut transcript).await?;
                match succeeded(&exit, &transcript.finish()) {
                    Ok(()) => return Ok(()),
                    Err(error) => last = error.to_string(),
                }
                sleep(READY_EVERY).await;
            }
        };
        let outcome = timeout(READY_LIMIT, tries).await;
        outcome.unwrap_or_else(|_| {
            Err(Error::Invalid(format!(
                "the ready command did not succeed in {} s: {last}",
                READY_LIMIT.as_secs()
            )))
        })
    }

    async fn check_room(&self, workshop: &Workshop) -> Result<()> {
        let Some(wanted) = self.plan.min_free_mib else { return Ok(()) };
        let usage =
            workshop.watch(workshop.connect().await?.report(workshop.key(), 0)).await?.usage;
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

/// The SDKs' way to wait for a fixed time.
fn seconds_of_sleep(command: &str) -> Option<Duration> {
    Some(Duration::from_secs(command.strip_prefix("sleep ")?.parse().ok()?).min(READY_LIMIT))
}

/// Many a start command is an image's `CMD ["bash"]`, which ends at once. Says whether all has ended.
async fn sleep_unless_idle(workshop: &Workshop, time: Duration) -> Result<bool> {
    let until_idle = async {
        while !workshop.task(Task::IsIdle).await? {
            sleep(IDLE_POLL).await;
        }
        Ok(true)
    };
    timeout(time, until_idle).await.unwrap_or(Ok(false))
}

/// Brings the shell into the memory that all of the template's sandboxes share. An image need not have one.
async fn warm_up(workshop: &Workshop) {
    let run = async {
        let (process, mut envd): (Config, _) =
            (workshop.shell(":", false).await?, workshop.connect().await?);
        workshop.watch(workshop.start(&mut envd, process).await?.0.output()).await
    };
    let _ = timeout(WARM_UP_LIMIT, run).await;
}
