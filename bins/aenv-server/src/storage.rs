//! The storage process, which serves the VMs' disks and memory files. It is this same binary, started by the
//! server, and it keeps running after the server exits.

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

/// The name of the storage process's log file in the home.
const LOG: &str = "storage.log";
/// When the log grows past this size, it is copied to `storage.log.1` and truncated.
const MAX_LOG: u64 = 8 << 20;

#[derive(Args)]
pub(crate) struct Arguments {
    #[arg(long)]
    dir: PathBuf,
    #[arg(long)]
    layers: PathBuf,
    #[arg(long)]
    disk_export: ExportSetting,
    /// The path of the file that standard error is already redirected to. The path is used only to rotate the log.
    #[arg(long)]
    log: PathBuf,
}

impl Arguments {
    /// Returns the logger's writer factory. Each call gives standard error, after rotating the log file if it
    /// has passed [`MAX_LOG`].
    pub(crate) fn log_writer(&self) -> impl Fn() -> Stderr + use<> {
        let log = Mutex::new(self.log.clone());
        move || {
            let log = log.lock().expect("not poisoned");
            let size = rustix::fs::fstat(io::stderr()).map_or(0, |found| found.st_size);
            if size.cast_unsigned() > MAX_LOG {
                // If the disk is full, the copy fails and truncating loses the old lines. That is better than
                // having no room for new lines.
                let _ = std::fs::copy(&*log, log.with_added_extension("1"));
                let _ = rustix::fs::ftruncate(io::stderr(), 0);
            }
            io::stderr()
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // The folder's device and inode numbers distinguish this home's ublk devices from others on the host.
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

/// Restarts the storage process whenever it dies. Returns only with an error, when waiting for the process to
/// end fails.
pub(crate) async fn keep_alive(node: &Orchestrator, export: ExportSetting) -> Result<()> {
    let home = node.home();
    let client = Client::new(&node.home().run_dir());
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

/// Starts the home's storage process, waits until it answers, and returns its status. A process that is already
/// running is left as it is, and `export` is then ignored.
pub(crate) async fn ensure_running(home: &Home, export: ExportSetting) -> Result<Status> {
    let client = Client::new(&home.run_dir());
    if client.is_running() {
        return Ok(client.status().await?);
    }
    let log_path = home.path().join(LOG);
    let log = File::options().append(true).create(true).open(&log_path)?;
    // If an upgrade has replaced this program's file, its path is gone, and `/proc/self/exe` is used instead.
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
    // The process gets its own process group, so that the Ctrl-C that ends the server does not reach it.
    command.env_remove(key::KEY).env_remove(key::CLUSTER_SECRET).current_dir("/").process_group(0);
    let mut child = command.spawn().context("cannot start the storage process")?;
    // Every VM dies with the storage process, so the OOM killer should choose almost anything else first. A
    // container may forbid this write.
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
