//! Read, write, stack and merge [overlaybd](https://github.com/containerd/overlaybd) block layers.
//!
//! A [`Layer`] is an immutable block-level diff. A [`Stack`] reads a list of them as one image, and a
//! [`Disk`] puts a writable layer on top, which can be sealed (made into an immutable layer) while I/O goes
//! on. [`LayerWriter`], [`import_sparse`] and [`merge`] make layers directly.
//!
//! All I/O is blocking, and nothing here calls `fsync`: the caller decides when a layer is durable.
//!
//! ```
//! use overlaybd_lite::{Disk, Stack};
//!
//! let dir = tempfile::tempdir()?;
//! let parent = Disk::new(Stack::new(1 << 30, Vec::new())?, dir.path())?;
//! parent.write_at(&[1; 4096], 0)?;
//!
//! parent.freeze()?;
//! parent.write_at(&[2; 4096], 0)?;
//! let child = Disk::new(Stack::new(parent.size(), parent.seal()?)?, dir.path())?;
//!
//! let mut page = [0; 4096];
//! child.read_at(&mut page, 0)?;
//! assert_eq!(page, [1; 4096]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blob;
mod disk;
mod error;
mod extent;
mod file;
mod format;
mod id;
mod import;
mod layer;
mod range;
mod source;
mod stack;
mod writer;

pub use blob::{is_layer, wrap};
pub use disk::Disk;
pub use error::{Error, Result};
pub use file::Sealed;
pub use id::LayerId;
pub use import::{import_changes, import_sparse};
pub use layer::Layer;
pub use source::{FileSource, Source};
pub use stack::{Part, Stack, merge};
pub use writer::LayerWriter;

/// The format's unit, in bytes. Writes and discards are aligned to it.
pub const SECTOR: u64 = 512;

/// The most layers that a stack may have.
pub const MAX_LAYERS: usize = 255;

/// The most index entries that one layer may have.
pub const MAX_ENTRIES: usize = 1_000_000;

/// The unit in which the writable layer allocates space, and in which imports look for zeros.
const PAGE: u64 = 4096;

/// How many bytes a bulk copy moves at a time.
const CHUNK: u64 = 1 << 20;
