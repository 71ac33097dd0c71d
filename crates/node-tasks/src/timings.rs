//! The histograms of how long operations and their steps take.

use std::time::Instant;

use futures_util::FutureExt;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// Times operations, such as a fork, and their steps, such as the freeze. Clones share the histograms.
#[derive(Clone)]
pub struct Timings {
    operations: Family<Labels<2>, Histogram>,
    steps: Family<Labels<1>, Histogram>,
    after_step: Option<fn(&str)>,
}

impl Timings {
    /// Adds the histograms to `registry`. `after_step` is called with the name of each step that has ended,
    /// which lets a test crash the node there.
    pub fn new(registry: &mut Registry, after_step: Option<fn(&str)>) -> Self {
        // From a millisecond to two minutes.
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 18));
        let operations = Family::new_with_constructor(histogram);
        let steps = Family::new_with_constructor(histogram);
        let help = "Time that an operation on a sandbox took";
        registry.register_with_unit("operation", help, Unit::Seconds, operations.clone());
        let help = "Time that one step of an operation took";
        registry.register_with_unit("step", help, Unit::Seconds, steps.clone());
        Self { operations, steps, after_step }
    }

    /// Awaits `work`, and records its time and outcome as the operation `name`.
    pub fn operation<T, E>(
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

    /// Awaits `work`, and records its time as the step `name`.
    pub fn step<T>(
        &self,
        name: &'static str,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = T> {
        timed(work).map(move |(result, seconds)| {
            self.steps.get_or_create(&[("step", name)]).observe(seconds);
            if let Some(hook) = self.after_step {
                hook(name);
            }
            result
        })
    }
}

fn timed<T>(work: impl Future<Output = T>) -> impl Future<Output = (T, f64)> {
    // An `async fn` that takes a future is twice that future's size, and a few such layers overflow the
    // stack. All of an operation's large futures pass through here, so this is where they move to the heap.
    let work = Box::pin(work);
    async {
        let start = Instant::now();
        (work.await, start.elapsed().as_secs_f64())
    }
}
