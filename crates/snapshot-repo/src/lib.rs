//! Snapshot manifests, and the repository that templates and snapshots are committed to.
//!
//! A snapshot is a machine's state that never changes. Its [`Manifest`] names the layers of its
//! disk and memory. A [`Repository`] keeps snapshots under a [`Name`], on a local or shared
//! filesystem, for as long as a name refers to them. All I/O is blocking.
//!
//! ```
//! let dir = tempfile::tempdir()?;
//! let repository = snapshot_repo::Repository::open(dir.path())?;
//!
//! let name: snapshot_repo::Name = "swe-task:v2".parse()?;
//! if let Some(tag) = repository.resolve(&name)? {
//!     println!("{name} has {} disk layers", repository.manifest(tag.snapshot)?.disk.len());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blobs;
mod error;
mod files;
mod manifest;
mod name;
mod repository;
mod sweep;

pub use error::Error;
pub use manifest::{Guest, Manifest, Provenance, SnapshotId};
pub use name::{Name, NameError};
pub use repository::{Repository, Tag};

/// The version of every JSON document that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;
