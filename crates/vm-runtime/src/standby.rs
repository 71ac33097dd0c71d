//! Slots that are made ahead of time, each with a VMM that waits to be given a snapshot.
//!
//! Such a *standby* has already done all the work of a start that does not depend on the snapshot. No
//! sandbox's record names a standby, so the next server removes it.

use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use envd_proto::net::GUEST_MAC;
use node_tasks::{Tasks, Timings, lock, warn_if_failed};
use tokio::time::sleep;
use vmm::{Cgroup, Context, Engine, Vmm, VmmSpec};

use crate::error::Result;
use crate::host_resources::{HostResources, host_cpus};
use crate::permits::StartPermits;
use crate::slot::{Slot, Slots};

/// How long a pool waits before it replaces what a new sandbox took, so that the sandbox has the CPUs first.
/// The more CPUs there are, the less the two compete, and the sooner the next create finds the pool full again.
pub(crate) static REFILL_DELAY: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_millis(200 / host_cpus() as u64));

pub(crate) struct Standby {
    pub(crate) slot: Slot,
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) vmm: Box<dyn Vmm>,
}

pub(crate) struct StandbyPool {
    pub(crate) ready: Mutex<Vec<Standby>>,
    /// Held by the one task that refills the pool.
    pub(crate) refilling: Arc<tokio::sync::Mutex<()>>,
    pub(crate) wanted: usize,
    /// The pool holds VMMs of this engine only.
    pub(crate) engine: Arc<dyn Engine>,
    pub(crate) network_rate: Option<NonZeroU32>,
    pub(crate) slots: Arc<Slots>,
    pub(crate) permits: StartPermits,
    pub(crate) resources: HostResources,
    pub(crate) min_free_memory: u64,
    pub(crate) tasks: Tasks,
    pub(crate) timings: Timings,
}

impl StandbyPool {
    pub(crate) fn size(&self) -> usize {
        lock(&self.ready).len()
    }

    /// Whether the host has memory to spare for what is made ahead of time.
    pub(crate) fn has_spare_memory(&self) -> bool {
        self.resources.unused_memory() / 2 >= self.min_free_memory
    }

    /// Returns a standby of `engine`: from the pool if it has one, or else a new one.
    pub(crate) async fn take(&self, engine: &Arc<dyn Engine>) -> Result<Standby> {
        self.discard_dead();
        let pooled = if Arc::ptr_eq(engine, &self.engine) { lock(&self.ready).pop() } else { None };
        let Some(standby) = pooled else { return self.create(engine.as_ref()).await };
        // The host's firewall may have been flushed while the standby waited.
        match self.slots.network.check_firewall().await {
            Ok(()) => Ok(standby),
            Err(error) => {
                self.slots.destroy(standby.slot).await;
                Err(error.into())
            }
        }
    }

    /// Makes the missing standbys in the background, one at a time. It stops early if no start permit is
    /// free, or if the host is short of memory.
    pub(crate) fn refill(self: &Arc<Self>) {
        self.discard_dead();
        let Ok(only_refill) = Arc::clone(&self.refilling).try_lock_owned() else { return };
        let pool = Arc::clone(self);
        self.tasks.spawn(async move {
            warn_if_failed("launch a VMM ahead of time", pool.fill().await);
            drop(only_refill);
        });
    }

    pub(crate) fn discard_all(&self) {
        self.discard(|_| true);
    }

    async fn fill(&self) -> Result<()> {
        let needs_more = || self.size() < self.wanted && !self.tasks.is_closing();
        if needs_more() {
            sleep(*REFILL_DELAY).await;
        }
        while needs_more() && self.has_spare_memory() {
            let Some(_permit) = self.permits.try_acquire() else { break };
            let standby = self.create(self.engine.as_ref()).await?;
            lock(&self.ready).push(standby);
        }
        if self.tasks.is_closing() {
            self.discard_all();
        }
        Ok(())
    }

    async fn create(&self, engine: &dyn Engine) -> Result<Standby> {
        let slot = self.timings.step("network", self.slots.create()).await?;
        match self.timings.step("launch", self.launch_vmm(engine, &slot)).await {
            Ok((cgroup, vmm)) => Ok(Standby { slot, cgroup, vmm }),
            Err(error) => {
                self.slots.destroy(slot).await;
                Err(error)
            }
        }
    }

    async fn launch_vmm(
        &self,
        engine: &dyn Engine,
        slot: &Slot,
    ) -> Result<(Option<Cgroup>, Box<dyn Vmm>)> {
        if let Some(rate) = self.network_rate {
            slot.namespace.limit_rate(rate).await?;
        }
        let cgroup = self.slots.create_cgroup(slot).await?;
        let network =
            slot.namespace.as_fd().try_clone_to_owned().cannot("share the network namespace")?;
        let mut vmm_spec = VmmSpec::new(
            slot.dir.clone(),
            network,
            sandbox_net::TAP_NAME.into(),
            GUEST_MAC,
            slot.uid(),
        );
        vmm_spec.cgroup.clone_from(&cgroup);
        Ok((cgroup, engine.launch(vmm_spec).await?))
    }

    fn discard_dead(&self) {
        self.discard(|standby| standby.vmm.process().has_exited());
    }

    fn discard(&self, is_unwanted: impl Fn(&Standby) -> bool) {
        for Standby { slot, vmm, .. } in
            lock(&self.ready).extract_if(.., |standby| is_unwanted(standby))
        {
            let slots = Arc::clone(&self.slots);
            self.tasks.spawn(async move {
                warn_if_failed("end a VMM", vmm.process().kill().await);
                slots.destroy(slot).await;
            });
        }
    }
}
