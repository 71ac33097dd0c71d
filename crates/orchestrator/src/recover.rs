//! Finds a node's sandboxes again when it opens, from the database and the running processes.

use std::collections::HashSet;
use std::sync::Arc;

use storaged::Status;
use vmm::Process;

use crate::error::{Error, Result, warn_if_failed};
use crate::instance::Instance;
use crate::node::Node;
use crate::owner::Owner;
use crate::publish;
use crate::sandbox::{Placement, Record};
use crate::slot::Slot;
use crate::store::{self, Snapshot};

pub(crate) async fn recover(node: &Arc<Node>) -> Result<()> {
    let exports = node.storage.status().await?;
    let mut found = Vec::new();
    for record in node.store.records()? {
        let instance = match &record.placement {
            None => None,
            Some(placement) => match adopt(node, &record, placement, &exports).await? {
                Some(instance) => Some(instance),
                // Its head is older than what its client last saw, so it is not passed off as paused.
                None => {
                    tracing::warn!(
                        sandbox = record.sandbox.id,
                        "ended: its VM or its disk is gone"
                    );
                    node.store.forget(&record.sandbox.id)?;
                    continue;
                }
            },
        };
        found.push((held(node, record.head)?, record, instance));
    }

    let in_use: HashSet<_> =
        found.iter().flat_map(|(.., instance)| instance).map(|i| &i.slot.id).collect();
    for slot in store::list(&node.home.slots_dir())?.iter().filter(|slot| !in_use.contains(slot)) {
        warn_if_failed("clear an abandoned slot", Slot::clear(node, slot).await);
    }
    for name in &exports.memories {
        if name.parse().is_ok_and(|id| matches!(node.store.get(id), Ok(None))) {
            node.storage.remove(name).await?;
        }
    }
    // Only now that nothing can fail does anything start to act on its own.
    for id in node.store.database(|db| db.published_and_ended())? {
        node.in_background(publish::withdraw(Arc::clone(node), id));
    }
    for (head, record, instance) in found {
        Owner::spawn(node, record, head, instance);
    }
    Ok(())
}

async fn adopt(
    node: &Arc<Node>,
    record: &Record,
    placement: &Placement,
    exports: &Status,
) -> Result<Option<Instance>> {
    let dir = node.home.slots_dir().join(&placement.slot);
    let Some(process) = Process::find(&dir)?.filter(|_| exports.disks.contains(&placement.slot))
    else {
        return Ok(None);
    };
    if placement.engine.name != node.engine.info().name {
        return Err(Error::WrongEngine {
            what: format!("the running sandbox {}", record.sandbox.id),
            needed: placement.engine.clone().into(),
            available: node.engine.info().clone().into(),
        });
    }
    let adopted = async {
        let slot = Slot::adopt(node, &placement.slot, &process).await?;
        slot.link.namespace.set_policy(&record.sandbox.egress).await?;
        let mut vm = node.engine.adopt(&dir, process.clone()).await?;
        // The last server may have died in the middle of a capture.
        vm.thaw().await?;
        Result::<_>::Ok(Instance {
            slot,
            vm,
            engine: placement.engine.clone(),
            origin: held(node, placement.origin)?,
            recording: None,
        })
    };
    match adopted.await {
        Ok(instance) => Ok(Some(instance)),
        // A VM that is alive is never given up on, but this one may have exited just now.
        Err(error) => Process::find(&dir)?.map_or(Ok(None), |process| {
            Err(Error::Adoption {
                sandbox: record.sandbox.id.clone(),
                pid: process.pid(),
                source: error.into(),
            })
        }),
    }
}

/// The database's foreign keys promise that a snapshot which a record names is there.
fn held(node: &Node, id: snapshot_repo::SnapshotId) -> Result<Snapshot> {
    node.store.get(id)?.ok_or_else(|| Error::Database(format!("snapshot {id} is missing").into()))
}
