//! Keeps an etcd lease alive. A node or a scheduler is in the cluster for as long as its key exists under
//! such a lease, and etcd deletes the key if the lease is not renewed.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Error, Result};
use crate::etcd::{Etcd, Lease};

pub(crate) const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct LeaseKeeper {
    etcd: Etcd,
    time: Duration,
    state: Mutex<State>,
}

struct State {
    /// When the lease expires. It is counted from before the last renewal was sent, so it is earlier than the
    /// expiry in etcd.
    expires: Instant,
    /// Why the last renewal failed, if it did.
    failure: Option<String>,
    /// One full lease period after the last failure or expiry. See [`LeaseKeeper::await_steady`].
    steady_from: Instant,
    has_held: bool,
}

impl LeaseKeeper {
    pub(crate) fn new(etcd: Etcd, time: Duration) -> Self {
        let now = Instant::now();
        let failure = Some("it has not answered yet".into());
        Self {
            etcd,
            time,
            state: State { expires: now, failure, steady_from: now, has_held: false }.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }

    /// Whether the lease is certain not to have expired in etcd.
    pub(crate) fn is_held(&self) -> bool {
        Instant::now() < self.state().expires
    }

    /// Fails unless the last renewal succeeded and the lease has not expired since.
    pub(crate) fn check(&self) -> Result<()> {
        let failure = self.state().failure.clone();
        let lapsed = || (!self.is_held()).then(|| "this node's lease has run out".into());
        failure.or_else(lapsed).map_or(Ok(()), |why| Err(Error::Etcd(why)))
    }

    /// Waits until a full lease period has passed since this keeper's last failure. Call it before treating
    /// another node as lost. When etcd stalls, every lease expires at once, and the other nodes need that time to
    /// register again. Fails if this keeper's own lease is in doubt before or after the wait.
    pub(crate) async fn await_steady(&self) -> Result<()> {
        self.check()?;
        let steady_from = self.state().steady_from;
        sleep_until(steady_from).await;
        self.check()
    }

    /// Gets a new lease, retrying until etcd grants one.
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

    /// Keeps renewing `lease`. Returns only when etcd reports that the lease has expired.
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

    /// Records the outcome of a grant or a renewal. On success, `outcome` has the time at which the request
    /// was sent.
    fn note(&self, outcome: Result<Instant>) {
        let mut state = self.state();
        let now = Instant::now();
        if state.has_held && (state.failure.is_some() || state.expires <= now) {
            state.steady_from = now + self.time;
        }
        match outcome {
            Ok(asked) => {
                state.expires = asked + self.time;
                state.failure = None;
                state.has_held = true;
            }
            Err(Error::Etcd(why)) => state.failure = Some(why),
            Err(other) => state.failure = Some(other.to_string()),
        }
    }
}
