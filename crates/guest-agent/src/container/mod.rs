//! The container in which a sandbox's commands and file calls work, if it has one.
//!
//! Two kinds of template have one. With an init system, that is the PID 1 of a container which shares the machine's
//! files and network. With Compose, it is the container of the main service. envd itself stays in the machine, where no
//! process of the container can see it.
//!
//! A command joins the container between its fork and its exec. A file call runs on a thread of its own, which has
//! joined the container's mounts.

mod init;
mod namespaces;
mod networks;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use self::namespaces::{Container, cgroup_of};
pub(crate) use self::networks::{in_docker_networks, in_networks_of};
use crate::error::{Code, Context, Result};
use crate::login;
use crate::runtime::lock;
use crate::trust::TrustStore;

/// Knows where commands and file calls work, and keeps that place supplied with what envd gives a sandbox.
#[derive(Default)]
pub(crate) struct Workplace {
    container: Mutex<Option<Arc<Container>>>,
    /// Whether calls are refused while there is no container.
    needs_container: AtomicBool,
    /// The machine's mount points that have volumes.
    volumes: Mutex<Vec<PathBuf>>,
    pub(crate) trust: TrustStore,
}

impl Workplace {
    /// Returns the container, or `None` if calls work in the machine itself. It blocks only if the container has
    /// been restarted.
    pub(crate) fn container(&self) -> Result<Option<Arc<Container>>> {
        let last = lock(&self.container).clone();
        match last {
            Some(ended) if ended.has_ended() && ended.is_confined() => {
                let stopped =
                    || Code::FailedPrecondition.because("the sandbox's main service has stopped");
                self.adopt(ended.successor().ok_or_else(stopped)?).map(Some)
            }
            // Without its init system, the machine still has the same files.
            Some(ended) if ended.has_ended() => Ok(None),
            None if self.needs_container.load(Ordering::Relaxed) => {
                Err(Code::FailedPrecondition.because("the sandbox's main service has not started"))
            }
            running => Ok(running),
        }
    }

    pub(crate) fn require_container(&self) {
        self.needs_container.store(true, Ordering::Relaxed);
    }

    /// The PID 1 of the container, as the machine numbers it.
    pub(crate) fn init_pid(&self) -> Option<rustix::process::Pid> {
        lock(&self.container).as_ref().map(|container| container.pid)
    }

    /// Runs `work` with the container's files, or else with the machine's. This blocks.
    pub(crate) fn with_files<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match self.container()? {
            Some(container) => container.with_files(work),
            None => work(),
        }
    }

    /// Starts an init system, in whose container calls work from now on. Returns its pid. This blocks.
    pub(crate) fn start_init(&self, argv: &[String]) -> Result<u32> {
        let pid = init::start(argv)?;
        self.adopt(Container::of(pid, false).doing("find the init system")?).map(|_| pid)
    }

    /// Has calls work in the container of the process `pid`. This blocks.
    pub(crate) fn enter(&self, pid: u32) -> Result<()> {
        self.adopt(Container::of(pid, true).doing("find the container")?).map(drop)
    }

    /// Shows a volume that is mounted in the machine at the same path in the container, now and later. This blocks.
    pub(crate) fn add_volume(&self, mount_point: PathBuf) -> Result<()> {
        if let Some(container) = self.container()? {
            container.share_mount(&mount_point)?;
        }
        lock(&self.volumes).push(mount_point);
        Ok(())
    }

    fn adopt(&self, container: Container) -> Result<Arc<Container>> {
        for mount_point in lock(&self.volumes).iter() {
            container.share_mount(mount_point)?;
        }
        container.limit_tasks();
        let trust = self.trust.take_for_another_system();
        container.with_files(|| {
            login::install_scripts();
            // This fails if the root is read-only. Commands can still run, and their TLS says what it does not trust.
            let _ = trust.map(|(trust, given)| self.trust.install(&trust, &given));
            Ok(())
        })?;
        Ok(lock(&self.container).insert(Arc::new(container)).clone())
    }
}
