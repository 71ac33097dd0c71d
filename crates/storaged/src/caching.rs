//! Decides where the host's page cache holds a layer's data.
//!
//! An exported memory file is itself in the page cache, so caching its layers too would hold the same bytes
//! twice. That is worthwhile only for a layer that has descendants. Each descendant has its own memory file,
//! and would otherwise read the layer from disk again, in scattered pages.

use std::collections::HashMap;
use std::sync::Mutex;

use overlaybd_lite::LayerId;

/// The most layers that are remembered. Forgetting a layer only costs one more round of reads from the disk.
const MAX_LAYERS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Caching {
    InLayers,
    InExport,
}

/// For each layer, the top layer of the first stack in which it was seen.
#[derive(Default)]
pub(crate) struct FirstStacks(Mutex<HashMap<LayerId, LayerId>>);

impl FirstStacks {
    /// Records a stack, and returns for each of its layers whether it was first seen in a different stack.
    pub(crate) fn inherited(&self, stack: &[LayerId]) -> Vec<bool> {
        let Some(&top) = stack.last() else { return Vec::new() };
        let mut tops = self.0.lock().expect("not poisoned");
        if tops.len() >= MAX_LAYERS {
            tops.clear();
        }
        stack.iter().map(|id| *tops.entry(*id).or_insert(top) != top).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_is_inherited_by_a_later_generation_and_not_by_its_own() {
        let seen = FirstStacks::default();
        let [base, first, second] = [(); 3].map(|()| LayerId::random());
        for _ in 0..2 {
            assert_eq!(seen.inherited(&[base, first]), [false, false]);
        }
        assert_eq!(seen.inherited(&[base, first, second]), [true, true, false]);
    }
}
