//! The limit on how much text a Dockerfile expands to. Without it, a few lines that each double a variable
//! could exhaust the memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const LIMIT_MIB: usize = 64;

/// Counts the bytes of every text that is expanded, and of the variables that each instruction sees.
#[derive(Clone, Debug, Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

impl Budget {
    pub(crate) fn spend(&self, bytes: usize) -> Result<(), String> {
        if self.0.fetch_add(bytes, Ordering::Relaxed) + bytes > LIMIT_MIB << 20 {
            return Err(format!(
                "the instructions so far, each with its variables, pass the limit of {LIMIT_MIB} MiB"
            ));
        }
        Ok(())
    }
}
