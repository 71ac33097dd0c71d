//! The place where one VM runs: a folder, a uid, a cgroup, a network namespace and exported disks.
//!
//! A slot has an id of its own, and knows nothing of the sandbox in it. So a sandbox can start in one slot
//! while it is still leaving another. The folder is made first and removed last, so whatever a crash leaves
//! of a slot can be found from the folder.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use node_store::{files, remove_export};
use node_tasks::{Tasks, lock, warn_if_failed};
use sandbox_model::{cannot, random};
use sandbox_net::{Namespace, Network, Policy};
use tokio::time::timeout;
use vmm::{Cgroup, Cgroups, Process};

use crate::disks::Disk;
use crate::error::Result;

/// A killed VMM is usually gone within this time.
const USUAL_EXIT_TIME: Duration = Duration::from_millis(200);

/// Makes and removes slots.
pub(crate) struct Slots {
    pub(crate) network: Network,
    dir: PathBuf,
    cgroups: Option<Cgroups>,
    uids_in_use: Mutex<HashSet<u32>>,
    storage: storaged::Client,
    tasks: Tasks,
}

pub(crate) struct Slot {
    pub(crate) id: String,
    pub(crate) dir: PathBuf,
    pub(crate) namespace: Arc<Namespace>,
}

impl Slot {
    pub(crate) fn uid(&self) -> u32 {
        uid_of(&self.id)
    }

    /// Sets what the guest may reach, and the id by which services know it. With `None`, all of its traffic is dropped.
    pub(crate) async fn apply_policy(
        &self,
        sandbox_id: &str,
        egress: Option<&Policy>,
    ) -> Result<(), sandbox_net::Error> {
        self.namespace.set_sandbox_id(sandbox_id);
        match egress {
            Some(policy) => self.namespace.set_policy(policy).await,
            None => self.namespace.hold().await,
        }
    }
}

impl Slots {
    pub(crate) fn new(
        dir: PathBuf,
        network: Network,
        cgroups: Option<Cgroups>,
        storage: storaged::Client,
        tasks: Tasks,
    ) -> Self {
        Self { network, dir, cgroups, uids_in_use: Mutex::default(), storage, tasks }
    }

    pub(crate) fn dir_of(&self, id: &str) -> PathBuf {
        self.dir.join(id)
    }

    /// Makes a slot's folder and its network namespace.
    pub(crate) async fn create(&self) -> Result<Slot> {
        let id = loop {
            let id = hex::encode(random::bytes::<8>());
            if lock(&self.uids_in_use).insert(uid_of(&id)) {
                break id;
            }
        };
        let dir = self.dir_of(&id);
        let namespace = async {
            fs::create_dir(&dir).map_err(cannot("create", &dir))?;
            Ok(self.network.create(uid_of(&id)).await?)
        };
        match namespace.await {
            Ok(namespace) => Ok(Slot { id, dir, namespace: Arc::new(namespace) }),
            Err(error) => {
                self.release(&id).await;
                Err(error)
            }
        }
    }

    /// Takes over the slot in which an earlier server started `vmm`.
    pub(crate) async fn adopt(&self, id: &str, vmm: &Process) -> Result<Slot> {
        let path = vmm.proc_path("ns/net");
        let namespace = File::open(&path).map_err(cannot("open", &path))?;
        let namespace = self.network.adopt(namespace.into()).await?;
        lock(&self.uids_in_use).insert(uid_of(id));
        Ok(Slot { id: id.to_owned(), dir: self.dir_of(id), namespace: Arc::new(namespace) })
    }

    /// Makes the cgroup for a slot's VMM, if the host has cgroups.
    pub(crate) async fn create_cgroup(&self, slot: &Slot) -> Result<Option<Cgroup>> {
        let Some(cgroups) = self.cgroups.clone() else { return Ok(None) };
        let name = format!("aenv-{}", slot.id);
        let dir = slot.dir.clone();
        self.tasks.blocking(move || Ok(Some(cgroups.create(&name, &dir)?))).await
    }

    /// Kills the VMM in a slot, and waits until it is gone.
    pub(crate) async fn kill_vmm(&self, id: &str, vmm: &Process) -> Result<()> {
        if let Ok(killed) = timeout(USUAL_EXIT_TIME, vmm.kill()).await {
            return Ok(killed?);
        }
        // A process cannot die while one of its writes waits for space on the host's disk.
        for disk in Disk::all_in(&self.dir_of(id)) {
            warn_if_failed("fail a disk's writes", self.storage.abandon(&disk.export).await);
        }
        Ok(vmm.kill().await?)
    }

    /// Removes a slot and all that is in it. What cannot be removed is left for the next server.
    pub(crate) async fn destroy(&self, slot: Slot) {
        warn_if_failed("remove a slot's network", slot.namespace.destroy().await);
        self.release(&slot.id).await;
    }

    /// Removes every slot but those that are `in_use` and those with the ids `dead`, and cuts off the networks of all
    /// that are not in use.
    pub(crate) async fn remove_all_but(&self, in_use: &[&Slot], dead: &[&String]) -> Result<()> {
        lock(&self.uids_in_use).extend(dead.iter().map(|id| uid_of(id)));
        let ids_in_use: HashSet<_> =
            in_use.iter().map(|slot| &slot.id).chain(dead.iter().copied()).collect();
        for id in files::list(&self.dir)?.iter().filter(|id| !ids_in_use.contains(id)) {
            warn_if_failed("clear an abandoned slot", self.clear(id).await);
        }
        let namespaces: Vec<_> = in_use.iter().map(|slot| &*slot.namespace).collect();
        Ok(self.network.keep_only(&namespaces).await?)
    }

    /// Shortens the console's file in every slot. A guest could otherwise fill the host's disk through it.
    pub(crate) async fn trim_consoles(&self) -> Result<()> {
        let dir = self.dir.clone();
        let trim = move || {
            let outcomes =
                files::list(&dir)?.into_iter().map(|id| vmm::trim_console(&dir.join(id)));
            // One failure does not stop the rest.
            Ok(outcomes.fold(Ok(()), Result::and)?)
        };
        self.tasks.blocking(trim).await
    }

    /// Clears a slot, and frees its uid for reuse. If clearing fails, the uid stays reserved, because files
    /// or a process may still belong to it.
    pub(crate) async fn release(&self, id: &str) {
        let cleared = self.clear(id).await;
        if cleared.is_ok() {
            lock(&self.uids_in_use).remove(&uid_of(id));
        }
        warn_if_failed("clear a slot", cleared);
    }

    /// Removes whatever exists of a slot. The kernel removes its namespace when the last user is gone.
    async fn clear(&self, id: &str) -> Result<()> {
        let dir = self.dir_of(id);
        if let Some(vmm) = Process::find(&dir)? {
            self.kill_vmm(id, &vmm).await?;
        }
        for disk in Disk::all_in(&dir) {
            remove_export(&self.storage, &disk.export).await?;
        }
        let remove = move || {
            Cgroup::remove(&dir)?;
            Ok(files::remove_folder_if_present(&dir)?)
        };
        self.tasks.blocking(remove).await
    }
}

/// Maps a slot's id to one of 2²⁷ uids, in a range above those of accounts and containers.
fn uid_of(slot: &str) -> u32 {
    let bits = slot.get(..8).and_then(|digits| u32::from_str_radix(digits, 16).ok());
    0x7800_0000 - 1 - bits.unwrap_or(0) % (1 << 27)
}
