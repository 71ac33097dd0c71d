//! Loads the pages that a guest needs to answer its host, while its VMM is still starting.
//!
//! A snapshot's memory file starts out uncached. Each fault on it would stop a vCPU for a round trip
//! to the storage process, and under KVM make a private copy of the page. The kernel and envd lie where
//! they were put at boot, so what one guest read as it woke foretells it for all that descend from that boot.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use overlaybd_lite::LayerId;
use rustix::fs::{Advice, fadvise};

use crate::node::Node;
use crate::store::Snapshot;

/// A memory file from which more has been read has served more than a wake.
const LARGEST_SET: u64 = 48 << 20;
const MAX_BOOTS: usize = 256;
/// The kernel loads no more than its readahead at one call.
const STEP: u32 = 64 << 10;

type WakeSet = Arc<[Range<u64>]>;

/// By the bottom layer of memory, which is the first capture after a boot and is never merged.
#[derive(Default)]
pub(crate) struct WakeSets(Mutex<HashMap<LayerId, WakeSet>>);

impl WakeSets {
    fn by_boot(&self) -> MutexGuard<'_, HashMap<LayerId, WakeSet>> {
        self.0.lock().expect("not poisoned")
    }

    fn learn(&self, boot: LayerId, read: Vec<Range<u64>>) {
        let size: u64 = read.iter().map(|range| range.end - range.start).sum();
        let mut sets = self.by_boot();
        // Those that are still of use are learnt again at their next restore.
        if sets.len() >= MAX_BOOTS {
            sets.clear();
        }
        if (1..=LARGEST_SET).contains(&size) {
            sets.entry(boot).or_insert(read.into());
        }
    }
}

/// Starts to load `file`, the memory of `snapshot`, at its first restore. No failure matters.
pub(crate) fn start(node: &Node, snapshot: &Snapshot, file: &Path) {
    let set = snapshot.memory.first().and_then(|boot| node.wake_sets.by_boot().get(boot).cloned());
    if let Some(set) = set.filter(|_| !snapshot.is_prefaulted.swap(true, Ordering::Relaxed)) {
        // Not one of the runtime's threads, since a shutdown waits for those.
        let file = file.to_owned();
        let _ =
            std::thread::Builder::new().name("prefault".into()).spawn(move || load(&file, &set));
    }
}

/// One step at a time, so that a repository that is slow holds up only one of the storage process's threads.
fn load(path: &Path, set: &[Range<u64>]) -> io::Result<()> {
    let file = File::open(path)?;
    fadvise(&file, 0, None, Advice::Random)?;
    for range in set {
        for start in range.clone().step_by(STEP as usize) {
            let end = range.end.min(start + u64::from(STEP));
            fadvise(&file, start, NonZeroU64::new(end - start), Advice::WillNeed)?;
            file.read_exact_at(&mut [0], end - 1)?;
        }
    }
    Ok(())
}

/// Notes what has been read of `origin`, whose guest has just answered, if its boot is new here.
pub(crate) fn learn(node: &Arc<Node>, origin: &Snapshot, slot: &str) {
    let is_new = |boot: &&LayerId| !node.wake_sets.by_boot().contains_key(boot);
    let Some(&boot) = origin.memory.first().filter(is_new) else { return };
    let (shared, memory, disk) = (Arc::clone(node), origin.id.to_string(), slot.to_owned());
    node.in_background(async move {
        if let Ok(read) = shared.storage.working_set(&memory, &disk).await {
            shared.wake_sets.learn(boot, read.memory);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boot_keeps_the_first_set_that_can_be_a_wake() {
        let (sets, boot) = (WakeSets::default(), LayerId::random());
        for size in [0, LARGEST_SET + 1, 4096, 8192] {
            sets.learn(boot, vec![0..0, 0..size]);
        }
        assert_eq!(*sets.by_boot()[&boot], [0..0, 0..4096]);
    }
}
