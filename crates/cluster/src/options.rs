//! The settings that gateways, schedulers and nodes have in common.

use std::path::PathBuf;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::etcd::Etcd;

/// How to reach a cluster, and how long to wait for its nodes and schedulers.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The URL of each of etcd's members.
    pub etcd: Vec<String>,
    /// The cluster's name, which separates it from other clusters in the same etcd. The default is `default`.
    pub name: String,
    /// The shared secret with which gateways, schedulers and nodes authenticate to each other.
    pub secret: String,
    /// A PEM file of the certificate authorities to trust for `https://` URLs. The default is the host's.
    pub authorities: Option<PathBuf>,
    /// The PEM files of a client certificate and its key, for an etcd that requires one.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// An etcd user name and a file with that user's password, for an etcd that requires a login.
    pub login: Option<(String, PathBuf)>,
    /// How long a node or a scheduler may go without renewing its lease before it counts as lost. The default
    /// is 10 s.
    pub lease: Duration,
    /// How long a node may be away after a clean shutdown of its server, as for an upgrade, before it counts
    /// as lost. The default is 30 s.
    pub restart: Duration,
    /// How long the running sandboxes of a lost node are left alone in case the node returns, unless a client
    /// asks for one of them. The default is a minute.
    pub abandon_after: Duration,
    /// How long a receipt, the stored outcome of a request with an idempotency key, is kept. After that, a repeat
    /// of the request runs as a new request. The default is a day.
    pub keep_receipts: Duration,
    /// The metadata key under which a create request may name an image. On a node, set this to the API's
    /// [`image_key`](api_e2b::Options::image_key). Gateways learn the value from the nodes.
    pub image_key: Option<String>,
}

impl Options {
    /// Returns the default options for this etcd and this secret.
    pub fn new(etcd: Vec<String>, secret: impl Into<String>) -> Self {
        Self {
            etcd,
            name: "default".into(),
            secret: secret.into(),
            authorities: None,
            identity: None,
            login: None,
            lease: Duration::from_secs(10),
            restart: Duration::from_secs(30),
            abandon_after: Duration::from_secs(60),
            keep_receipts: Duration::from_secs(24 * 3600),
            image_key: None,
        }
    }

    pub(crate) fn tls(&self) -> http_client::Tls {
        let mut tls = http_client::Tls::default();
        tls.authorities.clone_from(&self.authorities);
        tls.identity.clone_from(&self.identity);
        tls
    }

    /// Reads from etcd once, to check that it is reachable with these options and accepts their credentials.
    pub async fn try_etcd(&self) -> Result<()> {
        self.check()?;
        Etcd::new(self)?.get("any").await.map(drop)
    }

    /// Derives a token for one `purpose` from the secret. The token is sent over the network instead of the
    /// secret.
    pub(crate) fn proof(&self, purpose: &str) -> String {
        hex::encode(Sha256::digest(format!("aenv {purpose} {}", self.secret)))
    }

    /// Returns a digest that is equal for two parts of a cluster exactly if they have the same secret and the
    /// same API key.
    pub(crate) fn credentials(&self, api_key: &str) -> String {
        self.proof(&format!("key {api_key}"))
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_name("a cluster's name", &self.name)?;
        let fault = if self.etcd.is_empty() {
            "a cluster needs the URL of its etcd"
        } else if self.secret.is_empty() {
            "a cluster's secret must not be empty"
        } else if self.lease < Duration::from_secs(3) {
            "a cluster's lease must be at least 3 seconds"
        } else {
            return Ok(());
        };
        Err(Error::Settings(fault.into()))
    }
}

/// Checks that `name` is valid as a cluster's name, which is part of each key in etcd. `what` is what the error
/// message calls the setting.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !name.is_empty() && name.chars().all(is_plain) {
        return Ok(());
    }
    Err(Error::Settings(format!("{what} has letters, digits, `-`, `_` and `.`, unlike {name:?}")))
}
