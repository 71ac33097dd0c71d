//! Describes a snapshot's stacks of layers to the storage process.

use snapshot_repo::{Manifest, Stack};
use storaged::Image;

/// The snapshot's memory.
pub fn memory_of(snapshot: &Manifest) -> Image {
    let mut image = Image::new(snapshot.machine.memory_bytes(), snapshot.memory.clone());
    image.shared_layers = snapshot.shared_memory_depth();
    image
}

/// The snapshot's disk.
pub fn disk_of(snapshot: &Manifest) -> Image {
    of_stack(snapshot.disk_stack())
}

/// A disk or a volume.
pub fn of_stack(stack: Stack) -> Image {
    let mut image = Image::new(stack.size, stack.layers);
    image.remote = stack.remote_layers;
    image
}
