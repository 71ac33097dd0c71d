//! Being in the cluster: a key under a lease, which goes if its holder falls silent.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Error, Result};
use crate::etcd::{Etcd, Lease};

pub(crate) const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct Presence {
    etcd: Etcd,
    time: Duration,
    state: Mutex<State>,
}

struct State {
    /// Counted from before the request, so that it comes sooner here than in etcd.
    expires: Instant,
    /// Why the last renewal failed, if it did.
    failure: Option<String>,
    /// A whole lease after the last trouble.
    steady_from: Instant,
    has_held: bool,
}

impl Presence {
    pub(crate) fn new(etcd: Etcd, time: Duration) -> Self {
        let (now, failure) = (Instant::now(), Some("it has not answered yet".into()));
        Self {
            etcd,
            time,
            state: State { expires: now, failure, steady_from: now, has_held: false }.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }

    /// Whether etcd is sure to have the lease still.
    pub(crate) fn is_held(&self) -> bool {
        Instant::now() < self.state().expires
    }

    /// Fails unless the last renewal worked, and still holds.
    pub(crate) fn check(&self) -> Result<()> {
        let failure = self.state().failure.clone();
        let lapsed = || (!self.is_held()).then(|| "this node's lease has run out".into());
        failure.or_else(lapsed).map_or(Ok(()), |why| Err(Error::Etcd(why)))
    }

    /// When etcd stalls, every lease runs out at once. One who has had trouble lately waits here for the
    /// others to come back too, before it takes any of them for lost.
    pub(crate) async fn await_steady(&self) -> Result<()> {
        self.check()?;
        let steady_from = self.state().steady_from;
        sleep_until(steady_from).await;
        self.check()
    }

    /// Takes a new lease, as soon as etcd gives one.
    pub(crate) async fn begin(&self) -> Lease {
        loop {
            let asked = Instant::now();
            match self.etcd.grant(self.time).await {
                Ok(lease) => {
                    self.note(Ok(asked));
                    return lease;
                }
                Err(error) => self.note(Err(error)),
            }
            sleep(RETRY).await;
        }
    }

    /// Renews `lease`, and returns if etcd says that it has run out.
    pub(crate) async fn hold(&self, lease: Lease) {
        loop {
            sleep(if self.check().is_ok() { self.time / 5 } else { RETRY }).await;
            let asked = Instant::now();
            match self.etcd.renew(lease).await {
                Ok(true) => self.note(Ok(asked)),
                Ok(false) => {
                    tracing::warn!("the lease in etcd has run out; joining again");
                    self.state().expires = asked;
                    return self.note(Err(Error::Etcd("this node's lease has run out".into())));
                }
                Err(error) => self.note(Err(error)),
            }
        }
    }

    /// Notes when a request that worked was sent, or else its failure.
    fn note(&self, outcome: Result<Instant>) {
        let (mut state, now) = (self.state(), Instant::now());
        if state.has_held && (state.failure.is_some() || state.expires <= now) {
            state.steady_from = now + self.time;
        }
        match outcome {
            Ok(asked) => {
                (state.expires, state.failure, state.has_held) = (asked + self.time, None, true)
            }
            Err(Error::Etcd(why)) => state.failure = Some(why),
            Err(other) => state.failure = Some(other.to_string()),
        }
    }
}
