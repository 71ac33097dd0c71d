//! The way to a guest's ports.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use envd_proto::net::ENVD_PORT;
use sandbox_net::Namespace;
use tokio::net::TcpStream;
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
}

impl Link {
    pub(crate) fn new(slot: String, namespace: Namespace) -> Self {
        let (ended, kept) = Default::default();
        Self { slot, namespace: namespace.into(), ended, kept }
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
