//! The ways in which a template cannot be found, built or pushed.

use node_tasks::ShuttingDown;
use sandbox_model::{ErrorKind, Invalid, IoError, with_causes};

/// The outcome of an operation on templates.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a template cannot be found, built or pushed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no template or snapshot of this name.
    #[error("template or snapshot {0:?} does not exist")]
    NoSuchTemplate(String),
    /// The template has no such build, or the build's record has expired.
    #[error("build {0:?} was not found")]
    NoSuchBuild(String),
    /// The name is the id of an ended sandbox whose last disk was not kept.
    #[error(
        "the final disk of sandbox {0} does not exist: see sandboxes.keep_final_disk_seconds in the server's settings"
    )]
    NoFinalDisk(String),
    /// A name, a recipe or an upload is malformed or out of bounds.
    #[error("{0}")]
    Invalid(String),
    /// A command that prepares the template `base` failed.
    #[error("{command:?} failed in the guest: {output}")]
    WarmUp {
        /// The command.
        command: String,
        /// Its error output.
        output: String,
    },
    /// An image cannot be read or written.
    #[error(transparent)]
    Image(#[from] image_oci::Error),
    /// A filesystem cannot be made.
    #[error(transparent)]
    Assets(#[from] guest_assets::Error),
    /// A VM failed, or the node's storage did, or the server is shutting down.
    #[error(transparent)]
    Runtime(#[from] vm_runtime::Error),
}

impl Error {
    /// The error's category, which tells a caller how to react.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::NoSuchTemplate(_) | Self::NoSuchBuild(_) | Self::NoFinalDisk(_) => {
                ErrorKind::NotFound
            }
            Self::Runtime(cause) => cause.kind(),
            _ if ErrorKind::of_host_error(self) == ErrorKind::DiskFull => ErrorKind::DiskFull,
            // mkfs.ext4 passes on only the error's text.
            Self::Assets(cause) if cause.to_string().contains("No space left on device") => {
                ErrorKind::DiskFull
            }
            Self::Image(cause) if cause.is_passing() => ErrorKind::Unavailable,
            Self::Invalid(_) | Self::Image(_) => ErrorKind::Invalid,
            Self::WarmUp { .. } | Self::Assets(_) => ErrorKind::Internal,
        }
    }

    /// The message for a build's log.
    pub(crate) fn message_for_user(&self) -> String {
        match self {
            Self::Runtime(cause) => cause.message_for_user(),
            other => with_causes(other),
        }
    }
}

impl From<Invalid> for Error {
    fn from(Invalid(message): Invalid) -> Self {
        Self::Invalid(message)
    }
}

/// Lets `?` pass on the errors that [`vm_runtime::Error`] wraps.
macro_rules! from_runtime_error {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Runtime(error.into())
            }
        }
    )*};
}

from_runtime_error!(
    node_store::Error,
    IoError,
    ShuttingDown,
    storaged::Error,
    overlaybd_lite::Error
);
