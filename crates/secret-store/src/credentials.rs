//! Gives a host's network the secrets and the certificates that its guests' rules need.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use pem::{EncodeConfig, LineEnding, Pem};
use sandbox_model::with_causes;
use sandbox_net::{Credentials, Placeholder};
use tokio::sync::OnceCell;

use crate::SecretStore;
use crate::authority::Authority;
use crate::error::{Error, Result};

/// The [`Credentials`] of a node.
pub struct HostCredentials {
    store: Arc<SecretStore>,
    authority: OnceCell<Authority>,
    roots: OnceCell<String>,
}

impl HostCredentials {
    /// Nothing is read or made until it is needed.
    pub fn new(store: Arc<SecretStore>) -> Self {
        Self { store, authority: OnceCell::new(), roots: OnceCell::new() }
    }

    /// Fails if this node cannot serve a sandbox that has rules.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.load_authority().await.map(drop)
    }

    async fn load_authority(&self) -> Result<&Authority> {
        let keys = self.store.keys()?;
        self.authority
            .get_or_try_init(async || Authority::load(self.store.repository().await?, keys).await)
            .await
    }
}

#[async_trait]
impl Credentials for HostCredentials {
    async fn secret(&self, placeholder: &Placeholder) -> Result<String, String> {
        self.store.value_of(placeholder).await.map_err(explain)
    }

    async fn authority(&self) -> Result<String, String> {
        Ok(self.load_authority().await.map_err(explain)?.certificate.clone())
    }

    async fn certificate(&self, hostname: &str) -> Result<String, String> {
        self.load_authority().await.and_then(|authority| authority.issue(hostname)).map_err(explain)
    }

    async fn roots(&self) -> Result<String, String> {
        let read = || tokio::task::spawn_blocking(read_hosts_roots);
        self.roots.get_or_try_init(read).await.cloned().map_err(|error| error.to_string())
    }
}

impl fmt::Debug for HostCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostCredentials").finish_non_exhaustive()
    }
}

fn read_hosts_roots() -> String {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = Vec::from_iter(roots.iter().map(|it| Pem::new("CERTIFICATE", it.to_vec())));
    pem::encode_many_config(&roots, EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// A guest sees the text, so the details of the repository go only to the server's log.
fn explain(error: Error) -> String {
    if let Error::Store(cause) = &error {
        tracing::warn!(
            error = with_causes(cause),
            "cannot read a secret or the certificate authority"
        );
        return "the node cannot read its repository".into();
    }
    with_causes(&error)
}
