//! The small jobs that a node does every few seconds.

use std::sync::Arc;
use std::time::Duration;

use node_store::{Collector, Names, Records};
use node_tasks::{Tasks, warn_if_failed};
use template_builder::Builder;
use tokio::time::sleep;
use vm_runtime::HostRuntime;

use crate::admission::Admission;
use crate::error::Result;
use crate::history::History;
use crate::registry::Registry;

const INTERVAL: Duration = Duration::from_secs(10);
/// How long a change to a running sandbox's record may go unsynced.
const SYNC_DELAY: Duration = Duration::from_millis(500);

pub(crate) struct Maintenance {
    pub(crate) runtime: Arc<HostRuntime>,
    pub(crate) builder: Arc<Builder>,
    pub(crate) history: Arc<History>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) names: Names,
    pub(crate) records: Records,
    pub(crate) collector: Collector,
    pub(crate) tasks: Tasks,
}

impl Maintenance {
    /// Does all the jobs, again and again. Never returns.
    pub(crate) async fn keep_running(self) {
        loop {
            sleep(INTERVAL).await;
            self.names.release_unused();
            self.runtime.refill_pools();
            self.builder.release_unused().await;
            warn_if_failed("forget old endings", self.history.expire().await);
            warn_if_failed("look at the disk", self.admission.disk_space.warn_if_short().await);
            warn_if_failed("remove stray exports", self.collector.remove_stray_exports().await);
            warn_if_failed("reserve space for the database", self.records.reserve_space().await);
            warn_if_failed("look for halted guests", self.reap_halted_guests().await);
            self.runtime.trim_consoles().await;
        }
    }

    /// Kills the VMM of each guest that has halted. Regular polling does that too, but can be turned off.
    async fn reap_halted_guests(&self) -> Result<()> {
        let mut running = Vec::from_iter(
            self.registry.all().into_iter().filter_map(|sandbox| Some((sandbox.vm()?, sandbox))),
        );
        let keep_halted = move || -> Result<_> {
            running.retain(|(vm, _)| vm.has_halted());
            Ok(running)
        };
        for (vm, sandbox) in self.tasks.blocking(keep_halted).await? {
            let cpus = sandbox.inspect(|it| it.machine.cpus);
            self.tasks.spawn_until_closing(async move {
                sandbox.monitor.poll_or_reap(vm.as_ref(), cpus).await
            });
        }
        Ok(())
    }
}

/// Syncs the records soon after each change. A power cut ends running sandboxes anyway, but this lets the next
/// server say which ones they were. Never returns.
pub(crate) async fn keep_syncing(records: Records) {
    loop {
        records.changed().await;
        sleep(SYNC_DELAY).await;
        warn_if_failed("sync the database", records.sync().await);
    }
}

/// Encrypts all secrets with the node's first key, and warns of those that it cannot open. This tries again for as long as
/// the repository is down.
pub(crate) async fn review_secret_keys(secrets: Arc<secret_store::SecretStore>) {
    while let failed @ Err(_) = secrets.review_keys().await {
        warn_if_failed("check the secrets against this node's keys", failed);
        tokio::time::sleep(Duration::from_secs(30)).await;
    }
}
