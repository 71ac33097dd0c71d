//! The storage process: this same binary, started by the server and left running when it ends.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use orchestrator::Home;
use storaged::{Client, Server, Status};

use crate::settings::ExportSetting;

/// Its log's name in the home.
pub(crate) const LOG: &str = "storage.log";

#[derive(Args)]
pub(crate) struct Arguments {
    #[arg(long)]
    dir: PathBuf,
    #[arg(long)]
    layers: PathBuf,
    #[arg(long)]
    disk_export: ExportSetting,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let exporter = match arguments.disk_export {
        ExportSetting::Fuse => None,
        ExportSetting::Ublk => Some((blockdev_ublk::exporter()?, false)),
        ExportSetting::Auto => blockdev_ublk::exporter().ok().map(|exporter| (exporter, true)),
    };
    let mut server = Server::bind(&arguments.dir, &arguments.layers)?;
    if let Some((exporter, fall_back)) = exporter {
        server = server.with_disk_exporter(exporter, fall_back);
    }
    Ok(server.serve()?)
}

/// Starts the home's storage process, unless it has one.
pub(crate) async fn ensure_running(home: &Home, export: ExportSetting) -> Result<Status> {
    let client = Client::new(&home.run_dir());
    if client.is_running() {
        return Ok(client.status().await?);
    }
    let log_path = home.path().join(LOG);
    let log = File::options().append(true).create(true).open(&log_path)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("storage").arg("--dir").arg(home.run_dir()).arg("--layers").arg(home.store_dir());
    command
        .arg("--disk-export")
        .arg(export.to_possible_value().context("no such export")?.get_name());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    // Its own process group keeps it from the Ctrl-C that ends the server.
    command.env_remove("AENV_API_KEY").current_dir("/").process_group(0);
    let mut child = command.spawn().context("cannot start the storage process")?;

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
