//! Keeps secrets, and the certificate authority with which a host adds them to a guest's HTTPS requests.
//!
//! Both are in the repository, so every node has them. Their values are *sealed* with one of the operator's [`Keys`],
//! which are not. A value leaves this crate only through [`sandbox_net::Credentials`], on its way into a request.
//!
//! ```no_run
//! # async fn example(repository: node_store::RepositoryClient) -> Result<(), secret_store::Error> {
//! use secret_store::{Keys, NewSecret, SecretStore};
//!
//! let store = SecretStore::new(repository, Some(Keys::generate().parse()?));
//! let secret = store.create(NewSecret::new("api-key", "sk-123")).await?;
//! assert_eq!(secret.placeholder().to_string(), "${e2b.secrets.api-key}");
//! # Ok(())
//! # }
//! ```

mod authority;
mod credentials;
mod error;
mod keys;
mod secret;
mod store;

pub use credentials::HostCredentials;
pub use error::Error;
pub use keys::Keys;
pub use secret::{Metadata, NewSecret, Secret};
pub use store::SecretStore;
