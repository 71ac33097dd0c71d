//! The record of each connection that the relay carries, by which a change of policy reaches that connection.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, Weak};

use rustls::RootCertStore;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, RwLock, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::protocol::{Connection, Header, MAX_OPEN_STREAMS, Protocol, Question, Verdict};
use crate::server::{Answer, ask};

/// The tickets of all connections.
pub(crate) struct Tickets {
    all: watch::Sender<Vec<Weak<Ticket>>>,
    /// Held for reading while a verdict is asked for and noted, and for writing by a review. So no verdict
    /// under an old policy can be noted after the review for the new one.
    verdicts: RwLock<()>,
    roots: OnceCell<Arc<RootCertStore>>,
    streams: Arc<Semaphore>,
}

impl Default for Tickets {
    fn default() -> Self {
        Self {
            all: watch::Sender::default(),
            verdicts: RwLock::default(),
            roots: OnceCell::new(),
            streams: Arc::new(Semaphore::new(MAX_OPEN_STREAMS)),
        }
    }
}

impl Tickets {
    pub(crate) fn issue(self: &Arc<Self>, address: SocketAddrV4) -> Arc<Ticket> {
        let connection = Connection { address, protocol: Protocol::Unknown };
        let ticket = Arc::new(Ticket {
            state: Mutex::new((connection, None)),
            reached: Mutex::default(),
            cut: CancellationToken::new(),
            tickets: Arc::clone(self),
        });
        self.all.send_modify(|all| all.push(Arc::downgrade(&ticket)));
        ticket
    }

    /// A list with an entry for each open connection, and its changes.
    pub(crate) fn watch(&self) -> watch::Receiver<Vec<Weak<Ticket>>> {
        self.all.subscribe()
    }

    /// Cuts each connection that the server now refuses, for which it now has other headers, or which it would now send
    /// to another address.
    pub(crate) async fn review(&self) {
        let _no_new_verdicts = self.verdicts.write().await;
        let all = self.all.borrow().clone();
        for ticket in all.iter().filter_map(Weak::upgrade) {
            let (connection, Some(old)) = ticket.state() else { continue };
            let still_holds =
                |new: Verdict| old == Verdict::Inspect || headers_of(&new) == headers_of(&old);
            let is_allowed = ask(Question::Verdict(connection)).await.is_ok_and(still_holds);
            if !is_allowed || !ticket.may_stay_at_its_address().await {
                ticket.cut.cancel();
            }
        }
    }
}

fn headers_of(verdict: &Verdict) -> &[Header] {
    if let Verdict::Http(headers) = verdict { headers } else { &[] }
}

/// Stands for one connection. Each task that works for the connection holds it.
pub(crate) struct Ticket {
    /// What the server was last asked, and what it answered.
    state: Mutex<(Connection, Option<Verdict>)>,
    /// The address at which the connection's hostname was last reached.
    reached: Mutex<Option<Ipv4Addr>>,
    cut: CancellationToken,
    tickets: Arc<Tickets>,
}

impl Ticket {
    pub(crate) fn connection(&self) -> Connection {
        self.state().0
    }

    /// The authorities that real servers' certificates must be from, which all connections share.
    pub(crate) fn roots(&self) -> &OnceCell<Arc<RootCertStore>> {
        &self.tickets.roots
    }

    /// Returns a place for one more request of HTTP/2, if the relay has one left.
    pub(crate) fn open_stream(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.tickets.streams).try_acquire_owned().ok()
    }

    /// Asks what is to become of the connection, now that it has proved to be of this `protocol`.
    pub(crate) async fn verdict(&self, protocol: Protocol) -> Answer<Verdict> {
        let _no_review = self.tickets.verdicts.read().await;
        let connection = Connection { protocol, ..self.connection() };
        let verdict: Verdict = ask(Question::Verdict(connection.clone())).await?;
        *self.state.lock().expect("no holder panics") = (connection, Some(verdict.clone()));
        Ok(verdict)
    }

    /// Runs `work` in a task of its own, until it ends or the connection is cut.
    pub(crate) fn spawn(self: &Arc<Self>, work: impl Future + Send + 'static) {
        let ticket = Arc::clone(self);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = ticket.cut.cancelled() => {}
                _ = work => {}
            }
        });
    }

    pub(crate) fn note_reached(&self, address: Ipv4Addr) {
        *self.reached.lock().expect("no holder panics") = Some(address);
    }

    /// While an address was not denied, the guest could reach it under any hostname.
    async fn may_stay_at_its_address(&self) -> bool {
        let Some(reached) = *self.reached.lock().expect("no holder panics") else { return true };
        let mut connection = self.connection();
        connection.address.set_ip(reached);
        let addresses: Answer<Vec<Ipv4Addr>> = ask(Question::Addresses(connection)).await;
        addresses.is_ok_and(|addresses| addresses.contains(&reached))
    }

    fn state(&self) -> (Connection, Option<Verdict>) {
        self.state.lock().expect("no holder panics").clone()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.tickets.all.send_modify(|all| all.retain(|it| it.strong_count() > 0));
    }
}
