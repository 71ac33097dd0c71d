//! What a node counts and times.

use std::fmt;
use std::time::Instant;

use futures_util::FutureExt;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

use crate::{Limit, Reason};

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// How many of each a node has now.
#[derive(Clone, Copy)]
pub(crate) struct Census {
    pub(crate) running: usize,
    pub(crate) paused: usize,
    pub(crate) spares: usize,
    pub(crate) standbys: usize,
}

pub(crate) struct Metrics {
    registry: Registry,
    operations: Family<Labels<2>, Histogram>,
    steps: Family<Labels<1>, Histogram>,
    sandboxes: Family<Labels<1>, Gauge>,
    endings: Family<Labels<2>, Counter>,
    refusals: Family<Labels<1>, Counter>,
    spares: Gauge,
    standbys: Gauge,
    pool_uses: Family<Labels<1>, Counter>,
    after_step: Option<fn(&str)>,
}

impl Metrics {
    pub(crate) fn new(after_step: Option<fn(&str)>) -> Self {
        // From a millisecond to two minutes.
        let latency: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let operations = Family::new_with_constructor(latency);
        let steps = Family::new_with_constructor(latency);
        let sandboxes = Family::default();

        let mut registry = Registry::with_prefix("aenv");
        let help = "Time that an operation on a sandbox took";
        registry.register_with_unit("operation", help, Unit::Seconds, operations.clone());
        let help = "Time that one step of an operation took";
        registry.register_with_unit("step", help, Unit::Seconds, steps.clone());
        registry.register("sandboxes", "Sandboxes on this node", sandboxes.clone());
        let (endings, refusals) = (Family::default(), Family::default());
        registry.register("sandboxes_ended", "Sandboxes that have ended", endings.clone());
        registry.register("refusals", "Starts for which there was no room", refusals.clone());
        // An alert on an increase misses the first, unless the series starts at zero.
        Reason::ALL.into_iter().for_each(|reason| drop(endings.get_or_create(&labels_of(reason))));
        let (spares, standbys, pool_uses) = (Gauge::default(), Gauge::default(), Family::default());
        registry.register("pool_standby_vmms", "VMMs that wait for a VM", standbys.clone());
        registry.register("pool_spares", "VMs that wait for a create", spares.clone());
        registry.register("pool_requests", "Creates that asked for a spare VM", pool_uses.clone());
        Self {
            registry,
            operations,
            steps,
            sandboxes,
            endings,
            refusals,
            spares,
            standbys,
            pool_uses,
            after_step,
        }
    }

    pub(crate) fn count_pool_use(&self, hit: bool) {
        self.pool_uses.get_or_create(&[("outcome", if hit { "hit" } else { "miss" })]).inc();
    }

    pub(crate) fn count_ending(&self, reason: Reason) {
        self.endings.get_or_create(&labels_of(reason)).inc();
    }

    pub(crate) fn count_refusal(&self, limit: Limit) {
        self.refusals.get_or_create(&[("limit", limit.name())]).inc();
    }

    pub(crate) fn operation<T, E>(
        &self,
        name: &'static str,
        work: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        timed(work).map(move |(result, seconds)| {
            let outcome = if result.is_ok() { "ok" } else { "error" };
            self.operations
                .get_or_create(&[("operation", name), ("outcome", outcome)])
                .observe(seconds);
            result
        })
    }

    pub(crate) fn step<T>(
        &self,
        name: &'static str,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        timed(work).map(move |(result, seconds)| {
            self.steps.get_or_create(&[("step", name)]).observe(seconds);
            self.after_step.inspect(|hook| hook(name));
            result
        })
    }

    pub(crate) fn write(&self, out: &mut String, census: Census) -> fmt::Result {
        let signed = |count: usize| count.try_into().unwrap_or(i64::MAX);
        self.spares.set(signed(census.spares));
        self.standbys.set(signed(census.standbys));
        for (state, count) in [("running", census.running), ("paused", census.paused)] {
            self.sandboxes.get_or_create(&[("state", state)]).set(signed(count));
        }
        encode_registry(out, &self.registry)
    }
}

fn labels_of(reason: Reason) -> Labels<2> {
    let blame = if reason.is_infrastructure() { "infrastructure" } else { "workload" };
    [("reason", reason.name()), ("blame", blame)]
}

/// Each `async fn` that takes a future doubles its size, and a few such layers overflow the stack.
/// All of an operation's large futures pass through here, so this is where they go to the heap.
fn timed<T>(work: impl Future<Output = T>) -> impl Future<Output = (T, f64)> {
    let work = Box::pin(work);
    async {
        let start = Instant::now();
        (work.await, start.elapsed().as_secs_f64())
    }
}
