//! Who is in the cluster, as etcd last said. While etcd is silent, this stays as it was.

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
    /// Why it may be out of date, if it may.
    doubt: Mutex<Option<String>>,
}

#[derive(Clone, Default)]
pub(crate) struct Members {
    pub(crate) nodes: BTreeMap<String, Arc<Node>>,
    /// Their URLs, by id.
    pub(crate) schedulers: BTreeMap<String, String>,
    /// The URL of each node that has been here, lost or not.
    pub(crate) homes: BTreeMap<String, String>,
}

pub(crate) struct Node {
    pub(crate) id: String,
    pub(crate) registration: Registration,
    /// Cancelled when it leaves. From then on its sandboxes may be elsewhere, so nothing more of it is
    /// passed on.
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

    /// The same node for the same `key`, whoever asks, and mostly also after others have come or gone.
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

    /// `old` has the nodes whose tokens go on.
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
            if let Some(left) = self.nodes.get(id).filter(|_| node.is_none()) {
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
        let doubt = Mutex::new(Some("it has not answered yet".into()));
        Self { etcd, members: watch::Sender::default(), doubt }
    }

    pub(crate) fn members(&self) -> Arc<Members> {
        self.members.borrow().clone()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Arc<Members>> {
        self.members.subscribe()
    }

    /// Fails while etcd is silent.
    pub(crate) fn check(&self) -> Result<()> {
        self.doubt.lock().expect("not poisoned").clone().map_or(Ok(()), |why| Err(Error::Etcd(why)))
    }

    /// Breaks all that is open to any node, as if each had left and come back.
    pub(crate) fn sever(&self) {
        let mut members = Members::clone(&self.members());
        for node in members.nodes.values_mut() {
            node.gone.cancel();
            let (id, registration) = (node.id.clone(), node.registration.clone());
            *node = Arc::new(Node { id, registration, gone: CancellationToken::new() });
        }
        self.members.send_replace(members.into());
    }

    /// Keeps it up to date. A watch that has been quiet for `patience` is tested with a read.
    pub(crate) async fn follow(&self, patience: Duration) -> Infallible {
        let mut was_logged = false;
        loop {
            let Err(error) = self.follow_once(patience, &mut was_logged).await else { continue };
            if !std::mem::replace(&mut was_logged, true) {
                tracing::warn!("{error}");
            }
            let why = if let Error::Etcd(why) = error { why } else { error.to_string() };
            *self.doubt.lock().expect("not poisoned") = Some(why);
            sleep(RETRY).await;
        }
    }

    async fn follow_once(&self, patience: Duration, was_logged: &mut bool) -> Result<()> {
        let (entries, revision) = self.etcd.list(keys::MEMBERS).await?;
        self.update(Members::default(), entries.into_iter().map(Change::Put).collect());
        let mut watch = self.etcd.watch(keys::MEMBERS, revision).await?;
        *self.doubt.lock().expect("not poisoned") = None;
        if std::mem::take(was_logged) {
            tracing::info!("etcd answers again");
        }
        while !watch.is_doubtful() {
            match timeout(patience, watch.next()).await {
                Ok(Ok(changes)) => self.update(Members::clone(&self.members()), changes),
                // Another member may well go on.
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
