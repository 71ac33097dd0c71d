//! Records an incident when the host keeps a sandbox waiting for long while a request to it is open.
//!
//! It looks only at the host: at the VMM's threads, at the storage process, and at the node itself. So
//! nothing that a guest does or says can cause an incident, or hide one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use node_tasks::Tasks;
use sandbox_model::{IncidentKind, SandboxId};
use tokio::time::{Instant, sleep, timeout};
use vm_runtime::{HostResources, VmHandle};
use vmm::{CpuReading, Obstacle};

use super::shortage::Shortage;
use crate::error::Result;
use crate::handle::SandboxHandle;
use crate::incidents::kind_of_wait;
use crate::pulse::Pulse;
use crate::registry::Registry;

/// How often each sandbox is looked at within the longest stall.
const CHECKS_PER_STALL: u32 = 10;

pub(crate) struct Watchdog {
    pub(crate) longest_stall: Duration,
    pub(crate) registry: Arc<Registry>,
    pub(crate) storage: storaged::Client,
    pub(crate) resources: HostResources,
    pub(crate) tasks: Tasks,
}

/// What is remembered of a sandbox from one round to the next.
#[derive(Default)]
struct Watch {
    cpu: Option<CpuReading>,
    stalled_since: Option<Instant>,
    /// Whether that stall has its incident. It gets only one, even if its cause changes.
    is_recorded: bool,
    /// Whether a request was open, or waiting for the guest to run.
    had_open_requests: bool,
}

/// The exports for which the storage process has an error or a long wait to report.
enum Troubled {
    These(HashSet<String>),
    /// The storage process of release 0.1.0 cannot tell, so it has to be asked about each.
    Any,
    /// The storage process did not answer.
    Unknown,
}

type Stall = (IncidentKind, &'static str);

const NO_STORAGE: Stall = (IncidentKind::StorageStall, "the storage process did not answer");
const SLOW_READ: Stall = (IncidentKind::RepositoryStall, "it waited for a read");
const SLOW_WRITE: Stall = (IncidentKind::StorageStall, "it waited for the host's disk");

/// Keeps the pulse beating, and has each standstill's incidents recorded. Never returns.
pub(crate) async fn keep_pulse(pulse: Arc<Pulse>, registry: Arc<Registry>) {
    loop {
        if pulse.has_just_stood_still() {
            registry.all().iter().for_each(SandboxHandle::note_disturbed_requests);
        }
        sleep(pulse.interval()).await;
    }
}

impl Watchdog {
    /// Never returns.
    pub(crate) async fn keep_watching(self) {
        let mut watches = HashMap::<SandboxId, Watch>::new();
        let mut disk = Shortage::default();
        loop {
            sleep(self.interval()).await;
            let mut sandboxes = self.registry.all();
            sandboxes.retain(|it| it.vm().is_some() || it.gate.has_waiting_requests());
            if sandboxes.is_empty() {
                watches.clear();
                continue;
            }
            let troubled = self.troubled_exports().await;
            let resources = self.resources.clone();
            let free_disk = self.off_thread(move || resources.free_disk()).await;
            disk.observe(&sandboxes, free_disk);
            let checks = sandboxes.iter().map(|sandbox| {
                let mut watch = watches.remove(&sandbox.id).unwrap_or_default();
                let this = &self;
                let troubled = &troubled;
                let disk = &disk;
                async move {
                    let found = this.find_stall(sandbox, &mut watch, troubled, disk, free_disk);
                    let stall = timeout(this.interval(), found).await.unwrap_or(Some(NO_STORAGE));
                    this.note(sandbox, &mut watch, stall);
                    (sandbox.id.clone(), watch)
                }
            });
            watches = join_all(checks).await.into_iter().collect();
        }
    }

    fn interval(&self) -> Duration {
        self.longest_stall / CHECKS_PER_STALL
    }

    async fn troubled_exports(&self) -> Troubled {
        match timeout(self.interval(), self.storage.troubled()).await {
            Ok(Ok(names)) => {
                // A volume's trouble counts as that of its VM's root disk, whose name ends at the dot.
                let of_root = |name: &String| name.split('.').take(1).collect();
                Troubled::These(names.iter().map(of_root).collect())
            }
            Ok(Err(storaged::Error::Refused { .. })) => Troubled::Any,
            _ => Troubled::Unknown,
        }
    }

    async fn find_stall(
        &self,
        sandbox: &SandboxHandle,
        watch: &mut Watch,
        troubled: &Troubled,
        disk: &Shortage,
        free_disk: u64,
    ) -> Option<Stall> {
        watch.had_open_requests =
            sandbox.gate.has_open_requests() || sandbox.gate.has_waiting_requests();
        // Once a VM has started, it may be the guest that is slow to wake. So it is judged like any that runs.
        let Some(vm) = sandbox.vm().or_else(|| sandbox.starting_vm.get()) else {
            let kind = kind_of_wait(sandbox.inspect(|it| it.lifecycle.auto_paused));
            return (!sandbox.incidents.is_to_blame_for_shortage())
                .then_some((kind, "it waited to run again"));
        };
        let is_troubled = match troubled {
            Troubled::These(names) => vm.exports().iter().any(|name| names.contains(name)),
            Troubled::Any => watch.had_open_requests,
            Troubled::Unknown => return Some(NO_STORAGE),
        };
        if is_troubled {
            let stalls = sandbox.incidents.check_storage(vm.as_ref()).await.stalls;
            if stalls.write {
                let is_to_blame = self.has_filled_disk(&sandbox.id, vm, disk, free_disk).await;
                sandbox.incidents.set_to_blame_for_shortage(is_to_blame);
                return (!is_to_blame)
                    .then_some((IncidentKind::DiskFull, "it waited for room on the host"));
            }
            if stalls.read {
                return Some(SLOW_READ);
            }
            if stalls.disk {
                return Some(SLOW_WRITE);
            }
        }
        if !watch.had_open_requests {
            watch.cpu = None;
            return None;
        }
        // The files under /proc that this reads never wait for a disk.
        Some(match vm.obstacle(&mut watch.cpu)? {
            Obstacle::Frozen => (IncidentKind::VmmHung, "its VMM was frozen"),
            Obstacle::Blocked => {
                (IncidentKind::VmmHung, "its VMM was blocked in the host's kernel")
            }
            Obstacle::Starved => (IncidentKind::VmmStarved, "its VMM got next to no CPU time"),
        })
    }

    async fn has_filled_disk(
        &self,
        id: &SandboxId,
        vm: Arc<dyn VmHandle>,
        disk: &Shortage,
        free: u64,
    ) -> bool {
        let own = self.off_thread(move || vm.private_disk()).await;
        // Measuring all the others costs more, and for most sandboxes cannot change the answer.
        if !disk.is_caused_by(id, own, own, free) {
            return false;
        }
        let vms = Vec::from_iter(self.registry.all().iter().filter_map(SandboxHandle::vm));
        let of_all = self.off_thread(move || vms.iter().map(|vm| vm.private_disk()).sum()).await;
        disk.is_caused_by(id, own, of_all, free)
    }

    fn note(&self, sandbox: &SandboxHandle, watch: &mut Watch, stall: Option<Stall>) {
        let (Some(stall), true) = (stall, watch.had_open_requests) else {
            watch.stalled_since = None;
            watch.is_recorded = false;
            return;
        };
        // The stall began at some time since the last round, so this errs towards an incident.
        let mut unnoticed = self.interval();
        if [SLOW_READ, SLOW_WRITE].contains(&stall) {
            unnoticed += storaged::IO_STALL;
        }
        let since = *watch.stalled_since.get_or_insert_with(|| Instant::now() - unnoticed);
        if since.elapsed() > self.longest_stall && !watch.is_recorded {
            watch.is_recorded = true;
            self.record(sandbox, stall);
        }
    }

    fn record(&self, sandbox: &SandboxHandle, (kind, what): Stall) {
        let message = format!("{what} for over {} s", self.longest_stall.as_secs());
        sandbox.incidents.add_without_waiting(kind, &message);
    }

    async fn off_thread(&self, measure: impl FnOnce() -> u64 + Send + 'static) -> u64 {
        let measured: Result<u64> = self.tasks.blocking(move || Ok(measure())).await;
        measured.unwrap_or(0)
    }
}
