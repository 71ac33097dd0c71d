//! Takes over a sandbox from the repository: one that its node offers, or one whose node is lost.
//!
//! Its files are held here before the claim changes hands. The claim says that it is arriving until the
//! sandbox is saved, so an arrival that a crash cuts short is done again, here or elsewhere.

use std::sync::Arc;

use snapshot_repo::{Committed, Paused};

use super::claims::{self, Claim};
use super::{Cluster, IfRunning, Offer, Standing, load};
use crate::ending::{Cause, Ending, Reason};
use crate::error::{Error, Result, warn_if_failed};
use crate::lifecycle::Event;
use crate::log::{self, LogEntry};
use crate::node::Node;
use crate::owner::Owner;
use crate::publish::{self, Published};
use crate::sandbox::{Durable, Record};
use crate::store::{Snapshot, Stage};
use crate::{base, names};

/// A node that is cut off goes on counting epochs, but never this many.
pub(crate) const LEAP: u64 = 1 << 32;

pub(super) enum Outcome {
    Taken,
    /// It is not paused and committed, and stays where it is.
    Left,
    /// Its claim changed meanwhile.
    Overtaken,
}

/// Takes a sandbox that its node offers. If this fails, it is still that node's, or is about to arrive.
pub(crate) async fn accept(node: &Arc<Node>, offer: Offer) -> Result<()> {
    let (cluster, id) = (node.in_cluster()?, &offer.sandbox);
    let lapsed = || Error::Invalid(format!("the offer of sandbox {id} has lapsed"));
    let only_one = node.moves.lock(id).await;
    let seen = claims::let_go_if_foreign(node, cluster, id).await?;
    let claim = seen.claim.as_ref().filter(|_| seen.revision == offer.revision);
    let machine = claim.ok_or_else(lapsed)?.record.sandbox.machine;
    node.check_not_draining()?;
    let seat = if offer.needs_room { Some(node.admit(machine).await?) } else { None };
    match take(node, cluster, id, &seen, IfRunning::Leave, true).await? {
        Outcome::Taken => drop((seat, only_one)),
        Outcome::Left | Outcome::Overtaken => return Err(lapsed()),
    }
    if offer.runs_on {
        // If this fails, its next request wakes it.
        warn_if_failed("run a moved sandbox", node.handle(id)?.apply(node, Event::Rouse).await);
    }
    Ok(())
}

/// The caller holds the sandbox's lock in [`Node::moves`].
pub(super) async fn take(
    node: &Arc<Node>,
    cluster: &dyn Cluster,
    id: &str,
    seen: &Standing,
    if_running: IfRunning,
    must_restore: bool,
) -> Result<Outcome> {
    let Some(old) = &seen.claim else { return Ok(Outcome::Overtaken) };
    let stored = node.repository().await?.paused(id).await?;
    let stored_epoch = stored.as_ref().map(|it| it.epoch);
    let is_current = stored_epoch >= Some(old.current_from);
    if !is_current && if_running == IfRunning::Leave {
        return Ok(Outcome::Left);
    }
    let (Published { mut record, log }, head) = match stored {
        Some(stored) if is_current => {
            if must_restore {
                node.engine_for(&stored.snapshot.manifest)?;
            }
            (Published::read(&stored)?, Some(bring(node, &stored.snapshot).await?))
        }
        stale => salvage(node, old.record.clone(), stale).await?,
    };
    record.epoch = old.epoch.max(stored_epoch.unwrap_or(0)) + LEAP;
    (record.is_offered, record.rolled_back) = (true, true);

    let mut claim = Claim { node: node.store.node_id.clone(), is_arriving: true, ..old.clone() };
    claim.epoch = record.epoch + 1;
    claim.current_from = if is_current { old.current_from } else { claim.epoch };
    if !cluster.write(id, seen, Some(&claim)).await? {
        return Ok(Outcome::Overtaken);
    }
    let (from, arrived) = (&old.node, Published { record, log });
    match head {
        Some(head) if is_current => list(node, arrived, head, from).await?,
        restore_point => bury(node, arrived, restore_point, from).await?,
    }
    let finish = async {
        let seen = claims::confirm(node, id).await?;
        let Some(claim) = seen.claim.clone() else { return Ok(false) };
        cluster.write(id, &seen, Some(&Claim { is_arriving: false, ..claim })).await
    };
    warn_if_failed("note that a sandbox has arrived", finish.await);
    Ok(Outcome::Taken)
}

pub(crate) async fn list(
    node: &Arc<Node>,
    mut arrived: Published,
    head: Snapshot,
    from: &str,
) -> Result<()> {
    arrived
        .log
        .push(LogEntry::lifecycle("moved").with("from", from).with("to", &node.store.node_id));
    // Its old node's record would go when that node is forgotten. If this fails, it is done later.
    warn_if_failed("commit a sandbox as this node's", publish::commit(node, &arrived, &head).await);
    let Published { record, log } = arrived;
    let saved = node.blocking(move |node| {
        node.store.database(|db| db.replace_log(&record.sandbox.id, &log))?;
        node.store.save(&record)?;
        node.store.sync_records().map(|()| record)
    });
    let record = saved.await?;
    tracing::info!(sandbox_id = record.sandbox.id, from, "took over a paused sandbox");
    Owner::adopt(node, record, head, None);
    Ok(())
}

async fn bury(
    node: &Arc<Node>,
    lost: Published,
    restore_point: Option<Snapshot>,
    from: &str,
) -> Result<()> {
    if let Some(snapshot) = &restore_point {
        // So whatever its old node may still write never counts.
        warn_if_failed("commit a restore point", publish::commit(node, &lost, snapshot).await);
    }
    let Published { record, mut log } = lost;
    let detail = format!("node {from} left the cluster");
    let ending = Ending::new(record, Cause(Reason::NodeLost, Some(detail)));
    tracing::error_span!("sandbox", sandbox_id = ending.record.sandbox.id)
        .in_scope(|| log::announce(&ending.entry()));
    log.push(ending.entry());
    let recorded = node.blocking(move |node| {
        node.store.database(|db| db.replace_log(&ending.record.sandbox.id, &log))?;
        crate::history::record(node, &ending, "")?;
        node.store.sync_records()
    });
    recorded.await.map(|()| drop(restore_point))
}

/// What is left of a sandbox that ran: its claim's record, and the later of its last committed pause
/// and its [anchor](Record::anchor).
async fn salvage(
    node: &Arc<Node>,
    mut record: Record,
    paused: Option<Paused>,
) -> Result<(Published, Option<Snapshot>)> {
    let (mut found, mut log) = (None, Vec::new());
    if let Some(paused) = paused {
        let then = Published::read(&paused)?;
        if record.durable.is_none() {
            record.env_vars = then.record.env_vars;
        }
        let since = then.record.durable.map_or(paused.snapshot.manifest.created_at, |it| it.since);
        (found, log) = (Some((bring(node, &paused.snapshot).await?, since)), then.log);
    }
    if let Some((name, anchor)) = &record.anchor
        && found.as_ref().is_none_or(|(_, since)| *since < anchor.since)
    {
        // Each node may have a `base` of its own, and any is as good as another.
        let named = match *name == base::name() {
            true => base::ensure(node).await?,
            false => names::check_out(node, name).await?.filter(|it| it.id == anchor.snapshot),
        };
        found = named.map(|snapshot| (snapshot, anchor.since)).or(found);
    }
    record.durable = found.as_ref().map(|(it, since)| Durable { snapshot: it.id, since: *since });
    Ok((Published { record, log }, found.map(|(snapshot, _)| snapshot)))
}

/// Makes a snapshot that another node has committed usable here.
pub(crate) async fn bring(node: &Arc<Node>, committed: &Committed) -> Result<Snapshot> {
    let (repository, manifest) = (node.repository().await?, committed.manifest.clone());
    let snapshot = node.insert(manifest).await?;
    if !node.store.staging.link_files(repository, committed).await? {
        let what = format!("a file of the snapshot {}", snapshot.id);
        return Err(snapshot_repo::Error::Missing(what).into());
    }
    snapshot.progress.reach(Stage::Committed);
    load::point_to_peers(node, &snapshot).await;
    Ok(snapshot)
}
