//! Describes a snapshot's two stacks of layers to the storage process.

use snapshot_repo::Manifest;
use storaged::Image;

/// The snapshot's memory.
pub fn memory_of(snapshot: &Manifest) -> Image {
    let mut image = Image::new(snapshot.machine.memory_bytes(), snapshot.memory.clone());
    image.shared_layers = snapshot.shared_memory_depth();
    image
}

/// The snapshot's disk.
pub fn disk_of(snapshot: &Manifest) -> Image {
    let mut image = Image::new(snapshot.disk_size, snapshot.disk.clone());
    image.remote.clone_from(&snapshot.guest.remote_layers);
    image
}
