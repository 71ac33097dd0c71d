//! The ways in which a VM cannot be started, reached or captured.

use node_tasks::ShuttingDown;
use sandbox_model::{ErrorKind, IoError};

/// The outcome of an operation on a VM.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a VM cannot be started, reached or captured.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A snapshot's memory cannot be restored on this node. Another node may be able to.
    #[error(
        "this node cannot restore the snapshot's memory: {0}; start it without its memory, which boots it from its disk"
    )]
    Incompatible(String),
    /// A snapshot's disk was needed without its memory, and the guest could not write its cache to the disk.
    #[error(
        "the guest's last writes are only in its memory; to do without them, ask for a start without memory"
    )]
    Unflushed(#[source] Box<Error>),
    /// A VM failed after the storage process could not give it its data.
    #[error("{}", fault.message)]
    Unreadable {
        /// The storage process's error.
        fault: storaged::Fault,
        /// How the VM then failed.
        source: Box<Error>,
    },
    /// The guest waits for a read from the repository, and cannot be frozen until that ends. Nothing was done.
    #[error("the guest is waiting for the repository, and cannot be captured until that answers")]
    ReadStalled,
    /// The guest waits for space on the host's disk, and cannot be frozen until there is some. Nothing was done.
    #[error("the guest is waiting to write, and cannot be captured until there is room")]
    WriteStalled,
    /// A command that the node ran in the guest failed. The message ends with the command's last output.
    #[error("{0}")]
    CommandFailed(String),
    /// Each of a VM's drives for volumes is taken.
    #[error(
        "the sandbox has no drive left for a volume; if an attempt to attach one has failed, its drive is free again after a restore"
    )]
    NoFreeDrive,
    /// A guest cannot mount a volume, for example because a file is at its path.
    #[error("the guest cannot mount the volume {volume}: {message}")]
    #[non_exhaustive]
    MountRefused {
        /// The volume's name.
        volume: String,
        /// What the guest said.
        message: String,
    },
    /// Nothing listens on this port of the guest.
    #[error("port {0} is not open")]
    PortClosed(u16),
    /// The caller cancelled the start.
    #[error("the start of the VM was cancelled")]
    Cancelled,
    /// The storage process died, and the next one is not ready. Nothing was done.
    #[error("the storage process is being restarted")]
    StorageRestarting,
    /// A running VM belongs to another engine than this node's.
    #[error("it needs {needed}, and this node runs {available}")]
    #[non_exhaustive]
    WrongEngine {
        /// The engine that started the VM.
        needed: Box<vmm::EngineInfo>,
        /// This node's engine.
        available: Box<vmm::EngineInfo>,
    },
    /// A VM that an earlier server started is alive, but cannot be taken over.
    #[error("its VMM (pid {pid}) is alive")]
    #[non_exhaustive]
    Unadoptable {
        /// The VMM's process.
        pid: i32,
        /// What went wrong.
        source: Box<Error>,
    },
    /// envd, the agent in the guest, failed.
    #[error("the guest's agent failed")]
    Envd(#[from] envd_client::Error),
    /// The engine failed.
    #[error(transparent)]
    Engine(#[from] vmm::Error),
    /// A slot's network could not be made, changed or removed.
    #[error(transparent)]
    Network(#[from] sandbox_net::Error),
    /// The node's state, its storage process or the host failed.
    #[error(transparent)]
    Store(#[from] node_store::Error),
}

impl Error {
    /// The error's category, which tells a caller how to react.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Incompatible(_)
            | Self::Unflushed(_)
            | Self::CommandFailed(_)
            | Self::NoFreeDrive
            | Self::MountRefused { .. } => ErrorKind::Invalid,
            Self::ReadStalled | Self::StorageRestarting | Self::Cancelled => ErrorKind::Unavailable,
            Self::WriteStalled => ErrorKind::DiskFull,
            Self::Engine(cause) if cause.is_disk_full() => ErrorKind::DiskFull,
            Self::Unreadable { fault, .. } if fault.kind == storaged::FailureKind::DiskFull => {
                ErrorKind::DiskFull
            }
            Self::Unreadable { source, .. } => source.kind(),
            Self::Store(cause) => cause.kind(),
            _ => ErrorKind::Internal,
        }
    }

    /// Whether the storage process is down. The server starts another one.
    pub fn is_storage_down(&self) -> bool {
        match self {
            Self::StorageRestarting => true,
            Self::Store(cause) => cause.is_storage_down(),
            _ => false,
        }
    }

    /// Whether a capture was refused because the guest waits for storage. The guest was not frozen then.
    pub fn is_stall(&self) -> bool {
        matches!(self, Self::ReadStalled | Self::WriteStalled)
    }

    /// Whether the guest or its VMM did not answer in time.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Engine(vmm::Error::Timeout { .. }))
    }

    /// The message for a user whose command failed. If envd refused the command, that is the command's
    /// fault, so envd's own words are given without calling it a failure of the agent.
    pub fn message_for_user(&self) -> String {
        match self {
            Self::Envd(envd_client::Error::Refused { message, .. }) => message.clone(),
            other => sandbox_model::with_causes(other),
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

from_store_error!(IoError, ShuttingDown, storaged::Error, overlaybd_lite::Error);
