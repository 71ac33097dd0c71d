//! The agent's two kinds of error: a failure to start, and the error that a call is answered with.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

pub(crate) use envd_proto::connect::{Code, Error};
use rustix::io::Errno;

/// The outcome of a call.
pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A step of booting or of starting the server failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
pub struct StartError {
    step: String,
    source: io::Error,
}

impl From<StartError> for Error {
    fn from(error: StartError) -> Self {
        code_of(&error.source).because(format!("{error}: {}", error.source))
    }
}

/// Adds to an I/O error a description of what was being done. Each description completes "cannot ...".
pub(crate) trait Context<T>: Sized {
    /// Describes a step of booting or of starting the server.
    fn step(self, step: impl Display) -> Result<T, StartError>;

    /// Describes an action that was done for a call.
    fn doing(self, action: impl Display) -> Result<T>;

    /// Describes an action that was done to `path` for a call.
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.doing(format_args!("{verb} {path:?}"))
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, StartError> {
        self.map_err(|source| StartError { step: step.to_string(), source: source.into() })
    }

    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(Into::into)
            .map_err(|error| code_of(&error).because(format!("cannot {action}: {error}")))
    }
}

fn code_of(error: &io::Error) -> Code {
    match error.kind() {
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
        ErrorKind::BrokenPipe | ErrorKind::DirectoryNotEmpty | ErrorKind::ResourceBusy => {
            Code::FailedPrecondition
        }
        ErrorKind::ArgumentListTooLong
        | ErrorKind::CrossesDevices
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory
        | ErrorKind::UnexpectedEof => Code::InvalidArgument,
        ErrorKind::OutOfMemory | ErrorKind::QuotaExceeded | ErrorKind::StorageFull => {
            Code::ResourceExhausted
        }
        _ => match Errno::from_io_error(error) {
            Some(Errno::AGAIN | Errno::MFILE | Errno::NFILE) => Code::ResourceExhausted,
            Some(Errno::LOOP | Errno::NXIO) => Code::InvalidArgument,
            _ => Code::Internal,
        },
    }
}

/// Makes an `InvalidArgument` error, for a mistake by the caller.
pub(crate) fn invalid(message: impl Display) -> Error {
    Code::InvalidArgument.because(message.to_string())
}
