//! Volumes: filesystems that outlive the sandboxes which mount them.
//!
//! A volume is a document in the repository that names a stack of layers, its *content*. Layers never change. So each change
//! to a volume is made on a copy, whose new layers are uploaded, and a single write of the document then switches to them.
//! A crash at any point leaves the old content or the new.
//!
//! | Type | Its job |
//! |---|---|
//! | [`VolumeStore`] | Reads and changes the documents, and moves content between the repository and this node |
//! | [`VolumeVms`] | Works on a volume's files in a VM, so that the host never parses a filesystem that a guest has written |
//!
//! This crate knows nothing of which sandboxes are alive. Its caller decides whether a volume is in use.

mod content;
mod error;
mod store;
mod volume;
mod volume_vm;

pub use error::{Error, Result};
pub use store::{Found, VolumeStore};
pub use volume::{Volume, Writer};
pub use volume_vm::{Download, VmPermit, VolumeVm, VolumeVms};
