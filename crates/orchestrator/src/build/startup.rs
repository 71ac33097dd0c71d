//! Runs a template's start command and waits for its ready command: at the end of its build, and after
//! every boot. A failure of either command is [`Error::Invalid`].

use std::time::Duration;

use envd_proto::build::Task;
use envd_proto::control::Init;
use tokio::time::{sleep, timeout};

use super::agent::{Agent, succeeded};
use super::journal::{Journal, Transcript};
use super::record::{FINALIZE, plainly};
use crate::error::{Error, Result};
use crate::instance::Instance;
use crate::node::Node;

/// These three are E2B's.
const DEFAULT_WAIT: Duration = Duration::from_secs(20);
const READY_EVERY: Duration = Duration::from_secs(2);
const READY_LIMIT: Duration = Duration::from_secs(600);
/// The first tries of a ready command come sooner, since a client may be waiting for the boot.
const FIRST_RETRY: Duration = Duration::from_millis(100);
const IDLE_POLL: Duration = Duration::from_millis(200);

pub(crate) async fn start_after_boot(
    node: &Node,
    booted: &Instance,
    identity: &Init,
) -> Result<()> {
    let guest = &booted.origin.guest;
    let startup =
        Startup { agent: &Agent::new(node, booted, identity), journal: &Journal::default() };
    startup.run(guest.start_command.as_deref(), guest.ready_command.as_deref()).await
}

pub(super) struct Startup<'a> {
    pub(super) agent: &'a Agent,
    pub(super) journal: &'a Journal,
}

impl Startup<'_> {
    pub(super) async fn run(&self, start: Option<&str>, ready: Option<&str>) -> Result<()> {
        match (start, ready) {
            (Some(start), _) => self.start(start, ready).await,
            (None, Some(ready)) => self.await_ready(ready).await,
            (None, None) => Ok(()),
        }
    }

    async fn start(&self, start: &str, ready: Option<&str>) -> Result<()> {
        self.journal.info(FINALIZE, format!("Starting {start:.200}"));
        let failed =
            |error| Error::Invalid(format!("the start command failed: {}", plainly(error)));
        let process = self.agent.shell(start, true).await?;
        let mut envd = self.agent.connect().await?;
        let (mut running, _) = self.agent.start(&mut envd, process).await.map_err(failed)?;
        let follow = async {
            let mut transcript = Transcript::new(Some((self.journal, FINALIZE)));
            let exit = self.agent.follow(&mut running, &mut transcript).await?;
            succeeded(&exit, &transcript.finish()).map_err(failed)
        };
        let wait = async {
            match (ready, ready.map_or(Some(DEFAULT_WAIT), seconds_of_sleep)) {
                (Some(ready), None) => self.await_ready(ready).await.map(|()| false),
                (_, time) => self.sleep_unless_idle(time.unwrap_or_default()).await,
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

    async fn await_ready(&self, ready: &str) -> Result<()> {
        self.journal.info(FINALIZE, format!("Waiting until this succeeds: {ready:.200}"));
        let process = self.agent.shell(ready, true).await?;
        let failed =
            |error| Error::Invalid(format!("the ready command failed: {}", plainly(error)));
        let mut last = "it never ended".to_owned();
        let tries = async {
            let mut interval = FIRST_RETRY;
            loop {
                let mut envd = self.agent.connect().await?;
                let mut transcript = Transcript::new(None);
                let (mut running, _) =
                    self.agent.start(&mut envd, process.clone()).await.map_err(failed)?;
                let exit = self.agent.follow(&mut running, &mut transcript).await?;
                match succeeded(&exit, &transcript.finish()) {
                    Ok(()) => return Ok(()),
                    Err(error) => last = error.to_string(),
                }
                sleep(interval).await;
                interval = READY_EVERY.min(2 * interval);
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

    /// Many a start command is an image's `CMD ["bash"]`, which ends at once. Returns true if all has ended.
    async fn sleep_unless_idle(&self, time: Duration) -> Result<bool> {
        let until_idle = async {
            while !self.agent.task(Task::IsIdle).await? {
                sleep(IDLE_POLL).await;
            }
            Ok(true)
        };
        timeout(time, until_idle).await.unwrap_or(Ok(false))
    }
}

/// The SDKs' way to wait for a fixed time.
fn seconds_of_sleep(command: &str) -> Option<Duration> {
    Some(Duration::from_secs(command.strip_prefix("sleep ")?.parse().ok()?).min(READY_LIMIT))
}
