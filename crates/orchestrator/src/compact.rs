//! Keeps stacks short, however many captures have added to them.
//!
//! Once a stack is deep, its top layers are merged in the background. That gives a *shortcut*: a few
//! layers that do what a run of many does. The next capture of any stack with that run takes it. No
//! snapshot ever changes, and a capture waits only if the merges have fallen far behind.
//!
//! Only layers of like size are merged, so a byte is copied a logarithmic number of times, and never
//! the bottom one or an image's, which the most sandboxes share.

use std::sync::{Arc, Mutex, MutexGuard};

use overlaybd_lite::LayerId;
use snapshot_repo::Manifest;
use tokio::sync::SetOnce;

use crate::error::{Result, warn_if_failed};
use crate::node::Node;
use crate::slot::Scratch;
use crate::store::Snapshot;

/// A deeper stack gets a shortcut.
const DEEP: usize = 16;
/// A capture on a stack this deep waits for one.
const TOO_DEEP: usize = 32;

#[derive(Default)]
pub(crate) struct Compactor(Mutex<Vec<Arc<Shortcut>>>);

struct Shortcut {
    run: Vec<LayerId>,
    /// A snapshot whose disk is the merged layers, and which keeps them. `None` after a failure.
    merged: SetOnce<Option<Snapshot>>,
}

impl Shortcut {
    fn place_in(&self, stack: &[LayerId]) -> Option<std::ops::Range<usize>> {
        let start = stack.windows(self.run.len()).position(|window| window == self.run)?;
        Some(start..start + self.run.len())
    }
}

impl Compactor {
    fn all(&self) -> MutexGuard<'_, Vec<Arc<Shortcut>>> {
        self.0.lock().expect("not poisoned")
    }

    /// Takes every shortcut that is ready. What it gives keeps their layers.
    pub(crate) fn shorten(&self, stack: &mut Vec<LayerId>) -> Vec<Snapshot> {
        let take = |shortcut: &Arc<Shortcut>| {
            let merged = shortcut.merged.get()?.clone()?;
            stack.splice(shortcut.place_in(stack)?, merged.disk.clone());
            Some(merged)
        };
        self.all().iter().filter_map(take).collect()
    }

    /// Forgets the shortcuts that no stack can take any more.
    pub(crate) fn drop_unless(&self, is_in_use: impl Fn(&str) -> bool) {
        self.all().retain(|it| it.run.last().is_some_and(|top| is_in_use(&top.file_name())));
    }
}

/// Starts on a shortcut for each of a snapshot's stacks that needs one.
pub(crate) fn look_ahead(node: &Arc<Node>, snapshot: &Snapshot) {
    for stack in stacks_of(snapshot) {
        shortcut_for(node, snapshot, stack);
    }
}

/// Returns once there is room on a snapshot's stacks for another capture.
pub(crate) async fn make_room(node: &Arc<Node>, snapshot: &Snapshot) {
    for stack in stacks_of(snapshot).into_iter().filter(|it| it.len() >= TOO_DEEP) {
        if let Some(shortcut) = shortcut_for(node, snapshot, stack) {
            node.metrics
                .step("await_merge", node.closing.run_until_cancelled(shortcut.merged.wait()))
                .await;
        }
    }
}

/// Each from the highest of the layers that are left alone.
fn stacks_of(snapshot: &Manifest) -> [&[LayerId]; 2] {
    let disk = snapshot.disk.get(snapshot.guest.image_layers.saturating_sub(1)..);
    [disk.unwrap_or_default(), &snapshot.memory]
}

fn shortcut_for(node: &Arc<Node>, snapshot: &Snapshot, stack: &[LayerId]) -> Option<Arc<Shortcut>> {
    if stack.len() <= DEEP {
        return None;
    }
    let mut all = node.compactor.all();
    all.retain(|shortcut| !matches!(shortcut.merged.get(), Some(None)));
    if let Some(known) = all.iter().find(|shortcut| shortcut.place_in(stack).is_some()) {
        return Some(Arc::clone(known));
    }
    let run = top_run(stack, |id| node.store.staging.size(&id.file_name()).unwrap_or(0)).to_vec();
    let shortcut = Arc::new(Shortcut { run, merged: SetOnce::new() });
    all.push(Arc::clone(&shortcut));

    let (shared, snapshot, pending) = (Arc::clone(node), snapshot.clone(), Arc::clone(&shortcut));
    node.in_background(async move {
        let merged =
            shared.metrics.step("merge", merge(&shared, &snapshot, pending.run.clone())).await;
        let _ = pending.merged.set(merged.as_ref().ok().cloned());
        warn_if_failed("merge layers", merged);
    });
    Some(shortcut)
}

/// Enough of the top of a deep stack to leave it shallow, and on down while the layers are no larger.
fn top_run(stack: &[LayerId], size: impl Fn(LayerId) -> u64) -> &[LayerId] {
    let mut start = DEEP - 2;
    let mut total: u64 = stack[start..].iter().copied().map(&size).sum();
    while start > 1 && size(stack[start - 1]) <= 2 * total {
        start -= 1;
        total += size(stack[start]);
    }
    &stack[start..]
}

async fn merge(node: &Arc<Node>, source: &Snapshot, run: Vec<LayerId>) -> Result<Snapshot> {
    let scratch = Scratch::new(node)?;
    let mut manifest = Manifest::new(
        source.machine,
        source.disk_size,
        source.guest.clone(),
        source.provenance.clone(),
    );
    manifest.disk = node.storage.merge(run, &scratch).await?;
    node.blocking(move |node| node.store.add(manifest, &scratch)).await
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_long_history_stays_shallow_spares_its_base_and_copies_each_byte_few_times() {
        const CAPTURES: u64 = 10_000;
        let base = LayerId::random();
        let (mut stack, mut sizes, mut copied) = (vec![base], HashMap::from([(base, 1)]), 0);
        for _ in 0..CAPTURES {
            let (mut id, mut size) = (LayerId::random(), 1);
            stack.push(id);
            sizes.insert(id, size);
            if stack.len() > DEEP {
                let run = top_run(&stack, |id| sizes[&id]).to_vec();
                (id, size) = (LayerId::random(), run.iter().map(|id| sizes[id]).sum());
                stack.splice(stack.len() - run.len().., [id]);
                sizes.insert(id, size);
                copied += size;
            }
            assert!(stack.len() <= DEEP && stack[0] == base);
        }
        assert!(copied <= 100 * CAPTURES, "{copied}");
    }
}
