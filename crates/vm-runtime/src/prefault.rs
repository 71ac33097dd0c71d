//! Loads the pages that a restored guest needs to answer the host, while its VMM is still starting.
//!
//! A snapshot's memory file is not in the page cache at first. Each fault on it would stop a vCPU for a round
//! trip to the storage process, and under KVM it would also make a private copy of the page.
//!
//! The guest's kernel and envd stay where they were put at boot. So the pages that one guest read until it
//! answered, its *wake set*, are the same for every snapshot that descends from the same boot.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use node_store::Snapshot;
use node_tasks::{Tasks, lock};
use overlaybd_lite::LayerId;
use rustix::fs::{Advice, fadvise};
use vmm::Layout;

/// The most bytes in a wake set. If more was read of a memory file, the reads were not just those of one
/// guest waking up, so they are not kept.
const LARGEST_WAKE_SET: u64 = 48 << 20;
const MAX_BOOTS: usize = 256;
/// The kernel loads no more than its readahead in one call.
const BYTES_PER_READ: u32 = 64 << 10;

type WakeSet = Arc<[Range<u64>]>;

/// The wake set of each boot. A boot is identified by the id of a snapshot's bottom memory layer, which is
/// the first capture after the boot and is never merged.
#[derive(Clone, Default)]
struct WakeSets(Arc<Mutex<HashMap<LayerId, WakeSet>>>);

impl WakeSets {
    fn get(&self, boot: &LayerId) -> Option<WakeSet> {
        lock(&self.0).get(boot).cloned()
    }

    fn learn(&self, boot: LayerId, read: Vec<Range<u64>>) {
        let size: u64 = read.iter().map(|range| range.end - range.start).sum();
        let mut sets = lock(&self.0);
        // The sets that are still of use are learnt again at their next restore.
        if sets.len() >= MAX_BOOTS {
            sets.clear();
        }
        if (1..=LARGEST_WAKE_SET).contains(&size) {
            sets.entry(boot).or_insert(read.into());
        }
    }
}

/// Learns wake sets, and loads them. It is only for speed, so it ignores failures.
pub(crate) struct Prefaulter {
    wake_sets: WakeSets,
    storage: storaged::Client,
    tasks: Tasks,
}

impl Prefaulter {
    pub(crate) fn new(storage: storaged::Client, tasks: Tasks) -> Self {
        Self { wake_sets: WakeSets::default(), storage, tasks }
    }

    /// Starts to load the wake set of `snapshot` in the background: from the files of `layout` that nothing has read
    /// yet, or else from `memory_file`. Does nothing if that set is not known yet, or was already loaded for this snapshot.
    pub(crate) fn start(&self, snapshot: &Snapshot, memory_file: &Path, layout: Option<&Layout>) {
        let Some(wake_set) = snapshot.memory.first().and_then(|boot| self.wake_sets.get(boot))
        else {
            return;
        };
        if snapshot.is_prefaulted.swap(true, Ordering::Relaxed) {
            return;
        }
        let wanted = match layout {
            None => vec![(memory_file.to_owned(), wake_set.to_vec())],
            Some(layout) => {
                let cold = layout.sources.iter().filter(|source| source.is_cold);
                cold.filter_map(|it| Some((it.file.clone()?, it.overlap(&wake_set)))).collect()
            }
        };
        if wanted.iter().all(|(_, ranges)| ranges.is_empty()) {
            return;
        }
        // Use a plain thread. The load may wait for the repository, and on one of tokio's blocking threads it
        // would hold up a shutdown.
        let _ = std::thread::Builder::new()
            .name("prefault".into())
            .spawn(move || wanted.iter().try_for_each(|(path, ranges)| load(path, ranges)));
    }

    /// Call this when the guest in `slot` has first answered. If the boot that `origin` descends from has no
    /// wake set yet, the memory that the guest has read so far becomes that set.
    pub(crate) fn learn(&self, origin: &Snapshot, slot: &str) {
        let Some(&boot) = origin.memory.first().filter(|boot| self.wake_sets.get(boot).is_none())
        else {
            return;
        };
        let wake_sets = self.wake_sets.clone();
        let storage = self.storage.clone();
        let memory = origin.id.to_string();
        let disk = slot.to_owned();
        self.tasks.spawn_until_closing(async move {
            if let Ok(read) = storage.working_set(&memory, &disk).await {
                wake_sets.learn(boot, read.memory);
            }
        });
    }
}

/// Reads `wake_set` into the page cache, one read at a time, so that a slow repository holds up only one
/// thread of the storage process.
fn load(path: &Path, wake_set: &[Range<u64>]) -> io::Result<()> {
    let file = File::open(path)?;
    fadvise(&file, 0, None, Advice::Random)?;
    for range in wake_set {
        for start in range.clone().step_by(BYTES_PER_READ as usize) {
            let end = range.end.min(start + u64::from(BYTES_PER_READ));
            fadvise(&file, start, NonZeroU64::new(end - start), Advice::WillNeed)?;
            file.read_exact_at(&mut [0], end - 1)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_boot_keeps_the_first_set_that_can_be_a_wake() {
        let sets = WakeSets::default();
        let boot = LayerId::random();
        for size in [0, LARGEST_WAKE_SET + 1, 4096, 8192] {
            sets.learn(boot, vec![0..0, 0..size]);
        }
        assert_eq!(*sets.get(&boot).unwrap(), [0..0, 0..4096]);
    }
}
