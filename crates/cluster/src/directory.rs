//! A cached list of the cluster's members, kept up to date by a watch on etcd. While etcd is unreachable, the
//! list stays as it was.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::error::{Error, Result};
use crate::etcd::{Change, Etcd};
use crate::keys::{self, Registration};

const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct Directory {
    etcd: Etcd,
    members: watch::Sender<Arc<Members>>,
    /// Why `members` may be out of date, or `None` while the watch on etcd works.
    stale_reason: Mutex<Option<String>>,
}

#[derive(Clone, Default)]
pub(crate) struct Members {
    pub(crate) nodes: BTreeMap<String, Arc<Node>>,
    /// The URL of each scheduler, by the scheduler's id.
    pub(crate) schedulers: BTreeMap<String, String>,
    /// The URL of each node that has joined the cluster, by the node's id. Lost nodes are included.
    pub(crate) homes: BTreeMap<String, String>,
}

pub(crate) struct Node {
    pub(crate) id: String,
    pub(crate) registration: Registration,
    /// Cancelled when the node leaves the cluster. From then on its sandboxes may run elsewhere, so no more of
    /// the node's responses are passed on.
    pub(crate) gone: CancellationToken,
}

impl Node {
    pub(crate) fn url(&self) -> &str {
        &self.registration.url
    }
}

impl Members {
    pub(crate) fn serving(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.values().filter(|node| node.registration.is_serving)
    }

    /// Chooses a serving node for `key` by rendezvous hashing, preferring the nodes that take new work. Every
    /// caller gets the same node for the same key, and most keys keep their node when other nodes join or leave.
    pub(crate) fn node_for(&self, key: &str) -> Option<Arc<Node>> {
        let seed = xxh3_64(key.as_bytes());
        let rank = |it: &&Arc<Node>| {
            (it.registration.takes_work, xxh3_64_with_seed(it.id.as_bytes(), seed))
        };
        self.serving().max_by_key(rank).cloned()
    }

    pub(crate) fn any_node(&self) -> Option<Arc<Node>> {
        self.node_for(&fastrand::u64(..).to_string())
    }

    /// Applies one change from etcd. A node that is also in `old` keeps its [`gone`](Node::gone) token, unless
    /// that token has been cancelled.
    fn apply(&mut self, change: Change, old: &Self) {
        let (key, entry) = match &change {
            Change::Put(entry) => (&entry.key, Some(entry)),
            Change::Deleted(key) => (key, None),
        };
        fn set<T>(map: &mut BTreeMap<String, T>, id: &str, value: Option<T>) {
            match value {
                Some(value) => map.insert(id.to_owned(), value),
                None => map.remove(id),
            };
        }
        if let Some(id) = key.strip_prefix(keys::NODES) {
            let node = entry.and_then(|it| it.parse().ok()).map(|registration| {
                let gone =
                    old.nodes.get(id).map(|it| it.gone.clone()).filter(|it| !it.is_cancelled());
                Arc::new(Node { id: id.to_owned(), registration, gone: gone.unwrap_or_default() })
            });
            if let Some(left) = self.nodes.get(id)
                && node.is_none()
            {
                left.gone.cancel();
            }
            set(&mut self.nodes, id, node);
        } else if let Some(id) = key.strip_prefix(keys::SCHEDULERS) {
            set(&mut self.schedulers, id, entry.and_then(|it| it.parse().ok()));
        } else if let Some(id) = key.strip_prefix(keys::HOMES) {
            set(&mut self.homes, id, entry.and_then(|it| it.parse().ok()));
        }
    }
}

impl Directory {
    pub(crate) fn new(etcd: Etcd) -> Self {
        let stale_reason = Mutex::new(Some("it has not answered yet".into()));
        Self { etcd, members: watch::Sender::default(), stale_reason }
    }

    pub(crate) fn members(&self) -> Arc<Members> {
        self.members.borrow().clone()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Arc<Members>> {
        self.members.subscribe()
    }

    /// Fails while etcd is unreachable, which means that the list of members may be out of date.
    pub(crate) fn check(&self) -> Result<()> {
        self.stale_reason
            .lock()
            .expect("not poisoned")
            .clone()
            .map_or(Ok(()), |why| Err(Error::Etcd(why)))
    }

    /// Aborts every open request and connection to any node, as if each node had left and joined again.
    pub(crate) fn disconnect_all(&self) {
        let mut members = Members::clone(&self.members());
        for node in members.nodes.values_mut() {
            node.gone.cancel();
            let id = node.id.clone();
            let registration = node.registration.clone();
            *node = Arc::new(Node { id, registration, gone: CancellationToken::new() });
        }
        self.members.send_replace(members.into());
    }

    /// Keeps the directory up to date. When the watch has been quiet for `silence_limit`, a read checks that
    /// etcd still answers.
    pub(crate) async fn follow(&self, silence_limit: Duration) -> Infallible {
        let mut was_logged = false;
        loop {
            let Err(error) = self.follow_once(silence_limit, &mut was_logged).await else {
                continue;
            };
            if !std::mem::replace(&mut was_logged, true) {
                tracing::warn!("{error}");
            }
            let why = if let Error::Etcd(why) = error { why } else { error.to_string() };
            *self.stale_reason.lock().expect("not poisoned") = Some(why);
            sleep(RETRY).await;
        }
    }

    async fn follow_once(&self, silence_limit: Duration, was_logged: &mut bool) -> Result<()> {
        let (entries, revision) = self.etcd.list(keys::MEMBERS).await?;
        self.update(Members::default(), entries.into_iter().map(Change::Put).collect());
        let mut watch = self.etcd.watch(keys::MEMBERS, revision).await?;
        *self.stale_reason.lock().expect("not poisoned") = None;
        if std::mem::take(was_logged) {
            tracing::info!("etcd answers again");
        }
        while !watch.may_be_stale() {
            match timeout(silence_limit, watch.next()).await {
                Ok(Ok(changes)) => self.update(Members::clone(&self.members()), changes),
                // The watch has broken, but another member of etcd may still work. So start again without an
                // error.
                Ok(Err(_)) => break,
                Err(_) => drop(self.etcd.get(keys::FORMAT).await?),
            }
        }
        sleep(RETRY).await;
        Ok(())
    }

    fn update(&self, mut members: Members, changes: Vec<Change>) {
        let old = self.members();
        changes.into_iter().for_each(|change| members.apply(change, &old));
        let left = old.nodes.values().filter(|node| !members.nodes.contains_key(&node.id));
        left.for_each(|node| node.gone.cancel());
        self.members.send_replace(members.into());
    }
}
