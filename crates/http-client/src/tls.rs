//! A client's TLS configuration: the certificate authorities that it trusts, and its own certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper_rustls::ConfigBuilderExt;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::Error;

/// Returns the cryptography provider for every TLS connection, on both the client and the server side.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds much faster")]
pub fn crypto() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// A client's TLS settings. By default it trusts the host's authorities, and has no certificate.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tls {
    /// A PEM file of the authorities to trust in place of the host's.
    pub authorities: Option<PathBuf>,
    /// The PEM files of the client's certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Set this if the client will use only plain HTTP. The host's certificate authorities are then not loaded.
    pub is_unused: bool,
}

impl Tls {
    /// Reads the PEM files, and builds the rustls configuration.
    pub fn config(&self) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .expect("ring has them");
        let mut roots = RootCertStore::empty();
        let builder = match &self.authorities {
            Some(path) => {
                roots.add_parsable_certificates(certificates(path)?);
                builder.with_root_certificates(roots)
            }
            None if self.is_unused => builder.with_root_certificates(roots),
            // If the host has no certificate authorities, trust none. Plain HTTP still works.
            None => {
                let trusting = builder.clone().with_native_roots();
                trusting.unwrap_or_else(|_| builder.with_root_certificates(roots))
            }
        };
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, error))?;
        let config = builder.with_client_auth_cert(certificates(certificate)?, secret);
        config.map_err(|error| unusable(key, error))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| unusable(path, error))?;
    if found.is_empty() { Err(unusable(path, "it has no certificate")) } else { Ok(found) }
}

fn unusable(path: &Path, cause: impl ToString) -> Error {
    Error::Pem { path: path.to_owned(), cause: cause.to_string() }
}
