//! The place where one VM runs: a folder, a uid, a cgroup, a network namespace and an exported disk.
//!
//! A slot has an id of its own, and knows nothing of the sandbox in it. So one sandbox can be leaving
//! one slot while it starts in the next. The folder is made first and removed last: whatever a crash
//! leaves of a slot can be found from it.

use std::fs::{self, File};
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandbox_net::Namespace;
use tokio::time::{sleep, timeout};
use vmm::{Cgroup, Process};

use crate::error::{Result, cannot, warn_if_failed};
use crate::link::Link;
use crate::node::Node;
use crate::random;

pub(crate) struct Slot {
    pub(crate) id: String,
    pub(crate) dir: PathBuf,
    pub(crate) link: Link,
}

impl Slot {
    pub(crate) async fn create(node: &Arc<Node>) -> Result<Self> {
        let id = loop {
            let id = hex::encode(random::bytes::<8>());
            if node.uids().insert(uid_of(&id)) {
                break id;
            }
        };
        let dir = node.home.slots_dir().join(&id);
        let namespace = async {
            fs::create_dir(&dir).map_err(cannot("create", &dir))?;
            Ok(node.network.create(uid_of(&id)).await?)
        };
        match namespace.await {
            Ok(namespace) => Ok(Self::new(id, dir, namespace)),
            Err(error) => {
                Self::release(node, &id).await;
                Err(error)
            }
        }
    }

    /// Takes over the slot in which `process` runs.
    pub(crate) async fn adopt(node: &Node, id: &str, process: &Process) -> Result<Self> {
        let path = process.proc_path("ns/net");
        let namespace = File::open(&path).map_err(cannot("open", &path))?;
        let namespace = node.network.adopt(namespace.into()).await?;
        node.uids().insert(uid_of(id));
        Ok(Self::new(id.to_owned(), node.home.slots_dir().join(id), namespace))
    }

    fn new(id: String, dir: PathBuf, namespace: Namespace) -> Self {
        Self { link: Link::new(id.clone(), namespace), id, dir }
    }

    pub(crate) fn uid(&self) -> u32 {
        uid_of(&self.id)
    }

    /// Makes the cgroup for its VMM, if the host has cgroups.
    pub(crate) async fn confine(&self, node: &Arc<Node>) -> Result<Option<Cgroup>> {
        let (name, dir) = (format!("aenv-{}", self.id), self.dir.clone());
        node.blocking(move |node| {
            Ok(node.cgroups.as_ref().map(|it| it.create(&name, &dir)).transpose()?)
        })
        .await
    }

    /// Removes the slot and all that is in it. What cannot be removed is left for the next start.
    pub(crate) async fn destroy(self, node: &Arc<Node>) {
        self.link.ended.cancel();
        let disconnected = self.link.namespace.destroy().await;
        warn_if_failed("remove a slot's network", disconnected.map_err(Into::into));
        Self::release(node, &self.id).await;
    }

    async fn release(node: &Arc<Node>, id: &str) {
        let cleared = Self::clear(node, id).await;
        warn_if_failed("clear a slot", cleared.map(|()| node.uids().remove(&uid_of(id))));
    }

    /// Removes whatever exists of the slot `id`. Its namespace goes with its last holder.
    pub(crate) async fn clear(node: &Arc<Node>, id: &str) -> Result<()> {
        let dir = node.home.slots_dir().join(id);
        if let Some(process) = Process::find(&dir)? {
            kill(node, id, &process).await?;
        }
        remove_export(node, id).await?;
        node.blocking(move |_| {
            Cgroup::remove(&dir)?;
            match fs::remove_dir_all(&dir) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                other => other.map_err(cannot("remove", &dir)),
            }
        })
        .await
    }
}

/// Kills the VMM in the slot `id`. It cannot die while one of its writes waits for room on the host.
pub(crate) async fn kill(node: &Node, id: &str, process: &Process) -> Result<()> {
    const USUAL: Duration = Duration::from_millis(200);
    if let Ok(killed) = timeout(USUAL, process.kill()).await {
        return Ok(killed?);
    }
    warn_if_failed("fail a disk's writes", node.storage.abandon(id).await.map_err(Into::into));
    Ok(process.kill().await?)
}

/// A storage process that has died has no exports, and its successor takes a moment to listen.
pub(crate) async fn remove_export(node: &Node, name: &str) -> Result<()> {
    for _ in 0..10 {
        match node.storage.remove(name).await {
            Err(storaged::Error::Unreachable { .. }) if !node.storage.is_running() => return Ok(()),
            Err(storaged::Error::Unreachable { .. }) => sleep(Duration::from_millis(500)).await,
            outcome => return Ok(outcome?),
        }
    }
    Ok(node.storage.remove(name).await?)
}

/// A folder for work that needs no VM. As a slot, it is cleared away even after a crash.
pub(crate) struct Scratch {
    node: Arc<Node>,
    id: String,
    dir: PathBuf,
}

impl Scratch {
    pub(crate) fn new(node: &Arc<Node>) -> Result<Self> {
        let id = random::id();
        let dir = node.home.slots_dir().join(&id);
        fs::create_dir(&dir).map_err(cannot("create", &dir))?;
        Ok(Self { node: Arc::clone(node), id, dir })
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.dir
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (node, id) = (Arc::clone(&self.node), std::mem::take(&mut self.id));
        self.node
            .tasks
            .spawn(async move { warn_if_failed("clear a slot", Slot::clear(&node, &id).await) });
    }
}

/// One of 2²⁷ uids in a range that lies above those of accounts and containers.
fn uid_of(slot: &str) -> u32 {
    let bits = slot.get(..8).and_then(|digits| u32::from_str_radix(digits, 16).ok());
    0x7800_0000 - 1 - bits.unwrap_or(0) % (1 << 27)
}
