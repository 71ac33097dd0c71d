//! VMs that are restored ahead of time, for the templates that are in demand.
//!
//! A *spare* has run just long enough to answer its host, which brings in the pages that this takes,
//! and is then frozen. Meanwhile nothing that it sends gets out. A create gives it a network policy, thaws it,
//! and tells it who it is, as after any restore. No record names it, so a new server clears it away.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use envd_proto::control::Init;
use snapshot_repo::Name;
use tokio::time::sleep;

use crate::error::{Result, warn_if_failed};
use crate::instance::Instance;
use crate::node::Node;
use crate::sandbox::Record;
use crate::store::Snapshot;
use crate::{greet, prefetch, random, room};

/// A template is in demand from its second create, until it has had none for this long.
const DEMAND_LASTS: Duration = Duration::from_secs(300);
/// How long a new sandbox has the CPUs before whatever it took is replaced.
pub(crate) const HEAD_START: Duration = Duration::from_millis(100);
/// A spare answered a moment before it was frozen. If it takes longer now, another VM is quicker.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Pool(Mutex<HashMap<Name, Demand>>);

struct Demand {
    snapshot: Snapshot,
    last_create: Instant,
    is_repeated: bool,
    spares: Vec<Instance>,
    /// One more reference for each spare that is being made.
    coming: Arc<()>,
}

impl Pool {
    fn demands(&self) -> MutexGuard<'_, HashMap<Name, Demand>> {
        self.0.lock().expect("not poisoned")
    }

    pub(crate) fn size(&self) -> usize {
        self.demands().values().map(|demand| demand.spares.len()).sum()
    }
}

/// A running VM of `snapshot` as the sandbox of `record`, if there is a spare one.
pub(crate) async fn take(
    node: &Arc<Node>,
    snapshot: &Snapshot,
    record: &Record,
) -> Option<Instance> {
    let spare = note_demand(node, &record.sandbox.template, snapshot);
    replenish(node);
    let instance = match spare {
        None => None,
        Some(mut spare) => {
            match node.metrics.step("hand_out", hand_out(node, &mut spare, record)).await {
                Ok(()) => Some(spare),
                failed => {
                    warn_if_failed("use a spare VM", failed);
                    spare.end(node).await;
                    None
                }
            }
        }
    };
    node.metrics.count_pool_use(instance.is_some());
    instance
}

fn note_demand(node: &Arc<Node>, name: &Name, snapshot: &Snapshot) -> Option<Instance> {
    let mut demands = node.pool.demands();
    if let Some(demand) = demands.get_mut(name).filter(|it| it.snapshot.id == snapshot.id) {
        (demand.last_create, demand.is_repeated) = (Instant::now(), true);
        return demand.spares.pop();
    }
    let first = Demand {
        snapshot: snapshot.clone(),
        last_create: Instant::now(),
        is_repeated: false,
        spares: Vec::new(),
        coming: Arc::default(),
    };
    discard(node, demands.insert(name.clone(), first).into_iter().flat_map(|moved| moved.spares));
    None
}

async fn hand_out(node: &Node, spare: &mut Instance, record: &Record) -> Result<()> {
    let process = spare.vm.process().clone();
    let bind = async {
        let policy = spare.slot.link.namespace.set_policy(&record.sandbox.egress);
        tokio::try_join!(node.network.check_firewall(), policy)?;
        spare.vm.thaw().await?;
        let (guest, link) = (&spare.origin.guest, &spare.slot.link);
        greet::introduce(link, &guest.control_key, &greet::identity(record, guest)).await
    };
    process.watch("reach the guest's agent", ANSWER_LIMIT, bind).await
}

/// Shares out the pool among the templates that were used last, and starts or ends spares to match.
pub(crate) fn replenish(node: &Arc<Node>) {
    forget(node, |_, demand| demand.last_create.elapsed() > DEMAND_LASTS);
    let config = &node.config;
    let mut left = if has_room(node) && node.check_not_draining().is_ok() {
        config.pool.max_spares
    } else {
        0
    };
    let mut demands = node.pool.demands();
    let mut latest_first = Vec::from_iter(demands.iter_mut().filter(|(_, it)| it.is_repeated));
    latest_first.sort_by_key(|(_, demand)| Reverse(demand.last_create));
    for (name, Demand { snapshot, spares, coming, .. }) in latest_first {
        let share = config.pool.spares_per_template.min(left);
        left -= share;
        discard(node, spares.extract_if(.., |spare| spare.storage.is_cancelled()));
        discard(node, spares.drain(share.min(spares.len())..));
        for _ in spares.len() + Arc::strong_count(coming) - 1..share {
            node.tasks.spawn(add(Arc::clone(node), name.clone(), snapshot.clone(), coming.clone()));
        }
    }
}

/// What is made ahead of time is the first thing to go when memory is short.
pub(crate) fn has_room(node: &Node) -> bool {
    room::free_memory(node) / 2 >= node.config.capacity.min_free_memory
}

async fn add(node: Arc<Node>, name: Name, snapshot: Snapshot, coming: Arc<()>) {
    sleep(HEAD_START).await;
    let mut spare = match Box::pin(prepare(&node, &name, &snapshot)).await {
        Ok(spare) => spare,
        Err(_) if node.closing.is_cancelled() => None,
        failed => return warn_if_failed("make a spare VM", failed),
    };
    let mut demands = node.pool.demands();
    if let Some(demand) = demands.get_mut(&name).filter(|it| Arc::ptr_eq(&it.coming, &coming)) {
        demand.spares.extend(spare.take_if(|_| !node.closing.is_cancelled()));
    }
    drop(coming);
    discard(&node, spare);
}

/// Gives `None` if the node has better things to start.
async fn prepare(node: &Arc<Node>, name: &Name, snapshot: &Snapshot) -> Result<Option<Instance>> {
    let Some(mut turn) = node.turns.free_one().filter(|_| !node.closing.is_cancelled()) else {
        return Ok(None);
    };
    turn.abandoned = node.closing.clone();
    let (template, entropy) = (name.template().into(), random::bytes::<64>().into());
    let nobody = Init::new(random::id(), template, random::secret(), entropy);
    let disk = prefetch::disk_of(snapshot);
    let mut spare = Instance::start_on(node, turn, snapshot, disk, &nobody, None).await?;
    match spare.vm.freeze().await {
        Ok(()) => Ok(Some(spare)),
        Err(error) => {
            spare.end(node).await;
            Err(error.into())
        }
    }
}

/// Ends the spares of the `doomed` names, which are no longer in demand.
pub(crate) fn drain(node: &Arc<Node>, doomed: impl Fn(&Name) -> bool) {
    forget(node, |name, _| doomed(name));
}

fn forget(node: &Arc<Node>, doomed: impl Fn(&Name, &Demand) -> bool) {
    let mut demands = node.pool.demands();
    discard(node, demands.extract_if(|name, it| doomed(name, it)).flat_map(|(_, it)| it.spares));
}

fn discard(node: &Arc<Node>, spares: impl IntoIterator<Item = Instance>) {
    for spare in spares {
        let shared = Arc::clone(node);
        node.tasks.spawn(async move { spare.end(&shared).await });
    }
}
