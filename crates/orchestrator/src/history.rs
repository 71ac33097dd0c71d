//! What can still be done with a sandbox that has ended, until it is forgotten.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use snapshot_repo::SnapshotId;

use crate::boot::{self, Loss};
use crate::cluster::claims;
use crate::database::BATCH;
use crate::ending::{Ending, Reason};
use crate::error::{Error, Result};
use crate::instance::IfServiceFails;
use crate::log::LogEntry;
use crate::node::Node;
use crate::options::Resume;
use crate::owner::Owner;
use crate::sandbox::{Durable, Record, Sandbox};
use crate::store::Snapshot;
use crate::{capture, lineage, publish};

/// Moves a sandbox from the living to the ended, and counts it. Blocks.
pub(crate) fn record(node: &Node, ending: &Ending, console: &str) -> Result<()> {
    node.store.bury(ending, console)?;
    node.metrics.count_ending(ending.reason);
    Ok(())
}

/// The disk of a sandbox whose VM has died, if it is to be kept. Not getting it does not hold up the end.
pub(crate) async fn disk_left(
    node: &Arc<Node>,
    record: &Record,
    reason: Reason,
) -> Option<Snapshot> {
    if node.config.keep_final_disk.is_none() && !reason.leaves_disk_to_boot() {
        return None;
    }
    let complain = |error: &Error| {
        tracing::warn!(error = error.with_causes(), "cannot keep the final disk");
    };
    Box::pin(capture::salvage_disk(node, record)).await.inspect_err(complain).ok()?
}

pub(crate) async fn find(node: &Arc<Node>, id: &str) -> Result<Ending> {
    let owned = id.to_owned();
    let found = node.blocking(move |node| node.store.database(|db| db.ending(&owned))).await?;
    found.ok_or_else(|| match node.sandboxes().contains_key(id) {
        true => Error::NotEnded(id.to_owned()),
        false => Error::NoSuchSandbox(id.to_owned()),
    })
}

/// Runs a lost sandbox again, from the disk that its guest left or else from its last durable snapshot.
/// If this fails, it stays as it was.
pub(crate) async fn restore(node: &Arc<Node>, id: &str, how: Resume) -> Result<Sandbox> {
    let _only_one = node.endings.lock(id).await;
    let ending = find(node, id).await?;
    let left = ending.disk_to_boot().filter(|_| !how.with_memory);
    let Ending { mut record, reason, .. } = ending;
    let refused = |why: String| Error::NotRestorable { sandbox: id.to_owned(), why };
    // The record keeps its last snapshot or pause, for a later restore that asks for that.
    let durable = left.or(record.durable).ok_or_else(|| refused(reason.to_string()))?;
    if record.sandbox.lifecycle.end_of_life.is_some_and(|end| end <= Timestamp::now()) {
        return Err(refused("its lifetime is over".into()));
    }
    let machine = how.size.applied_to(record.sandbox.machine, node.config.largest)?;
    let seat = node.admit(machine).await?;
    let source = kept(node, id, durable.snapshot)?;
    let _held = record.durable.map(|it| kept(node, id, it.snapshot)).transpose()?;
    record.lineage = lineage::extended(&source.lineage, source.id);
    let origin = boot::origin(node, &source, machine, &record, how.reboot).await?;
    let lifecycle = &mut record.sandbox.lifecycle;
    lifecycle.on_timeout = how.on_timeout.unwrap_or(lifecycle.on_timeout);
    record.sandbox.restores += 1;
    claims::renew(node, &mut record).await?;
    let entry = LogEntry::lifecycle("restored").with("as_of", durable.since).warning();
    Owner::create(
        node,
        node.turn_for(seat).await?,
        record,
        origin,
        IfServiceFails::Warn,
        how.timeout,
        entry,
    )
    .await
}

/// Notes a snapshot that became durable only after its sandbox was lost.
pub(crate) async fn anchor(node: &Arc<Node>, id: &str, durable: Durable) -> Result<()> {
    let _only_one = node.endings.lock(id).await;
    let mut ending = find(node, id).await?;
    if ending.record.durable.is_none_or(|it| it.since >= durable.since) {
        return Ok(());
    }
    ending.record.durable = Some(durable);
    node.blocking(move |node| {
        node.store.database(|db| db.put_restore_point(&ending))?;
        node.store.sync_records()
    })
    .await
}

/// The last disk of the sandbox `id`, if that is one that has ended.
pub(crate) async fn final_disk(node: &Arc<Node>, id: &str) -> Result<Option<Snapshot>> {
    let Ending { record, final_disk, .. } = match find(node, id).await {
        Err(Error::NotEnded(_) | Error::NoSuchSandbox(_)) => return Ok(None),
        found => found?,
    };
    let mut disk = kept(node, id, final_disk.ok_or_else(|| Error::NoFinalDisk(id.to_owned()))?)?;
    // That of a sandbox which ended while it was paused.
    if disk.has_memory() {
        disk = boot::disk_of(node, disk, record.sandbox.machine, &record, Loss::Accepted).await?;
    }
    node.blocking(move |node| node.store.sync_files(&disk).map(|()| Some(disk))).await
}

/// It may have expired a moment ago.
fn kept(node: &Node, id: &str, snapshot: SnapshotId) -> Result<Snapshot> {
    node.store.get(snapshot)?.ok_or_else(|| Error::NoSuchSandbox(id.to_owned()))
}

pub(crate) async fn forget(node: &Arc<Node>, id: &str) -> Result<()> {
    let _only_one = node.endings.lock(id).await;
    let owned = find(node, id).await?.record.sandbox.id;
    node.blocking(move |node| node.store.database(|db| db.delete_ending(&owned))).await?;
    if node.cluster().is_some() {
        node.in_background(publish::withdraw(Arc::clone(node), id.to_owned()));
    }
    node.store.released.notify_one();
    Ok(())
}

/// Forgets the endings and the final disks whose time is up. Blocks.
pub(crate) fn expire(node: &Node) -> Result<()> {
    let ago = |age: Duration| Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
    let disks = ago(node.config.keep_final_disk.unwrap_or_default());
    let mut freed = node.store.database(|db| db.drop_final_disks_before(disks))?;
    loop {
        let count = node.store.database(|db| db.delete_endings_before(ago(node.config.history)))?;
        freed += count;
        if count < BATCH as usize {
            break;
        }
    }
    if freed > 0 {
        node.store.released.notify_one();
    }
    Ok(())
}
