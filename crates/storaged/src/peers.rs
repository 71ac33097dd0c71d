//! Shares the cache with other nodes, over iroh's QUIC.
//!
//! An address is `<public key>@<ip>:<port>`, so no relay or DNS is involved, and only the node that announced
//! the address can answer. Each stream carries one JSON request, which includes the cluster's secret. The
//! answer is the requested bytes, or is empty.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use iroh::endpoint::{Connection, Incoming, RecvStream, SendStream, presets};
use iroh::{Endpoint, EndpointAddr, RelayMode};
use serde::{Deserialize, Serialize};
use snapshot_repo::{Blob, Cache};
use subtle::ConstantTimeEq;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::protocol::PeerSettings;

const ALPN: &[u8] = b"aenv/cache/1";
const MAX_REQUEST: usize = 16 << 10;
const MAX_ANSWER: usize = 1 << 20;
/// The timeout for a request to a peer. It is short because the repository can serve the same bytes.
const LIMIT: Duration = Duration::from_secs(3);
/// How long a peer is skipped after it has failed.
const FAILURE_BACKOFF: Duration = Duration::from_secs(30);
const MAX_HINTS: usize = 1 << 16;

#[derive(Serialize, Deserialize)]
struct Request {
    secret: String,
    blob: Blob,
    range: Range<u64>,
}

pub(crate) struct Swarm {
    pub(crate) settings: PeerSettings,
    endpoint: Endpoint,
    /// For each blob, the addresses of the peers that may have it cached.
    hints: Mutex<HashMap<Blob, Vec<String>>>,
    links: Mutex<HashMap<String, Link>>,
}

enum Link {
    Open(Arc<OnceCell<Connection>>),
    Failed(Instant),
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("not poisoned")
}

impl Swarm {
    /// Starts to serve `cache` to peers, until [`leave`](Self::leave) is called.
    pub(crate) async fn join(settings: PeerSettings, cache: Cache) -> io::Result<Arc<Self>> {
        let builder = Endpoint::builder(presets::Minimal).relay_mode(RelayMode::Disabled);
        let builder = builder.alpns(vec![ALPN.to_vec()]).clear_ip_transports();
        let builder = builder.bind_addr(settings.listen).map_err(io::Error::other)?;
        let endpoint = builder.bind().await.map_err(io::Error::other)?;
        let listener = endpoint.clone();
        let secret = Arc::<str>::from(&*settings.secret);
        tokio::spawn(async move {
            while let Some(incoming) = listener.accept().await {
                tokio::spawn(serve_connection(incoming, Arc::clone(&secret), cache.clone()));
            }
        });
        Ok(Arc::new(Self { settings, endpoint, hints: Mutex::default(), links: Mutex::default() }))
    }

    pub(crate) async fn leave(&self) {
        self.endpoint.close().await;
    }

    pub(crate) fn address(&self) -> Option<String> {
        Some(format!("{}@{}", self.endpoint.id(), self.endpoint.bound_sockets().first()?))
    }

    pub(crate) fn hint(&self, blob: Blob, addresses: Vec<String>) {
        let mut hints = lock(&self.hints);
        if hints.len() >= MAX_HINTS {
            hints.clear();
            lock(&self.links).clear();
        }
        hints.insert(blob, addresses);
    }

    /// Returns the shared connection to a peer, which is opened on first use, or `None` if the peer failed
    /// recently.
    fn link(&self, address: &str) -> Option<Arc<OnceCell<Connection>>> {
        let mut links = lock(&self.links);
        match links.get(address) {
            Some(Link::Failed(time)) if time.elapsed() < FAILURE_BACKOFF => return None,
            Some(Link::Open(link)) if link.get().is_none_or(|it| it.close_reason().is_none()) => {
                return Some(Arc::clone(link));
            }
            _ => {}
        }
        let link = Arc::<OnceCell<_>>::default();
        links.insert(address.to_owned(), Link::Open(Arc::clone(&link)));
        Some(link)
    }

    async fn ask(
        &self,
        link: &OnceCell<Connection>,
        address: &str,
        request: &[u8],
    ) -> io::Result<Vec<u8>> {
        let connection = link.get_or_try_init(|| self.connect(address)).await?;
        let (mut sender, mut receiver) = connection.open_bi().await.map_err(io::Error::other)?;
        sender.write_all(request).await.map_err(io::Error::other)?;
        sender.finish().map_err(io::Error::other)?;
        receiver.read_to_end(MAX_ANSWER).await.map_err(io::Error::other)
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        let (key, socket) = address.split_once('@').ok_or(io::ErrorKind::InvalidInput)?;
        let socket: SocketAddr = socket.parse().map_err(io::Error::other)?;
        let peer = EndpointAddr::new(key.parse().map_err(io::Error::other)?).with_ip_addr(socket);
        self.endpoint.connect(peer, ALPN).await.map_err(io::Error::other)
    }
}

#[async_trait]
impl snapshot_repo::Peers for Swarm {
    async fn read(&self, blob: Blob, range: Range<u64>) -> Option<Bytes> {
        let addresses = lock(&self.hints).get(&blob)?.clone();
        let request = Request { secret: self.settings.secret.clone(), blob, range };
        let request = serde_json::to_vec(&request).ok()?;
        for address in addresses {
            let Some(link) = self.link(&address) else { continue };
            let asked = timeout(LIMIT, self.ask(&link, &address, &request)).await;
            match asked.map_err(io::Error::from).flatten() {
                Ok(bytes) if bytes.is_empty() => {}
                Ok(bytes) => return Some(bytes.into()),
                Err(error) => {
                    tracing::warn!(address, %error, "a peer has failed, and is passed over for a while");
                    lock(&self.links).insert(address, Link::Failed(Instant::now()));
                }
            }
        }
        None
    }
}

async fn serve_connection(incoming: Incoming, secret: Arc<str>, cache: Cache) {
    let Ok(connection) = incoming.await else { return };
    while let Ok(stream) = connection.accept_bi().await {
        tokio::spawn(timeout(LIMIT, answer(stream, Arc::clone(&secret), cache.clone())));
    }
}

/// Answers one request. Dropping the stream finishes it, so on any failure the peer gets an empty answer.
async fn answer(
    (mut sender, mut receiver): (SendStream, RecvStream),
    secret: Arc<str>,
    cache: Cache,
) -> Option<()> {
    let request: Request =
        serde_json::from_slice(&receiver.read_to_end(MAX_REQUEST).await.ok()?).ok()?;
    bool::from(request.secret.as_bytes().ct_eq(secret.as_bytes())).then_some(())?;
    let bytes = tokio::task::spawn_blocking(move || cache.share(request.blob, request.range));
    sender.write_all(&bytes.await.ok()??).await.ok()
}
