//! The ways in which a node's state cannot be read or written.

use std::path::PathBuf;

use node_tasks::ShuttingDown;
use sandbox_model::{ErrorKind, IoError};

/// The outcome of an operation on a node's state.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a node's state cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The settings name another repository than the one that holds the node's sandboxes.
    #[error(
        "{given} does not hold the repository that this home's sandboxes stand on, which was last at {used}: mount that, or correct the settings"
    )]
    WrongRepository {
        /// Where the settings point.
        given: String,
        /// Where they pointed before.
        used: String,
    },
    /// Another process has locked the home, the folder with the node's state.
    #[error("{} is in use by another server{}", home.display(), pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default())]
    #[non_exhaustive]
    HomeInUse {
        /// The home.
        home: PathBuf,
        /// The other process, if it has written its pid.
        pid: Option<i32>,
    },
    /// A folder that the node would clear holds files, and there is no database to account for them.
    #[error("{} is not empty, and there is no node.db beside it: use another home, or put that back", .0.display())]
    NotAHome(PathBuf),
    /// The database was written by a later release.
    #[error("{} has schema version {version}, from a later release: upgrade", path.display())]
    TooNew {
        /// The database.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The database was written by a development build from before the first release.
    #[error(
        "{} has schema version {version}, which no release has used: stop that build with its own `aenv-server stop`, and use a new home",
        path.display()
    )]
    #[non_exhaustive]
    TooOld {
        /// The database.
        path: PathBuf,
        /// Its version.
        version: u32,
    },
    /// The database is missing, empty or damaged. `Home::repair_database` rebuilds it.
    #[error(
        "{} is damaged ({cause}), and nothing was deleted: with no server running, rebuild it with `aenv-server repair --home {:?}`",
        path.display(),
        path.parent().unwrap_or(path)
    )]
    #[non_exhaustive]
    DamagedDatabase {
        /// The database.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// SQLite failed, or a row is malformed.
    #[error("the node's database failed")]
    Database(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The storage process failed.
    #[error(transparent)]
    Storage(#[from] storaged::Error),
    /// A layer could not be read or written.
    #[error(transparent)]
    Layer(#[from] overlaybd_lite::Error),
    /// The repository failed.
    #[error(transparent)]
    Repository(#[from] snapshot_repo::Error),
    /// A call to the host failed.
    #[error(transparent)]
    Io(#[from] IoError),
    /// The node takes no more work.
    #[error(transparent)]
    ShuttingDown(#[from] ShuttingDown),
}

impl Error {
    /// Classifies the error by what a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        use storaged::Error::{Refused, Unreachable};
        use storaged::FailureKind;
        match self {
            Self::ShuttingDown(_) | Self::Storage(Unreachable { .. }) => ErrorKind::Unavailable,
            Self::Storage(Refused { kind: FailureKind::Outage, .. }) => ErrorKind::Unavailable,
            Self::Storage(Refused { kind: FailureKind::DiskFull, .. }) => ErrorKind::DiskFull,
            Self::Repository(cause) if cause.is_disk_full() => ErrorKind::DiskFull,
            // Whatever the operation had begun in the repository is garbage, and nothing else has changed.
            Self::Repository(cause) if cause.is_outage() => ErrorKind::Unavailable,
            Self::Database(cause) if is_sqlite_full(cause.as_ref()) => ErrorKind::DiskFull,
            other => ErrorKind::of_host_error(other),
        }
    }

    /// Whether the storage process cannot be reached. The server starts another one when it dies.
    pub fn is_storage_down(&self) -> bool {
        matches!(self, Self::Storage(storaged::Error::Unreachable { .. }))
    }
}

fn is_sqlite_full(error: &(dyn std::error::Error + 'static)) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    code == Some(rusqlite::ErrorCode::DiskFull)
}

/// Wraps a failure of SQLite, or of the JSON in a row, as a database error. It is meant for `map_err`.
pub(crate) fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Database(error.into())
}
