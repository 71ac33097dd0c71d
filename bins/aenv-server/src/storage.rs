//! The storage process, which serves the VMs' disks and memory files. It is this same binary, started by the
//! server, and it keeps running after the server exits.

use std::fs::File;
use std::io::{self, Stderr};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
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
    let errands = storaged::holder_errands(&arguments.dir)?;
    let ublk = || blockdev_ublk::exporter_with(owner, errands.clone());
    let exporter = match arguments.disk_export {
        ExportSetting::Fuse => None,
        ExportSetting::Ublk => Some((ublk()?, false)),
        ExportSetting::Auto => ublk().ok().map(|exporter| (exporter, true)),
    };
    let mut holder = crate::own_program()?;
    holder.arg("hold-exports").arg(&arguments.dir);
    let mut server = Server::bind_with_holder(&arguments.dir, &arguments.layers, holder)?;
    match server.take_over(ublk) {
        Ok(disks) => blockdev_ublk::remove_leftovers_except(owner, &disks),
        Err(error) => {
            std::mem::forget(server);
            return Err(error.into());
        }
    }
    if let Some((exporter, fall_back)) = exporter {
        server = server.with_disk_exporter(exporter, fall_back);
    }
    Ok(server.serve()?)
}

const START_TIMEOUT: Duration = Duration::from_secs(60);
const RESTART_INTERVAL: Duration = Duration::from_millis(500);

/// The storage process of one home, as a server sees it.
pub(crate) struct StorageProcess {
    client: Client,
    run_dir: PathBuf,
    store_dir: PathBuf,
    log: PathBuf,
    export: ExportSetting,
}

impl StorageProcess {
    /// `export` is for any process that has to be started.
    pub(crate) fn of(home: &Home, export: ExportSetting) -> Self {
        let run_dir = home.run_dir();
        Self {
            client: Client::new(&run_dir),
            run_dir,
            store_dir: home.store_dir(),
            log: home.path().join(LOG),
            export,
        }
    }

    /// Restarts the process whenever it dies, and tells `node`. Returns only with an error, when waiting for the
    /// process to end fails.
    ///
    /// `exports_id` is from the [`Status`] of the process that runs now.
    pub(crate) async fn keep_alive(
        &self,
        node: &Orchestrator,
        mut exports_id: Option<String>,
    ) -> Result<()> {
        loop {
            self.client.ended().await?;
            tracing::error!("the storage process died: see {}", self.log.display());
            while let Err(error) = self.restart(node, &mut exports_id).await {
                tracing::error!("cannot restart the storage process yet: {error:#}");
                tokio::time::sleep(RESTART_INTERVAL).await;
            }
        }
    }

    async fn restart(&self, node: &Orchestrator, exports_id: &mut Option<String>) -> Result<()> {
        if !self.client.has_holder() {
            node.storage_died();
        }
        let status = self.ensure_running().await?;
        // If the new process dies too, the node's requests to it wait for the next one. Only this task can start that.
        tokio::select! {
            outcome = Self::introduce(node, status, exports_id) => outcome,
            _ = self.client.ended() => bail!("the new one has died too"),
        }
    }

    /// Tells `node` of a new process, which has this `status`. `exports_id` is that of the last one that it knew.
    async fn introduce(
        node: &Orchestrator,
        status: Status,
        exports_id: &mut Option<String>,
    ) -> Result<()> {
        if status.exports_id == *exports_id {
            tracing::info!("a new storage process has taken over the running sandboxes");
            return Ok(node.storage_taken_over().await?);
        }
        node.storage_died();
        node.storage_restarted().await?;
        *exports_id = status.exports_id;
        tracing::error!(
            "restarted the storage process; the running sandboxes were lost with the last one"
        );
        Ok(())
    }

    /// Does `work`, which starts or stops a node. If the process dies meanwhile, another takes over its exports.
    pub(crate) async fn keep_during<T>(&self, work: impl Future<Output = T>) -> T {
        let replace = async {
            // A process that is shut down on purpose ends its holder first.
            while self.client.ended().await.is_ok() && self.client.has_holder() {
                if let Err(error) = self.ensure_running().await {
                    tracing::error!("cannot restart the storage process yet: {error:#}");
                    tokio::time::sleep(RESTART_INTERVAL).await;
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            outcome = work => outcome,
            never = replace => never,
        }
    }

    /// Starts the process, unless it is already running. One that runs another build is replaced, if its guests can
    /// survive that.
    pub(crate) async fn ensure_running(&self) -> Result<Status> {
        let deadline = Instant::now() + START_TIMEOUT;
        while self.client.is_running() {
            match self.client.status_now().await {
                Ok(status) if !should_replace(&status) => return Ok(status),
                Ok(_) => {
                    tracing::info!("replacing the storage process, which runs another build");
                    self.client.make_way().await?;
                }
                // It is dying, or does not listen yet.
                Err(_) if Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(5)).await
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.start().await
    }

    async fn start(&self) -> Result<Status> {
        let deadline = Instant::now() + START_TIMEOUT;
        let log = File::options().append(true).create(true).open(&self.log)?;
        let mut command = crate::own_program()?;
        command.arg("storage").arg("--dir").arg(&self.run_dir).arg("--layers").arg(&self.store_dir);
        command
            .arg("--disk-export")
            .arg(self.export.to_possible_value().context("no such export")?.get_name());
        command.arg("--log").arg(&self.log);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // The process gets its own process group, so that the Ctrl-C that ends the server does not reach it.
        command
            .env_remove(key::KEY)
            .env_remove(key::CLUSTER_SECRET)
            .env_remove(key::SECRETS_KEY)
            .current_dir("/")
            .process_group(0);
        let mut child = command.spawn().context("cannot start the storage process")?;
        // Every VM waits while there is no storage process, so the OOM killer should choose almost anything else first. A
        // container may forbid this write.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), "-900");

        loop {
            if let Ok(status) = self.client.status_now().await {
                std::thread::spawn(move || child.wait());
                return Ok(status);
            }
            if child.try_wait()?.is_some() {
                let log = std::fs::read_to_string(&self.log)?;
                bail!(
                    "the storage process ended: {}",
                    log.lines().last().unwrap_or("it said nothing")
                );
            }
            ensure!(
                Instant::now() < deadline,
                "the storage process does not answer: see {}",
                self.log.display()
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

/// Whether a process runs another build than this one, and this one can take over all of its exports.
fn should_replace(status: &Status) -> bool {
    let can_serve_disks =
        || status.disk_export == blockdev::Kind::Fuse || blockdev_ublk::exporter(0).is_ok();
    status.exports_id.is_some() && status.program != storaged::program_id() && can_serve_disks()
}
