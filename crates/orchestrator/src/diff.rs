//! The files that differ between two snapshots or sandboxes.

mod helper;
mod walk;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::helper::serve_diff;
use crate::cluster::{IfRunning, arrival, claims};
use crate::error::{Error, Result, cannot, warn_if_failed};
use crate::handle::{Handle, Purpose};
use crate::node::Node;
use crate::options::NewSandbox;
use crate::sandbox::Record;
use crate::slot::Slot;
use crate::store::Snapshot;
use crate::{boot, names, prefetch, random};

/// How two filesystems are compared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The folder to look in. By default it is the root.
    pub path: Option<String>,
    /// Whether to read every file. By default, two with the same size and times are taken to be the same.
    pub read_all: bool,
}

/// What differs between two filesystems.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Diff {
    /// In the order of their paths.
    pub changes: Vec<Change>,
    /// Whether there may be more: it stopped at a limit, or could not read all that there is.
    pub truncated: bool,
}

/// A file that differs in its type, content, mode, owner or link target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// Its absolute path, with a slash at the end if it is a folder.
    pub path: String,
    /// How it differs.
    pub kind: ChangeKind,
    /// Its size in bytes: the later one, unless it was removed.
    pub size: u64,
}

/// How a file differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ChangeKind {
    /// Only the second has it.
    Added,
    /// Only the first has it.
    Removed,
    /// Both have it.
    Modified,
}

pub(crate) async fn diff(node: &Arc<Node>, from: &str, to: &str, how: Comparison) -> Result<Diff> {
    let disks = [flushed_disk(node, from).await?, flushed_disk(node, to).await?];
    // As slots, the folders and their exports are cleared away even after a crash.
    let slots = [random::id(), random::id()];
    let compared = async {
        let paths =
            [export(node, &slots[0], &disks[0]).await?, export(node, &slots[1], &disks[1]).await?];
        helper::run(&node.config.diff_command, paths, how).await
    };
    let compared = node.closing.run_until_cancelled(compared).await;
    for slot in &slots {
        warn_if_failed("clear a slot", Slot::clear(node, slot).await);
    }
    let mut diff = compared.ok_or(Error::ShuttingDown)??;
    diff.truncated |= disks.iter().any(|disk| disk.has_memory() && !disk.flushed);
    Ok(diff)
}

/// `text` is a sandbox's id, or else a snapshot's name.
async fn flushed_disk(node: &Arc<Node>, text: &str) -> Result<Snapshot> {
    if node.handle(text).is_err()
        && let Some(other) = claims::settle(node, text, Some(IfRunning::End)).await?
        && other != node.store.node_id
    {
        return arrival::bring(node, &node.in_cluster()?.borrow(&other, text).await?).await;
    }
    if let Ok(sandbox) = node.handle(text) {
        return disk_of_sandbox(node, &sandbox).await;
    }
    let (name, snapshot) = names::resolve(node, text).await.map_err(|error| match error {
        Error::NoSuchTemplate(text) => Error::NoSuchState(text),
        other => other,
    })?;
    let record = Record::new(name, &snapshot, NewSandbox::new(text));
    boot::flushed(node, snapshot, &record, boot::Loss::Accepted).await
}

pub(crate) async fn disk_of_sandbox(node: &Arc<Node>, sandbox: &Handle) -> Result<Snapshot> {
    let (record, snapshot, _) = sandbox.capture(node, Purpose::Comparison).await?;
    boot::flushed(node, snapshot, &record, boot::Loss::Accepted).await
}

async fn export(node: &Node, slot: &str, snapshot: &Snapshot) -> Result<PathBuf> {
    let scratch = &node.home.slots_dir().join(slot);
    fs::create_dir(scratch).map_err(cannot("create", scratch))?;
    Ok(node.storage.export_disk(slot, prefetch::disk_of(snapshot), scratch).await?)
}
