//! The crate's one error type. An error that concerns a file names that file.

use std::io;
use std::path::PathBuf;

use crate::{MAX_LAYERS, SECTOR};

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    #[error("cannot read {name}")]
    Read { name: String, source: io::Error },
    #[error("cannot write {}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{name} is not a valid layer: {reason}")]
    Damaged { name: String, reason: String },
    #[error("{len} bytes at offset {offset} pass the end of a {size}-byte image")]
    OutOfRange { offset: u64, len: u64, size: u64 },
    #[error("{len} bytes at offset {offset} are not aligned to {SECTOR}-byte sectors")]
    Unaligned { offset: u64, len: u64 },
    #[error("offset {offset} is before {end}, the end of the previous range")]
    OutOfOrder { offset: u64, end: u64 },
    #[error("the format cannot address an image of {size} bytes")]
    ImageTooLarge { size: u64 },
    #[error("{name} describes {layer_size} bytes, more than the stack's {size}")]
    LayerTooLarge { name: String, layer_size: u64, size: u64 },
    #[error("a stack of {new} bytes cannot replace one of {old}")]
    SizeChanged { old: u64, new: u64 },
    #[error("{count} layers are more than the {MAX_LAYERS} that a stack may have; merge some")]
    TooManyLayers { count: usize },
    #[error("{count} frozen layers are waiting already; seal them first")]
    TooManyFrozen { count: usize },
    #[error("the layer writer gave up after an earlier error")]
    WriterFailed,
    #[error("{text:?} is not a layer id")]
    InvalidId { text: String, source: uuid::Error },
}

impl Error {
    /// The errno for a block export to answer with: `ENOSPC` when the host is full, `EINVAL` for a
    /// bad range, and `EIO` for all else.
    pub fn raw_os_error(&self) -> i32 {
        match self {
            Self::Read { source, .. } | Self::Write { source, .. }
                if source.kind() == io::ErrorKind::StorageFull =>
            {
                libc::ENOSPC
            }
            Self::OutOfRange { .. } | Self::Unaligned { .. } | Self::OutOfOrder { .. } => {
                libc::EINVAL
            }
            _ => libc::EIO,
        }
    }
}
