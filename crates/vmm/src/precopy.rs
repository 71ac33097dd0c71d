//! Copies a guest's written pages while it runs, so that its freeze need copy only what it wrote meanwhile.
//!
//! Each *round* write-protects the pages that are not protected yet, and then copies them. A page that is written
//! after that loses its protection, and so is in the next round. So is a page that the balloon has mapped anew.
//!
//! The pages stay protected after a capture, so that the next one costs only what has changed since.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::memory::{GuestMemory, PageHashes, Region};
use crate::write_tracker::WriteTracker;

/// Captures a guest's memory in rounds, as often as needed. Every method blocks.
///
/// A protected page counts as stored. So if an image is not stored after all, drop this, which ends every
/// page's protection.
pub struct Precopier {
    memory: Arc<GuestMemory>,
    /// The pages of the present round.
    round: Vec<Region>,
    /// What the rounds of the present capture have copied.
    image: Option<File>,
}

impl Precopier {
    /// Returns `None` if the host cannot track the guest's writes.
    pub fn new(memory: Arc<GuestMemory>) -> Option<Self> {
        memory.tracker.is_some().then(|| Self { memory, round: Vec::new(), image: None })
    }

    /// Finds the pages of the next round, and returns their size in bytes.
    pub fn find_round(&mut self) -> io::Result<u64> {
        self.round = self.memory.unprotected_runs()?;
        Ok(self.round.iter().map(Region::len).sum())
    }

    /// Protects the pages of the round.
    ///
    /// A direct read from the disk that is in flight now will write to its page unnoticed. So before the round is
    /// [copied](Self::copy_round), freeze the guest for an instant, which waits for such reads.
    pub fn protect_round(&mut self) -> io::Result<()> {
        self.memory.all_addresses().try_for_each(|range| self.tracker().register(range))?;
        for run in &self.round {
            // This fails if the balloon has just mapped the range anew. Its pages are then in the next round.
            let _ = self.tracker().protect(run.address..run.address + run.len());
        }
        Ok(())
    }

    /// Copies the pages of the round. The first round of a capture leaves out those whose hashes are in `known`.
    pub fn copy_round(&mut self, known: &PageHashes) -> io::Result<()> {
        match &self.image {
            // An earlier round may have copied other content for a page that is now as it was stored.
            Some(image) => self.memory.copy(&self.round, &PageHashes::default(), image),
            None => {
                let image = self.image.insert(self.memory.new_image()?);
                self.memory.copy(&self.round, known, image)
            }
        }
    }

    /// Copies all that is left, and returns the sparse image of this capture. The guest must be frozen.
    pub fn finish(&mut self, known: &PageHashes) -> io::Result<File> {
        self.find_round()?;
        self.copy_round(known)?;
        Ok(self.image.take().expect("a round leaves an image"))
    }

    fn tracker(&self) -> &WriteTracker {
        self.memory.tracker.as_ref().expect("a precopier is made only with a tracker")
    }
}

impl Drop for Precopier {
    fn drop(&mut self) {
        // This fails only if the VMM has ended.
        self.memory.all_addresses().for_each(|range| _ = self.tracker().unregister(range));
    }
}
