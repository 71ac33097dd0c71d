//! The way to a guest's ports.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;
use std::time::{Duration, Instant};

use envd_proto::net::ENVD_PORT;
use sandbox_net::Namespace;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// For this long, an answer is as good a sign of life as accepting a connection would be.
const FRESH: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) slot: String,
    pub(crate) namespace: Arc<Namespace>,
    /// Cancelled when the VM ends. Its connections would otherwise wait for ever: nothing is left
    /// to reset them.
    pub(crate) ended: CancellationToken,
    kept: Arc<Mutex<Option<(TcpStream, Instant)>>>,
    is_shut: watch::Sender<bool>,
}

/// What a client's exchange with a guest passes through.
///
/// It is shut before a guest's disk is saved without its memory. An answer that got out after the guest's
/// last flush could acknowledge a write that is not on that disk.
#[derive(Clone, Debug)]
pub struct Valve {
    ended: CancellationToken,
    is_shut: watch::Sender<bool>,
}

/// Keeps a [`Valve`] shut. Dropping it opens that again, unless the VM has ended.
pub(crate) struct Shut(Valve);

impl Valve {
    /// Drives `exchange`, which reads from the guest, while the valve is open. Returns `None` if the
    /// sandbox pauses or ends first.
    pub async fn carry<T>(&self, exchange: impl Future<Output = T>) -> Option<T> {
        let mut exchange = pin!(exchange);
        let carry = async {
            loop {
                let while_open = poll_fn(|context| {
                    // Shutting waits for this borrow, so nothing is read once that has returned.
                    let is_shut = self.is_shut.borrow();
                    if *is_shut {
                        Poll::Ready(None)
                    } else {
                        exchange.as_mut().poll(context).map(Some)
                    }
                });
                if let Some(outcome) = while_open.await {
                    return outcome;
                }
                let _ = self.is_shut.subscribe().wait_for(|is_shut| !is_shut).await.map(drop);
            }
        };
        self.ended.run_until_cancelled(carry).await
    }
}

impl Drop for Shut {
    fn drop(&mut self) {
        self.0.is_shut.send_replace(self.0.ended.is_cancelled());
    }
}

impl Link {
    pub(crate) fn new(slot: String, namespace: Namespace) -> Self {
        let (ended, kept, is_shut) = Default::default();
        Self { slot, namespace: namespace.into(), ended, kept, is_shut }
    }

    pub(crate) fn valve(&self) -> Valve {
        Valve { ended: self.ended.clone(), is_shut: self.is_shut.clone() }
    }

    /// Holds back all that the guest says to clients from now on.
    pub(crate) fn shut_valve(&self) -> Shut {
        self.is_shut.send_replace(true);
        Shut(self.valve())
    }

    pub(crate) async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let kept = self.kept().take_if(|_| port == ENVD_PORT);
        match kept.filter(|(_, since)| since.elapsed() < FRESH) {
            Some((stream, _)) => Ok(stream),
            None => self.namespace.connect(port).await,
        }
    }

    /// Leaves a connection on which envd has just answered to whoever comes next. So a new sandbox's
    /// first request waits neither for one connection to close nor for another to open.
    pub(crate) fn keep(&self, stream: TcpStream) {
        *self.kept() = Some((stream, Instant::now()));
    }

    fn kept(&self) -> MutexGuard<'_, Option<(TcpStream, Instant)>> {
        self.kept.lock().expect("not poisoned")
    }
}
