//! What a node counts. Durations are in [`Timings`](node_tasks::Timings).

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use sandbox_model::Reason;

use crate::config::Limit;

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// Counts the sandboxes that have ended, by reason.
#[derive(Clone)]
pub(crate) struct EndingCounter(Family<Labels<2>, Counter>);

impl EndingCounter {
    pub(crate) fn new(registry: &mut Registry) -> Self {
        let counter = Self(Family::default());
        registry.register("sandboxes_ended", "Sandboxes that have ended", counter.0.clone());
        // An alert on an increase would miss the first ending, unless its series starts at zero.
        for reason in Reason::ALL {
            counter.add(reason, 0);
        }
        counter
    }

    pub(crate) fn count(&self, reason: Reason) {
        self.add(reason, 1);
    }

    fn add(&self, reason: Reason, count: u64) {
        let blame = if reason.is_infrastructure() { "infrastructure" } else { "workload" };
        self.0.get_or_create(&[("reason", reason.name()), ("blame", blame)]).inc_by(count);
    }
}

/// Counts the starts that were refused, by the limit that was reached.
#[derive(Clone)]
pub(crate) struct RefusalCounter(Family<Labels<1>, Counter>);

impl RefusalCounter {
    pub(crate) fn new(registry: &mut Registry) -> Self {
        let counter = Self(Family::default());
        registry.register("refusals", "Starts for which there was no room", counter.0.clone());
        counter
    }

    pub(crate) fn count(&self, limit: Limit) {
        self.0.get_or_create(&[("limit", limit.name())]).inc();
    }
}

/// The gauges of how many sandboxes and pooled VMs there are. They are set just before each scrape.
#[derive(Default)]
pub(crate) struct Gauges {
    sandboxes: Family<Labels<1>, Gauge>,
    spares: Gauge,
    standbys: Gauge,
    lingering: Gauge,
}

impl Gauges {
    pub(crate) fn new(registry: &mut Registry) -> Self {
        let gauges = Self::default();
        registry.register("sandboxes", "Sandboxes on this node", gauges.sandboxes.clone());
        registry.register("pool_standby_vmms", "VMMs that wait for a VM", gauges.standbys.clone());
        registry.register("pool_spares", "VMs that wait for a create", gauges.spares.clone());
        let help = "Frozen VMs of paused sandboxes";
        registry.register("pool_lingering", help, gauges.lingering.clone());
        gauges
    }

    pub(crate) fn set_sandboxes(&self, state: &'static str, count: usize) {
        self.sandboxes.get_or_create(&[("state", state)]).set(signed(count));
    }

    pub(crate) fn set_pools(&self, spares: usize, standbys: usize, lingering: usize) {
        self.lingering.set(signed(lingering));
        self.spares.set(signed(spares));
        self.standbys.set(signed(standbys));
    }
}

fn signed(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
