//! Starts the container in which a guest's commands work: that of its systemd, or that of a Compose service.

use std::sync::Mutex;

use envd_proto::build::Task;
use envd_proto::process::{Config, IN_MACHINE, StartRequest};
use node_tasks::lock;
use snapshot_repo::OwnStart;
use tokio::time::{Instant, sleep, timeout};

use super::{FIRST_READY_INTERVAL, READY_TIMEOUT, StartupLog, failed, quiet};
use crate::agent::Agent;
use crate::error::{Error, Result};
use crate::transcript::Transcript;

/// How the line starts in which a launcher names its container's first process.
const MAIN_PID_LINE: &str = "The main service has the pid ";
/// How each line starts in which a launcher names the first process of a service that has no health check.
const UNCHECKED_PID_LINE: &str = "A service without a health check has the pid ";
/// The further argument with which a launcher starts nothing, and only waits for its services and reports on them.
const CHECK_AGAIN: &str = "--again";
const SYSTEMD_PATHS: [&str; 2] = ["/usr/lib/systemd/systemd", "/lib/systemd/systemd"];

/// The units that are kept from starting. They would take over the console, the devices or the network, which are
/// the machine's, or hide the disk's `/tmp` under one in memory.
const MASKED_UNITS: [&str; 13] = [
    "console-getty.service",
    "getty.target",
    "networking.service",
    "NetworkManager.service",
    "NetworkManager-wait-online.service",
    "systemd-networkd.service",
    "systemd-networkd.socket",
    "systemd-networkd-wait-online.service",
    "systemd-udev-trigger.service",
    "systemd-udevd.service",
    "systemd-udevd-control.socket",
    "systemd-udevd-kernel.socket",
    "tmp.mount",
];

/// Starts the container, if there is to be one, and waits until it is ready. If it fails, or is not ready in ten
/// minutes, the error is [`Error::CommandFailed`].
pub async fn start_container(agent: &Agent, start: &OwnStart, log: &dyn StartupLog) -> Result<()> {
    let (title, outcome) = match &start.container_launcher {
        Some(argv) => ("starting the services", Box::pin(launch(agent, argv, log)).await),
        None if start.systemd => ("starting systemd", in_time(start_systemd(agent, log)).await),
        None => return Ok(()),
    };
    outcome.map_err(|error| match error {
        Error::CommandFailed(_) | Error::Envd(envd_client::Error::Refused { .. }) => {
            failed(title, &error)
        }
        other => other,
    })
}

async fn in_time(wait: impl Future<Output = Result<()>>) -> Result<()> {
    let seconds = READY_TIMEOUT.as_secs();
    let too_late = |_| Error::CommandFailed(format!("it took longer than {seconds} s"));
    timeout(READY_TIMEOUT, wait).await.map_err(too_late)?
}

/// The first processes of a launcher's containers, as it last reported them.
#[derive(Default)]
struct Pids {
    main: Option<u32>,
    unchecked: Vec<u32>,
}

async fn launch(agent: &Agent, argv: &[String], log: &dyn StartupLog) -> Result<()> {
    log.progress("Starting the services".into());
    agent.task(Task::RequireContainer).await?;
    let pids = Mutex::default();
    let outcome = run_until_quiet(agent, argv, &pids, log).await;
    // After a boot, a sandbox is of use even if one of its other services has failed.
    let Some(pid) = lock(&pids).main else {
        return outcome.and(Err(Error::CommandFailed("no container was named".into())));
    };
    outcome.and(agent.task(Task::EnterContainer(pid)).await.map(drop))
}

/// Runs the launcher, and then waits until the services that it cannot check are quiet.
async fn run_until_quiet(
    agent: &Agent,
    argv: &[String],
    pids: &Mutex<Pids>,
    log: &dyn StartupLog,
) -> Result<()> {
    let again = [argv, &[CHECK_AGAIN.into()]].concat();
    in_time(run_launcher(agent, argv, pids, log)).await?;
    let since = Instant::now();
    let mut watched = Vec::new();
    loop {
        let unchecked = lock(pids).unchecked.clone();
        // The quiet counts only if none of these services has ended or restarted meanwhile.
        if unchecked.is_empty() || unchecked == watched {
            return Ok(());
        }
        if since.elapsed() > READY_TIMEOUT {
            return Err(Error::CommandFailed(
                "a service without a health check keeps restarting".into(),
            ));
        }
        watched = unchecked;
        sleep(quiet::HEAD_START).await;
        quiet::wait(agent, &watched, since, log).await?;
        in_time(run_launcher(agent, &again, pids, log)).await?;
    }
}

async fn run_launcher(
    agent: &Agent,
    argv: &[String],
    pids: &Mutex<Pids>,
    log: &dyn StartupLog,
) -> Result<()> {
    let mut process = StartRequest::new(Config::program(argv));
    process.process.envs.insert(IN_MACHINE.into(), String::new());
    process.service = true;
    lock(pids).unchecked.clear();
    let read_line = |line: &str| {
        let pid_after = |start: &str| line.strip_prefix(start)?.parse::<u32>().ok();
        if let Some(pid) = pid_after(MAIN_PID_LINE) {
            lock(pids).main = Some(pid);
        } else if let Some(pid) = pid_after(UNCHECKED_PID_LINE) {
            lock(pids).unchecked.push(pid);
        } else {
            log.output(line);
        }
    };
    agent.run(process, Transcript::new(read_line)).await.map(drop)
}

async fn start_systemd(agent: &Agent, log: &dyn StartupLog) -> Result<()> {
    log.progress("Starting systemd".into());
    let mut argv = vec![find_systemd(agent).await?.to_owned()];
    argv.extend(MASKED_UNITS.map(|unit| format!("systemd.mask={unit}")));
    agent.task(Task::StartInit(argv)).await?;
    let root = agent.as_user("0");
    let systemctl = async |arguments: &str| {
        let mut process = Config::program(["systemctl"].into_iter().chain(arguments.split(' ')));
        process.cwd = Some("/".into());
        let output = root.output_of(process).await?;
        Ok::<_, Error>(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    loop {
        match &*systemctl("is-system-running").await? {
            "running" => return Ok(()),
            "degraded" => {
                let units = systemctl("list-units --state=failed --plain --no-legend").await?;
                log.progress("Some units have failed:".into());
                units.lines().for_each(|line| log.output(line));
                return Ok(());
            }
            state @ ("maintenance" | "stopping") => {
                return Err(Error::CommandFailed(format!("its state is {state}")));
            }
            _ if !agent.task(Task::HasContainer).await? => {
                return Err(Error::CommandFailed(
                    "it has exited, as one that needs cgroup v1 does".into(),
                ));
            }
            _ => sleep(5 * FIRST_READY_INTERVAL).await,
        }
    }
}

async fn find_systemd(agent: &Agent) -> Result<&'static str> {
    for path in SYSTEMD_PATHS {
        if agent.task(Task::Exists(path.into())).await? {
            return Ok(path);
        }
    }
    Err(Error::CommandFailed(format!("the image has no {}", SYSTEMD_PATHS[0])))
}
