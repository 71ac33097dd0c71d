//! The ways in which a secret cannot be stored or read. No message has a secret's value in it.

use sandbox_model::ErrorKind;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a secret cannot be stored or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, a value or a key is malformed, or too long.
    #[error("{0}")]
    Invalid(String),
    /// There is no secret with this name or id.
    #[error("secret {0:?} was not found")]
    NoSuchSecret(String),
    /// There is a secret with this name already.
    #[error("there is a secret {0:?} already")]
    NameTaken(String),
    /// The store was given no keys.
    #[error(
        "this node has no key for secrets and network rules: give every node the same one in AENV_SECRETS_KEY"
    )]
    NoKey,
    /// None of the keys opens a sealed value.
    #[error(
        "{0} was encrypted with a key that this node does not have, or is damaged: check AENV_SECRETS_KEY, or a lone server's file secrets-key"
    )]
    WrongKey(String),
    /// A certificate cannot be made.
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    /// The repository failed.
    #[error(transparent)]
    Store(#[from] node_store::Error),
}

impl Error {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid(_) | Self::NoKey => ErrorKind::Invalid,
            Self::NoSuchSecret(_) => ErrorKind::NotFound,
            Self::NameTaken(_) => ErrorKind::Conflict,
            Self::WrongKey(_) | Self::Certificate(_) => ErrorKind::Internal,
            Self::Store(cause) => cause.kind(),
        }
    }
}

impl From<snapshot_repo::Error> for Error {
    fn from(error: snapshot_repo::Error) -> Self {
        Self::Store(error.into())
    }
}
