//! VMs that are restored ahead of time, for the templates that are in demand.
//!
//! A *spare* has run just long enough to answer the host, so that the pages needed for answering are loaded, and is
//! then frozen. Nothing that it sent meanwhile got out. Creating a sandbox from it gives it a network policy, thaws
//! it, and tells it who it is, as after any restore. No record names a spare, so the next server removes it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use envd_proto::control::Init;
use node_store::Snapshot;
use node_tasks::{lock, warn_if_failed};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use sandbox_net::Policy;
use snapshot_repo::Name;
use tokio::time::sleep;

use crate::error::Result;
use crate::guest_init::anonymous_identity;
use crate::host_resources::host_cpus;
use crate::interface::{Vm, VmSpec};
use crate::micro_vm::MicroVm;
use crate::restore::Launcher;
use crate::standby::REFILL_DELAY;

/// A template is in demand from its second create, until it has had none for this long.
const DEMAND_LASTS: Duration = Duration::from_secs(300);

/// What a node keeps ready: VMs of the templates that are in demand, VMMs for any template, and the VMs of
/// paused sandboxes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolConfig {
    /// The most spare VMs for one template.
    pub spares_per_template: usize,
    /// The most spare VMs in all. By default that is four for each CPU.
    pub max_spares: usize,
    /// How many VMMs wait for a snapshot, each in a network namespace of its own.
    pub standby_vmms: usize,
    /// The most VMs of paused sandboxes that are kept frozen, while nobody needs their memory.
    pub max_lingering: usize,
}

impl Default for PoolConfig {
    fn default() -> Self {
        let cpus = host_cpus();
        Self {
            spares_per_template: cpus.clamp(2, 8),
            max_spares: 4 * cpus,
            standby_vmms: cpus.clamp(4, 32),
            max_lingering: (16 * cpus).clamp(64, 1024),
        }
    }
}

/// Keeps spare VMs, and hands them out.
pub struct SparePool {
    config: PoolConfig,
    launcher: Arc<Launcher>,
    demands: Mutex<HashMap<Name, Demand>>,
    is_suspended: AtomicBool,
    requests: Family<[(&'static str, &'static str); 1], Counter>,
}

/// The recent creates from one template, and its spares.
struct Demand {
    snapshot: Snapshot,
    last_create: Instant,
    is_repeated: bool,
    spares: Vec<MicroVm>,
    /// Each task that is making a spare holds a clone, so the reference count tells how many are under way.
    under_way: Arc<()>,
}

impl SparePool {
    pub(crate) fn new(config: PoolConfig, launcher: Arc<Launcher>, metrics: &mut Registry) -> Self {
        let requests = Family::default();
        metrics.register("pool_requests", "Creates that asked for a spare VM", requests.clone());
        Self {
            config,
            launcher,
            demands: Mutex::default(),
            is_suspended: AtomicBool::new(false),
            requests,
        }
    }

    /// How many spares are ready.
    pub fn size(&self) -> usize {
        lock(&self.demands).values().map(|demand| demand.spares.len()).sum()
    }

    /// Notes a create from the template `name`, which refers to `snapshot`. If there is a spare, returns it running,
    /// with this identity and policy. Returns `None` if there is no spare, or if the spare fails to wake.
    pub async fn take(
        self: &Arc<Self>,
        name: &Name,
        snapshot: &Snapshot,
        identity: &Init,
        egress: &Policy,
    ) -> Option<MicroVm> {
        let mut spare = self.note_demand(name, snapshot);
        self.rebalance();
        if let Some(vm) = &mut spare
            && let failed @ Err(_) =
                self.launcher.timings.step("hand_out", vm.activate(identity, Some(egress))).await
        {
            warn_if_failed("use a spare VM", failed);
            spare.take().expect("it was just used").end().await;
        }
        let outcome = if spare.is_some() { "hit" } else { "miss" };
        self.requests.get_or_create(&[("outcome", outcome)]).inc();
        spare
    }

    /// Ends the spares of one template, as when its name is deleted.
    pub fn discard_template(&self, name: &Name) {
        self.forget_demands(|other, _| other == name);
    }

    /// Ends every spare. New ones are made once a template is in demand again.
    pub fn discard_all(&self) {
        self.forget_demands(|_, _| true);
    }

    /// While the pool is suspended, it makes no spares, and the next rebalance ends those that it has.
    pub fn set_suspended(&self, is_suspended: bool) {
        self.is_suspended.store(is_suspended, Ordering::Relaxed);
    }

    /// Divides the pool among the templates in demand, the most recently used first, and starts or ends spares to
    /// match. While the pool is suspended or the host is short of memory, every template's share is zero.
    pub(crate) fn rebalance(self: &Arc<Self>) {
        self.forget_demands(|_, demand| demand.last_create.elapsed() > DEMAND_LASTS);
        let may_have_spares =
            !self.is_suspended.load(Ordering::Relaxed) && self.launcher.standbys.has_spare_memory();
        let mut unassigned = if may_have_spares { self.config.max_spares } else { 0 };
        let mut demands = lock(&self.demands);
        let mut latest_first =
            Vec::from_iter(demands.iter_mut().filter(|(_, demand)| demand.is_repeated));
        latest_first.sort_by_key(|(_, demand)| Reverse(demand.last_create));
        for (name, Demand { snapshot, spares, under_way, .. }) in latest_first {
            let share = self.config.spares_per_template.min(unassigned);
            unassigned -= share;
            self.discard(spares.extract_if(.., |spare| !spare.has_storage()));
            self.discard(spares.drain(share.min(spares.len())..));
            let expected = spares.len() + Arc::strong_count(under_way) - 1;
            for _ in expected..share {
                self.launcher.tasks.spawn(Arc::clone(self).add(
                    name.clone(),
                    snapshot.clone(),
                    under_way.clone(),
                ));
            }
        }
    }

    fn note_demand(&self, name: &Name, snapshot: &Snapshot) -> Option<MicroVm> {
        let mut demands = lock(&self.demands);
        if let Some(demand) =
            demands.get_mut(name).filter(|demand| demand.snapshot.id == snapshot.id)
        {
            demand.last_create = Instant::now();
            demand.is_repeated = true;
            return demand.spares.pop();
        }
        let first = Demand {
            snapshot: snapshot.clone(),
            last_create: Instant::now(),
            is_repeated: false,
            spares: Vec::new(),
            under_way: Arc::default(),
        };
        // If the name has moved to another snapshot, the spares of the old one are of no use.
        if let Some(outdated) = demands.insert(name.clone(), first) {
            self.discard(outdated.spares);
        }
        None
    }

    async fn add(self: Arc<Self>, name: Name, snapshot: Snapshot, under_way: Arc<()>) {
        let tasks = &self.launcher.tasks;
        sleep(*REFILL_DELAY).await;
        let spare = match Box::pin(self.restore_spare(&name, &snapshot)).await {
            Ok(Some(spare)) => spare,
            Ok(None) => return,
            Err(_) if tasks.is_closing() => return,
            failed => return warn_if_failed("make a spare VM", failed),
        };
        let mut demands = lock(&self.demands);
        match demands.get_mut(&name) {
            Some(demand) if Arc::ptr_eq(&demand.under_way, &under_way) && !tasks.is_closing() => {
                demand.spares.push(spare);
            }
            _ => self.discard([spare]),
        }
        // Still under the lock, so that no rebalance counts this spare twice.
        drop(under_way);
    }

    /// Restores `snapshot` and freezes it as a spare. Returns `None` if no start permit is free, or the node
    /// is shutting down.
    async fn restore_spare(&self, name: &Name, snapshot: &Snapshot) -> Result<Option<MicroVm>> {
        let Launcher { tasks, permits, .. } = &*self.launcher;
        if tasks.is_closing() {
            return Ok(None);
        }
        let Some(permit) = permits.try_acquire() else { return Ok(None) };
        let spec = VmSpec {
            egress: None,
            cancelled: tasks.closing().clone(),
            ..VmSpec::offline(anonymous_identity(name.template()))
        };
        let mut spare = self.launcher.restore(permit, snapshot, spec).await?;
        if let Err(error) = spare.engine_vm.freeze().await {
            spare.end().await;
            return Err(error.into());
        }
        Ok(Some(spare))
    }

    fn forget_demands(&self, is_over: impl Fn(&Name, &Demand) -> bool) {
        let mut demands = lock(&self.demands);
        self.discard(
            demands
                .extract_if(|name, demand| is_over(name, demand))
                .flat_map(|(_, demand)| demand.spares),
        );
    }

    fn discard(&self, spares: impl IntoIterator<Item = MicroVm>) {
        for spare in spares {
            self.launcher.tasks.spawn(spare.end());
        }
    }
}
