//! Finds a node's sandboxes again when it opens, from the database and the running processes.

use std::collections::HashSet;
use std::sync::Arc;

use storaged::Status;
use vmm::{Exit, Process};

use crate::cluster::claims;
use crate::ending::{Cause, Ending, Reason};
use crate::error::{Error, Result, warn_if_failed};
use crate::instance::{Instance, storage_fault};
use crate::log::{Incident, LogEntry};
use crate::node::Node;
use crate::owner::Owner;
use crate::sandbox::{Placement, Record};
use crate::slot::Slot;
use crate::store::{self, Snapshot};
use crate::{fork_point, history, log, publish, rounds};

pub(crate) async fn recover(node: &Arc<Node>) -> Result<()> {
    let exports = node.storage.status().await?;
    let (mut found, records) = (Vec::new(), node.store.records()?);
    claims::check_membership(node, records.len())?;
    for record in records {
        let instance = match &record.placement {
            None => None,
            Some(placement) => match adopt(node, &record, placement, &exports).await? {
                Some(instance) => Some(instance),
                // Its head is older than what its client last saw, so it is not passed off as paused.
                None => {
                    bury(node, &record, placement, &exports).await?;
                    continue;
                }
            },
        };
        found.push((held(node, record.head)?, record, instance));
    }

    let slots = Vec::from_iter(found.iter().flat_map(|(.., instance)| instance).map(|it| &it.slot));
    let in_use: HashSet<_> = slots.iter().map(|slot| &slot.id).collect();
    for slot in store::list(&node.home.slots_dir())?.iter().filter(|slot| !in_use.contains(slot)) {
        warn_if_failed("clear an abandoned slot", Slot::clear(node, slot).await);
    }
    node.network.keep_only(&Vec::from_iter(slots.iter().map(|it| &*it.link.namespace))).await?;
    rounds::remove_stray_exports(node).await?;
    // Only now that nothing can fail does anything start to act on its own.
    for id in node.store.database(|db| db.published_and_ended())? {
        node.in_background(publish::withdraw(Arc::clone(node), id));
    }
    for (head, record, instance) in found {
        if instance.is_some() && record.sandbox.lifecycle.deadline <= jiff::Timestamp::now() {
            let entry =
                LogEntry::incident(Incident::ServerDown, "its deadline passed while no server ran");
            log::note(node, &record.sandbox.id, entry).await;
        }
        Owner::adopt(node, record, head, instance);
    }
    Ok(())
}

/// Ends a sandbox that was lost while there was no server. What is left of it tells why.
async fn bury(
    node: &Arc<Node>,
    record: &Record,
    placement: &Placement,
    exports: &Status,
) -> Result<()> {
    let dir = node.home.slots_dir().join(&placement.slot);
    let cause = if exports.disks.contains(&placement.slot) {
        let fault = storage_fault(node, &placement.slot, placement.origin).await;
        Cause::of_exit(Exit::found_in(&dir), fault)
    } else if Process::find(&dir)?.is_some() {
        Cause::storage_died()
    } else {
        Cause(Reason::NodeLost, None)
    };
    let (mut record, mut disk) = (record.clone(), None);
    if cause.0 != Reason::NodeLost {
        fork_point::secure_now(node, &mut record).await;
    }
    if exports.disks.contains(&placement.slot) {
        disk = history::disk_left(node, &record, cause.0).await;
    }
    let final_disk = disk.as_ref().map(|disk| disk.id);
    let ending = Ending { final_disk, ..Ending::new(record.clone(), cause) };
    history::record(node, &ending, &vmm::last_output(&dir))?;
    tracing::error_span!("sandbox", sandbox_id = record.sandbox.id)
        .in_scope(|| log::announce(&ending.entry()));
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
        let vm = node.engine.adopt(&dir, process.clone()).await?;
        Result::<_>::Ok(Instance {
            slot,
            vm,
            engine: placement.engine.clone(),
            origin: held(node, placement.origin)?,
            recording: None,
            seat: Some(node.seats.occupy(record.sandbox.machine)),
            storage: node.storage_life().clone(),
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
