//! The storage process: this same binary, started by the server and left running when it ends.

use std::fs::File;
use std::io::{self, Stderr};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use orchestrator::{Home, Orchestrator};
use storaged::{Client, Server, Status};

use crate::key;
use crate::settings::ExportSetting;

/// Its log's name in the home.
const LOG: &str = "storage.log";
/// A log that is larger takes the place of `storage.log.1`, and starts anew.
const MAX_LOG: u64 = 8 << 20;

#[derive(Args)]
pub(crate) struct Arguments {
    #[arg(long)]
    dir: PathBuf,
    #[arg(long)]
    layers: PathBuf,
    #[arg(long)]
    disk_export: ExportSetting,
    /// The file that standard error appends to.
    #[arg(long)]
    log: PathBuf,
}

impl Arguments {
    /// Gives standard error for each line of the log, and keeps its file within [`MAX_LOG`].
    pub(crate) fn log_writer(&self) -> impl Fn() -> Stderr + use<> {
        let log = Mutex::new(self.log.clone());
        move || {
            let log = log.lock().expect("not poisoned");
            let size = rustix::fs::fstat(io::stderr()).map_or(0, |found| found.st_size);
            if size.cast_unsigned() > MAX_LOG {
                // On a full disk the old lines are lost, which is better than losing the new ones.
                let _ = std::fs::copy(&*log, log.with_added_extension("1"));
                let _ = rustix::fs::ftruncate(io::stderr(), 0);
            }
            io::stderr()
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // Tells this home's ublk devices from those of others on the host.
    let folder = arguments.dir.metadata()?;
    let owner = folder.dev().rotate_left(40) ^ folder.ino();
    let exporter = match arguments.disk_export {
        ExportSetting::Fuse => None,
        ExportSetting::Ublk => Some((blockdev_ublk::exporter(owner)?, false)),
        ExportSetting::Auto => blockdev_ublk::exporter(owner).ok().map(|exporter| (exporter, true)),
    };
    let mut server = Server::bind(&arguments.dir, &arguments.layers)?;
    blockdev_ublk::remove_leftovers(owner);
    if let Some((exporter, fall_back)) = exporter {
        server = server.with_disk_exporter(exporter, fall_back);
    }
    Ok(server.serve()?)
}

/// Starts another whenever the storage process dies. It returns only if it cannot watch it.
pub(crate) async fn keep_alive(node: &Orchestrator, export: ExportSetting) -> Result<()> {
    let (home, client) = (node.home(), Client::new(&node.home().run_dir()));
    loop {
        client.ended().await?;
        node.storage_died();
        let log = home.path().join(LOG);
        tracing::error!(
            "the storage process died, and the running sandboxes with it: see {}",
            log.display()
        );
        let restart = async || {
            ensure_running(home, export).await?;
            anyhow::Ok(node.storage_restarted().await?)
        };
        while let Err(error) = restart().await {
            tracing::error!("cannot restart the storage process yet: {error:#}");
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        tracing::info!("restarted the storage process");
    }
}

/// Starts the home's storage process, unless it has one.
pub(crate) async fn ensure_running(home: &Home, export: ExportSetting) -> Result<Status> {
    let client = Client::new(&home.run_dir());
    if client.is_running() {
        return Ok(client.status().await?);
    }
    let log_path = home.path().join(LOG);
    let log = File::options().append(true).create(true).open(&log_path)?;
    // An upgrade may have replaced this program's file.
    let program = std::env::current_exe()?;
    let mut command =
        Command::new(if program.exists() { &program } else { Path::new("/proc/self/exe") });
    command.arg0(program);
    command.arg("storage").arg("--dir").arg(home.run_dir()).arg("--layers").arg(home.store_dir());
    command
        .arg("--disk-export")
        .arg(export.to_possible_value().context("no such export")?.get_name());
    command.arg("--log").arg(&log_path);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    // Its own process group keeps it from the Ctrl-C that ends the server.
    command.env_remove(key::KEY).env_remove(key::CLUSTER_SECRET).current_dir("/").process_group(0);
    let mut child = command.spawn().context("cannot start the storage process")?;
    // Every VM dies with it, so the kernel should kill almost anything else first. A container may forbid this.
    let _ = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), "-900");

    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Ok(status) = client.status().await {
            std::thread::spawn(move || child.wait());
            return Ok(status);
        }
        if child.try_wait()?.is_some() {
            let log = std::fs::read_to_string(&log_path)?;
            bail!("the storage process ended: {}", log.lines().last().unwrap_or("it said nothing"));
        }
        ensure!(
            Instant::now() < deadline,
            "the storage process does not answer: see {}",
            log_path.display()
        );
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
