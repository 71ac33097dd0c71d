//! Slots that are made ahead of time, each with a VMM that waits to be given any VM.
//!
//! They spare a start all that does not depend on its snapshot. No record names them, so a new server
//! clears them away.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};

use envd_proto::net::GUEST_MAC;
use tokio::time::sleep;
use vmm::{Cgroup, Context, Engine, Place, Vmm};

use crate::error::{Result, warn_if_failed};
use crate::node::Node;
use crate::pool::{self, HEAD_START};
use crate::slot::Slot;

pub(crate) struct Standby {
    pub(crate) slot: Slot,
    pub(crate) cgroup: Option<Cgroup>,
    pub(crate) vmm: Box<dyn Vmm>,
}

#[derive(Default)]
pub(crate) struct Standbys {
    ready: Mutex<Vec<Standby>>,
    /// Held by the one task that makes more.
    making: Arc<tokio::sync::Mutex<()>>,
}

impl Standbys {
    fn ready(&self) -> MutexGuard<'_, Vec<Standby>> {
        self.ready.lock().expect("not poisoned")
    }

    pub(crate) fn size(&self) -> usize {
        self.ready().len()
    }
}

/// One that is ready, or else a new one. Only those of the node's own engine are made ahead of time.
pub(crate) async fn take(node: &Arc<Node>, engine: &Arc<dyn Engine>) -> Result<Standby> {
    discard_dead(node);
    let ready = Arc::ptr_eq(engine, &node.engine).then(|| node.standbys.ready().pop());
    let Some(standby) = ready.flatten() else { return make(node, &**engine).await };
    match node.network.check_firewall().await {
        Ok(()) => Ok(standby),
        Err(error) => {
            standby.slot.destroy(node).await;
            Err(error.into())
        }
    }
}

async fn make(node: &Arc<Node>, engine: &dyn Engine) -> Result<Standby> {
    let slot = node.metrics.step("network", Slot::create(node)).await?;
    match node.metrics.step("launch", launch(node, engine, &slot)).await {
        Ok((cgroup, vmm)) => Ok(Standby { slot, cgroup, vmm }),
        Err(error) => {
            slot.destroy(node).await;
            Err(error)
        }
    }
}

async fn launch(
    node: &Arc<Node>,
    engine: &dyn Engine,
    slot: &Slot,
) -> Result<(Option<Cgroup>, Box<dyn Vmm>)> {
    if let Some(rate) = node.config.network_rate {
        slot.link.namespace.limit_rate(rate).await?;
    }
    let cgroup = slot.confine(node).await?;
    let network = slot.link.namespace.as_fd().try_clone_to_owned();
    let (network, tap) = (network.cannot("share the network namespace")?, sandbox_net::TAP_NAME);
    let mut place = Place::new(slot.dir.clone(), network, tap.into(), GUEST_MAC, slot.uid());
    place.cgroup.clone_from(&cgroup);
    Ok((cgroup, engine.launch(place).await?))
}

/// Makes those that are missing, one at a time, while no start waits for its turn.
pub(crate) fn replenish(node: &Arc<Node>) {
    discard_dead(node);
    let Ok(making) = Arc::clone(&node.standbys.making).try_lock_owned() else { return };
    let shared = Arc::clone(node);
    node.tasks.spawn(async move {
        warn_if_failed("launch a VMM ahead of time", fill(&shared).await);
        drop(making);
    });
}

async fn fill(node: &Arc<Node>) -> Result<()> {
    let is_short =
        || node.standbys.size() < node.config.pool.standby_vmms && !node.closing.is_cancelled();
    if is_short() {
        sleep(HEAD_START).await;
    }
    while is_short() && pool::has_room(node) {
        let Some(_turn) = node.turns.free_one() else { break };
        let standby = make(node, &*node.engine).await?;
        node.standbys.ready().push(standby);
    }
    if node.closing.is_cancelled() {
        drain(node);
    }
    Ok(())
}

pub(crate) fn drain(node: &Arc<Node>) {
    discard(node, |_| true);
}

fn discard_dead(node: &Arc<Node>) {
    discard(node, |standby| standby.vmm.process().has_exited());
}

fn discard(node: &Arc<Node>, doomed: impl Fn(&Standby) -> bool) {
    for Standby { slot, vmm, .. } in node.standbys.ready().extract_if(.., |it| doomed(it)) {
        let shared = Arc::clone(node);
        node.tasks.spawn(async move {
            warn_if_failed("end a VMM", vmm.process().kill().await.map_err(Into::into));
            slot.destroy(&shared).await;
        });
    }
}
