//! The ways in which a volume cannot be found, changed or read.

use envd_proto::connect::Code;
use node_tasks::ShuttingDown;
use sandbox_model::{ErrorKind, IoError};

/// The outcome of an operation on a volume.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a volume cannot be found, changed or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, a size or an upload is malformed or out of bounds, or a new volume's name is taken.
    #[error("{0}")]
    Invalid(String),
    /// There is no volume with this name or id.
    #[error("volume {0:?} was not found")]
    NoSuchVolume(String),
    /// An operation on a path in a volume was refused. Nothing was changed.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// The kind of refusal.
        code: Code,
        /// Its cause.
        message: String,
    },
    /// The node is working on as many volumes' files as it may. Nothing was done.
    #[error("this node is busy with its maximum number of concurrent requests for volumes' files")]
    Busy,
    /// An empty filesystem cannot be made.
    #[error("cannot make the volume's filesystem")]
    Filesystem(#[from] guest_assets::Error),
    /// The VM that works on the volume failed.
    #[error(transparent)]
    Runtime(#[from] vm_runtime::Error),
    /// The node's state or its repository failed.
    #[error(transparent)]
    Store(#[from] node_store::Error),
}

impl Error {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid(_) => ErrorKind::Invalid,
            Self::NoSuchVolume(_) => ErrorKind::NotFound,
            Self::Refused { code, .. } => match code {
                Code::NotFound => ErrorKind::NotFound,
                Code::AlreadyExists => ErrorKind::Conflict,
                Code::ResourceExhausted => ErrorKind::DiskFull,
                Code::InvalidArgument | Code::FailedPrecondition | Code::PermissionDenied => {
                    ErrorKind::Invalid
                }
                _ => ErrorKind::Internal,
            },
            Self::Busy => ErrorKind::AtCapacity,
            Self::Filesystem(_) => ErrorKind::Internal,
            Self::Runtime(cause) => cause.kind(),
            Self::Store(cause) => cause.kind(),
        }
    }
}

/// Lets `?` pass on the errors that [`node_store::Error`] wraps.
macro_rules! from_store_error {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Store(error.into())
            }
        }
    )*};
}

from_store_error!(IoError, ShuttingDown, overlaybd_lite::Error, snapshot_repo::Error);
