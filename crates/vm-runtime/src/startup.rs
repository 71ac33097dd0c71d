//! Starts what a template runs, and waits until it is ready: at the end of the template's build, and after every boot.
//!
//! The container comes first, if there is one. Then come the image's entry point and its health check, and last the
//! start command and the ready command.

mod container;
mod quiet;

use std::time::Duration;

use envd_proto::build::Task;
use envd_proto::process::{Config, StartRequest};
use snapshot_repo::{Entrypoint, Guest, HealthCheck};
use tokio::time::{Instant, sleep, timeout};

pub use self::container::start_container;
use crate::agent::Agent;
use crate::error::{Error, Result};
use crate::transcript::Transcript;

/// How long to wait after a start command that has no ready command. This and the next two values are E2B's.
const DEFAULT_WAIT: Duration = Duration::from_secs(20);
const READY_INTERVAL: Duration = Duration::from_secs(2);
const READY_TIMEOUT: Duration = Duration::from_secs(600);
/// The first pause between tries of a ready command. It doubles up to `READY_INTERVAL`, and starts short
/// since a client may be waiting for the boot.
const FIRST_READY_INTERVAL: Duration = Duration::from_millis(100);
/// How much later than the host envd gives up on a try, so that the host never sees that as an error.
const KILL_DELAY: Duration = Duration::from_secs(5);
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Where the progress of the commands is reported. `()` reports nothing.
pub trait StartupLog: Sync {
    /// Says what is being done.
    fn progress(&self, _message: String) {}

    /// Says that something may not be as the user meant it.
    fn warn(&self, _message: String) {}

    /// Takes one line of the start command's output.
    fn output(&self, _line: &str) {}
}

impl StartupLog for () {}

/// Starts the entry point and the start command of `guest` and leaves them running, then tries the health check and
/// the ready command until they succeed. With nothing to try, it waits 20 seconds, or until no command's process is
/// left, and for an entry point also until the guest is quiet. If something fails meanwhile, or has not succeeded in
/// ten minutes, the error is [`Error::CommandFailed`].
pub async fn start_services(agent: &Agent, guest: &Guest, log: &dyn StartupLog) -> Result<()> {
    let startup = Startup { agent, guest, log };
    match &guest.own_start.entrypoint {
        Some(entrypoint) => Box::pin(startup.run_entrypoint(entrypoint)).await,
        None => Box::pin(startup.run_commands()).await.map(drop),
    }
}

struct Startup<'a> {
    agent: &'a Agent,
    guest: &'a Guest,
    log: &'a dyn StartupLog,
}

/// How the wait for a service ended.
#[derive(PartialEq)]
enum Waited {
    /// The service is taken to be up.
    Ready,
    /// Every command in the guest has ended, with all the processes that it started.
    NothingRuns,
}

impl Startup<'_> {
    async fn run_entrypoint(&self, Entrypoint { argv, health_check }: &Entrypoint) -> Result<()> {
        self.log.progress(format!("Starting the entry point: {:.200}", argv.join(" ")));
        let wait = async {
            if let Some(HealthCheck { argv, timeout_ms }) = health_check {
                self.log.progress(format!("Waiting for the health check: {:.200}", argv.join(" ")));
                let limit = Duration::from_millis(*timeout_ms).min(READY_TIMEOUT);
                self.retry("the health check", self.program(argv), limit).await?;
            } else if self.guest.start_command.is_some() || self.guest.ready_command.is_none() {
                let waited = self.wait_without_health_check().await?;
                if self.guest.start_command.is_none() {
                    return Ok(waited);
                }
            }
            Box::pin(self.run_commands()).await
        };
        self.run_service("the entry point", self.program(argv), wait).await.map(drop)
    }

    /// Runs the start command and the ready command.
    async fn run_commands(&self) -> Result<Waited> {
        let ready = self.guest.ready_command.as_deref();
        match (&self.guest.start_command, ready) {
            (Some(start), _) => {
                self.log.progress(format!("Starting {start:.200}"));
                self.run_service(
                    "the start command",
                    self.shell(start).await?,
                    self.wait_for_service(ready),
                )
                .await
            }
            (None, Some(ready)) => self.wait_until_ready(ready).await,
            (None, None) => Ok(Waited::Ready),
        }
    }

    /// Starts `process`, and then awaits `wait`. It fails at once if the process fails meanwhile.
    async fn run_service(
        &self,
        title: &str,
        process: Config,
        wait: impl Future<Output = Result<Waited>>,
    ) -> Result<Waited> {
        let mut process = StartRequest::new(process);
        process.service = true;
        let mut envd = self.agent.connect().await?;
        let (mut running, _) =
            self.agent.start(&mut envd, process).await.map_err(|error| failed(title, &error))?;
        let exit = async {
            let transcript = Transcript::new(|line| self.log.output(line));
            match self.agent.wait_for_success(&mut running, transcript).await {
                Err(error @ Error::CommandFailed(_)) => Err(failed(title, &error)),
                other => other,
            }
        };
        tokio::pin!(exit, wait);
        tokio::select! {
            exited = &mut exit => {
                exited?;
                wait.await
            }
            waited = &mut wait => match waited? {
                // The command's exit status is about to arrive.
                Waited::NothingRuns => exit.await.map(|()| Waited::NothingRuns),
                Waited::Ready => Ok(Waited::Ready),
            },
        }
    }

    async fn wait_for_service(&self, ready: Option<&str>) -> Result<Waited> {
        let Some(ready) = ready else { return self.sleep_unless_idle(DEFAULT_WAIT).await };
        match duration_of_sleep(ready) {
            Some(time) => self.sleep_unless_idle(time).await,
            None => self.wait_until_ready(ready).await,
        }
    }

    async fn wait_until_ready(&self, ready: &str) -> Result<Waited> {
        self.log.progress(format!("Waiting until this succeeds: {ready:.200}"));
        self.retry("the ready command", self.shell(ready).await?, READY_TIMEOUT).await?;
        Ok(Waited::Ready)
    }

    /// Tries `process` until it succeeds. A try that takes longer than `limit` counts as failed.
    async fn retry(&self, title: &str, process: Config, limit: Duration) -> Result<()> {
        let mut last_failure = "it never ended".to_owned();
        let keep_trying = async {
            let mut interval = FIRST_READY_INTERVAL;
            loop {
                let mut envd = self.agent.connect().await?;
                let started = self
                    .agent
                    .start_with_timeout(&mut envd, process.clone(), Some(limit + KILL_DELAY))
                    .await;
                let (mut running, _) = started.map_err(|error| failed(title, &error))?;
                match timeout(
                    limit,
                    self.agent.wait_for_success(&mut running, Transcript::new(|_| {})),
                )
                .await
                {
                    Ok(Err(Error::CommandFailed(message))) => last_failure = message,
                    Ok(outcome) => return outcome,
                    Err(_) => last_failure = format!("it took longer than {limit:?}"),
                }
                sleep(interval).await;
                interval = READY_INTERVAL.min(2 * interval);
            }
        };
        let outcome = timeout(READY_TIMEOUT, keep_trying).await;
        outcome.unwrap_or_else(|_| {
            let seconds = READY_TIMEOUT.as_secs();
            Err(Error::CommandFailed(format!(
                "{title} did not succeed in {seconds} s: {last_failure}"
            )))
        })
    }

    /// A process that Docker would start for the image.
    fn program(&self, argv: &[String]) -> Config {
        let mut process = Config::program(argv);
        process.cwd = Some(self.guest.workdir.clone().unwrap_or_else(|| "/".into()));
        process
    }

    async fn shell(&self, script: &str) -> Result<Config> {
        let mut process = self.agent.login_shell(script).await?;
        process.cwd = self.guest.build_workdir().map(String::from);
        Ok(process)
    }

    /// Sleeps for `time`, but ends early if no command's process is left. Many start commands are an image's
    /// `CMD ["bash"]`, which exits at once.
    async fn sleep_unless_idle(&self, time: Duration) -> Result<Waited> {
        let until_idle = async {
            while !self.agent.task(Task::IsIdle).await? {
                sleep(IDLE_POLL_INTERVAL).await;
            }
            Ok(Waited::NothingRuns)
        };
        timeout(time, until_idle).await.unwrap_or(Ok(Waited::Ready))
    }

    /// Waits as for a start command, and then until the guest is quiet.
    async fn wait_without_health_check(&self) -> Result<Waited> {
        let since = Instant::now();
        if self.sleep_unless_idle(quiet::HEAD_START).await? == Waited::NothingRuns {
            return Ok(Waited::NothingRuns);
        }
        quiet::wait(self.agent, &[], since, self.log).await?;
        Ok(Waited::Ready)
    }
}

fn failed(title: &str, error: &Error) -> Error {
    Error::CommandFailed(format!("{title} failed: {}", error.message_for_user()))
}

/// Returns the wait that the ready command `sleep N` asks for, up to `READY_TIMEOUT`, or `None` for any other
/// command. The SDKs ask for a fixed wait in this way.
fn duration_of_sleep(command: &str) -> Option<Duration> {
    Some(Duration::from_secs(command.strip_prefix("sleep ")?.parse().ok()?).min(READY_TIMEOUT))
}
