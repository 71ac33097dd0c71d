//! Takes a guest's changed memory, with as short a freeze as is worthwhile.
//!
//! An engine copies the changed pages while the guest is frozen, at about a millisecond for each MiB. So if a guest
//! has changed much, and is to run on, most of that is [copied beforehand](vmm::Precopier).

use std::io;
use std::sync::Arc;

use node_tasks::Tasks;
use vmm::{Context, PageHashes, Precopier};

use super::Capturer;
use crate::error::Result;
use crate::stored_memory::StoredMemory;

/// A VM begins to be precopied when a capture has this many bytes.
const WORTH_PRECOPYING: u64 = 48 << 20;
/// Rounds go on until no more bytes than this are left for the freeze.
const QUICK_TO_COPY: u64 = 8 << 20;
/// A guest may write faster than it is copied, so the rounds have to end some time.
const MAX_ROUNDS: usize = 3;

/// What a VM knows of its memory from one capture to the next.
#[derive(Default)]
pub(crate) struct MemoryState {
    pub(crate) stored: StoredMemory,
    /// Each capture takes this, and only one that is acknowledged gives it back.
    pub(crate) precopier: Option<Precopier>,
}

impl Capturer {
    /// Copies a running guest's changed pages, if there are many. Returns the precopier that has them, if the VM has
    /// one. If this fails, the guest may be frozen.
    pub(super) async fn precopy(
        &self,
        vm: &mut dyn vmm::Vm,
        known: &Arc<PageHashes>,
        earlier: Option<Precopier>,
    ) -> Result<Option<Precopier>> {
        let mut precopier = match earlier {
            Some(precopier) => precopier,
            None => match self.new_precopier(vm, known).await? {
                Some(precopier) => precopier,
                None => return Ok(None),
            },
        };
        for _ in 0..MAX_ROUNDS {
            let is_needed;
            (precopier, is_needed) = on_thread(&self.tasks, precopier, |precopier| {
                let is_needed = precopier.find_round()? > QUICK_TO_COPY;
                is_needed.then(|| precopier.protect_round()).transpose().map(|_| is_needed)
            })
            .await?;
            if !is_needed {
                break;
            }
            self.timings.step("freeze", vm.freeze()).await?;
            self.timings.step("thaw", vm.thaw()).await?;
            let known = Arc::clone(known);
            let copy = on_thread(&self.tasks, precopier, move |it| it.copy_round(&known));
            precopier = self.timings.step("precopy", copy).await?.0;
        }
        Ok(Some(precopier))
    }

    async fn new_precopier(
        &self,
        vm: &dyn vmm::Vm,
        known: &Arc<PageHashes>,
    ) -> Result<Option<Precopier>> {
        let is_large = vm.process().private_memory() >= WORTH_PRECOPYING;
        let Some(memory) = vm.spliced_memory().filter(|_| is_large).cloned() else {
            return Ok(None);
        };
        let known = Arc::clone(known);
        let decide = move || {
            let changed = memory.estimate_changes(&known).cannot("read the guest's memory")?;
            Ok(Precopier::new(memory).filter(|_| changed >= WORTH_PRECOPYING))
        };
        self.tasks.blocking(decide).await
    }

    /// Takes the device state and the changed pages of a frozen guest.
    pub(super) async fn take_memory(
        &self,
        vm: &mut dyn vmm::Vm,
        known: &Arc<PageHashes>,
        precopier: Option<Precopier>,
    ) -> Result<(vmm::Capture, Option<Precopier>)> {
        let known = Arc::clone(known);
        let Some(precopier) = precopier else { return Ok((vm.capture(known).await?, None)) };
        // Saving a device may write to the guest's memory, so this comes first.
        let device_state = vm.device_state().await?;
        let (precopier, image) =
            on_thread(&self.tasks, precopier, move |it| it.finish(&known)).await?;
        Ok((vmm::Capture::new(device_state, image), Some(precopier)))
    }
}

/// Does `work` on a thread that may block, and gives the precopier back with its outcome.
async fn on_thread<T: Send + 'static>(
    tasks: &Tasks,
    mut precopier: Precopier,
    work: impl FnOnce(&mut Precopier) -> io::Result<T> + Send + 'static,
) -> Result<(Precopier, T)> {
    let work = move || {
        let outcome = work(&mut precopier).cannot("copy the guest's changed pages")?;
        Ok((precopier, outcome))
    };
    tasks.blocking(work).await
}
