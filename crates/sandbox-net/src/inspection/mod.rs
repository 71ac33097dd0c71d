//! The server's side of the connections that the kernel cannot judge by itself.
//!
//! The guest's table *diverts* such a connection to a socket in the guest's namespace. The server accepts it there,
//! and hands it to the guest's [relay](egress_relay), which outlives the server. The relay reads the connection's
//! first bytes, and asks the server what is to become of it.
//!
//! A guest has its own sockets and its own limits, so one that floods them delays only itself. A namespace has
//! neither the sockets nor a relay until a policy needs them.

mod answers;
mod relay;
mod verdict;

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use egress_relay::protocol::QUESTION_SOCKET;
use egress_relay::{RELAY_UID, channel};
use envd_proto::net::GATEWAY_ADDRESS;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use self::relay::Relay;
use crate::dns::{Resolver, make_room};
use crate::egress::{DIVERSION_PORT, Egress};
use crate::task::Task;

/// How many connections are being handed over at once, and how many questions are being answered. Further ones wait.
const MAX_UNDER_WAY: usize = 64;
const BACKLOG: u32 = 1024;
const SERVICE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last server may take to close its socket for questions.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(5);
const BACKOFF: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Inspector {
    resolver: Arc<Resolver>,
    relay: Arc<Relay>,
    task: OnceCell<Task>,
}

impl Inspector {
    pub(crate) fn new(resolver: Arc<Resolver>) -> Self {
        Self {
            relay: Arc::new(Relay::new(Arc::clone(&resolver.egress))),
            resolver,
            task: OnceCell::new(),
        }
    }

    /// Starts to take diverted connections and the relay's questions, unless it does so already.
    pub(crate) async fn start(&self) -> io::Result<()> {
        let start = async || {
            let (diverted, questions) = listen(&self.resolver.egress).await?;
            let resolver = Arc::clone(&self.resolver);
            let relay = Arc::clone(&self.relay);
            io::Result::Ok(Task::spawn(async move {
                tokio::join!(
                    take_connections(diverted, &resolver.egress, &relay),
                    take_questions(questions, &resolver),
                    relay.keep_watching()
                )
            }))
        };
        self.task.get_or_try_init(start).await.map(drop)
    }

    /// Takes over the relay that an earlier server has left, if there is one.
    pub(crate) async fn adopt(&self) -> io::Result<()> {
        if self.relay.is_running().await { self.start().await } else { Ok(()) }
    }

    /// Cuts the relayed connections that the present policy does not allow.
    pub(crate) async fn review(&self) -> io::Result<()> {
        if self.task.initialized() { self.relay.review().await } else { Ok(()) }
    }

    /// Closes the sockets, so that the next server can listen. The relay carries on.
    pub(crate) async fn stop_serving(&self) {
        if let Some(task) = self.task.get() {
            task.stop().await;
        }
    }

    pub(crate) async fn stop_relay(&self) {
        if self.task.initialized() {
            self.relay.stop().await;
        }
    }
}

async fn listen(egress: &Egress) -> io::Result<(TcpListener, UnixListener)> {
    let deadline = Instant::now() + TAKEOVER_TIMEOUT;
    loop {
        let runtime = tokio::runtime::Handle::current();
        let bind = move || {
            let _runtime = runtime.enter();
            let questions = UnixListener::bind(format!("\0{QUESTION_SOCKET}"))?;
            let diverted = TcpSocket::new_v4()?;
            // The connections that the last server accepted are still open on this port.
            diverted.set_reuseaddr(true)?;
            diverted.bind((GATEWAY_ADDRESS, DIVERSION_PORT).into())?;
            Ok((diverted.listen(BACKLOG)?, questions))
        };
        match egress.slot.inside(bind).await {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                sleep(BACKOFF).await
            }
            outcome => return outcome,
        }
    }
}

async fn take_connections(listener: TcpListener, egress: &Arc<Egress>, relay: &Arc<Relay>) {
    let mut under_way = JoinSet::new();
    loop {
        make_room(&mut under_way, MAX_UNDER_WAY).await;
        let Ok((guest, _)) = listener.accept().await else {
            sleep(BACKOFF).await;
            continue;
        };
        let egress = Arc::clone(egress);
        let relay = Arc::clone(relay);
        under_way.spawn(async move {
            if let Err(error) = hand_over(guest, &egress, &relay).await {
                tracing::warn!(%error, "cannot hand a guest's connection to its relay");
                egress.notices.note_crash();
            }
        });
    }
}

/// Fails only if the host is at fault.
async fn hand_over(guest: TcpStream, egress: &Egress, relay: &Relay) -> io::Result<()> {
    // If the connection goes no further, the guest gets a reset.
    guest.set_zero_linger()?;
    // This fails if the guest has reset the connection already.
    let Ok(address) = sockopt::ip_original_dst(&guest) else { return Ok(()) };
    let service = match connect_to_service(egress, address).await {
        Ok(service) => service,
        Err(reason) => {
            egress.notices.refuse(reason);
            return Ok(());
        }
    };
    relay
        .carry(address, &Vec::from_iter([&guest].into_iter().chain(&service).map(AsFd::as_fd)))
        .await
}

/// Returns `None` if `endpoint` is not that of a service which the guest has asked for.
async fn connect_to_service(
    egress: &Egress,
    endpoint: SocketAddrV4,
) -> Result<Option<TcpStream>, String> {
    let policy = egress.policy().await;
    let Some((hostname, service)) =
        egress.host.services.at(endpoint).filter(|(hostname, _)| policy.asks_for(hostname))
    else {
        return Ok(None);
    };
    let connected = timeout(SERVICE_TIMEOUT, TcpStream::connect(service.address))
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()));
    connected
        .map(Some)
        .map_err(|error| format!("the service {hostname} cannot be reached: {error}"))
}

async fn take_questions(listener: UnixListener, resolver: &Arc<Resolver>) {
    let mut under_way = JoinSet::new();
    loop {
        make_room(&mut under_way, MAX_UNDER_WAY).await;
        let Ok((stream, _)) = listener.accept().await else {
            sleep(BACKOFF).await;
            continue;
        };
        let resolver = Arc::clone(resolver);
        // A relay that gets no answer asks again.
        under_way.spawn(async move { _ = take_question(stream, &resolver).await });
    }
}

async fn take_question(mut stream: UnixStream, resolver: &Resolver) -> io::Result<()> {
    // The guest's VMM lives in this namespace too, and must not be told any secret.
    if ![0, RELAY_UID].contains(&stream.peer_cred()?.uid()) {
        return Ok(());
    }
    let (question, _) = channel::receive(&mut stream).await?;
    channel::send(&mut stream, &answers::answer(resolver, question).await, &[]).await
}
