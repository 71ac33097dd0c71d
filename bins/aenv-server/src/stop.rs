//! `aenv-server stop`.
//!
//! It ends the server, if there is one, and then opens the home as the next server would. So it
//! works the same whether the last one is alive or crashed.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cluster::Member;
use orchestrator::{Error, Home, Location, Orchestrator, Stage, State};
use rustix::process::{Pid, Signal, kill_process};
use sandbox_net::Network;
use serde::{Deserialize, Serialize};

use crate::host::Program;
use crate::settings::{Cluster, ExportSetting, NodeSettings};
use crate::storage;

/// How the last server opened its home, so that `stop` needs no settings of its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) program: Program,
    pub(crate) node: NodeSettings,
    /// With its credentials, which `stop` may not have in its own environment.
    pub(crate) repository: Option<Location>,
    #[serde(default)]
    pub(crate) cluster: Cluster,
}

impl Launch {
    fn path(home: &Path) -> PathBuf {
        home.join("launch.json")
    }

    pub(crate) fn save(&self, home: &Path) -> Result<()> {
        let (path, new) = (Self::path(home), home.join("launch.new"));
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&new);
        let json = serde_json::to_vec(self)?;
        let saved =
            file.and_then(|mut file| file.write_all(&json)).and_then(|()| fs::rename(&new, &path));
        saved.with_context(|| format!("cannot write {}", path.display()))
    }

    fn load(home: &Path) -> Result<Option<Self>> {
        let path = Self::path(home);
        let load = || match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
            bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }
}

pub(crate) async fn run(path: &Path) -> Result<()> {
    crate::require_root("stop")?;
    let is_home = path.join("lock").exists();
    ensure!(is_home, "no server has used {}: name its home with --home", path.display());
    let home = take_over(path).await?;
    let Some(launch) = Launch::load(home.path())? else {
        // No server has started a sandbox here since the last stop, but one may have got this far.
        storaged::Client::new(&home.run_dir()).shut_down().await?;
        Network::remove(home.instance()).await?;
        println!("Stopped; no sandbox was running.");
        return Ok(());
    };
    storage::ensure_running(&home, ExportSetting::Fuse).await?;
    let mut config = launch.node.config()?;
    config.repository = launch.repository;
    // It speaks to etcd alone, so it needs no secret.
    let cluster = Some(launch.cluster).filter(|it| !it.etcd.is_empty());
    let member = cluster.map(|it| Member::new(&it.options("unused"))).transpose()?;
    config.cluster = member.as_ref().map(Member::cluster);
    let node = Orchestrator::open(home, launch.program.engine()?, config).await?;
    let running =
        node.list().iter().filter(|sandbox| sandbox.lifecycle.state == State::Running).count();
    let stopped = match &member {
        None => node.stop().await,
        Some(member) => stop_in_cluster(&node, member).await,
    };
    stopped.context("cannot stop everything; what was not paused still runs")?;
    fs::remove_file(Launch::path(path))?;
    println!("Stopped; sandboxes paused: {running}.");
    let left = node.list().iter().filter(|sandbox| sandbox.stage < Stage::Committed).count();
    if left > 0 {
        println!("Not committed, and so only in this home until the next server has run: {left}.");
    }
    Ok(())
}

/// Other nodes then take over what is committed. What is not is left for a restart.
async fn stop_in_cluster(node: &Orchestrator, member: &Member) -> Result<(), Error> {
    let attend = async {
        tracing::warn!("cannot join the cluster: {}", member.run(node, None).await);
        std::future::pending().await
    };
    let stopped = tokio::select! {
        biased;
        never = attend => never,
        stopped = node.stop() => stopped,
    };
    member.leave(node, node.list().iter().any(|it| it.stage < Stage::Committed)).await;
    stopped
}

/// Asks the home's holder to end, and waits for it to finish what it is doing.
async fn take_over(path: &Path) -> Result<Home> {
    let deadline = Instant::now() + Duration::from_secs(600);
    let mut asked = None;
    loop {
        match Home::lock(path) {
            Err(Error::HomeInUse { pid, .. }) if Instant::now() < deadline => {
                if let Some(pid) = pid.and_then(Pid::from_raw).filter(|pid| asked != Some(*pid)) {
                    asked = Some(pid);
                    // It may have ended since it was seen. The next turn tells.
                    let _ = kill_process(pid, Signal::TERM);
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            outcome => return Ok(outcome?),
        }
    }
}
