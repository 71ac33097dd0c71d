//! The settings that gateways, schedulers and nodes have in common.

use std::path::PathBuf;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::etcd::Etcd;

/// How to reach a cluster, and how patient to be with its parts.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// The URL of each of etcd's members.
    pub etcd: Vec<String>,
    /// Tells it from other clusters in the same etcd. By default it is `default`.
    pub name: String,
    /// What its parts prove themselves to each other with.
    pub secret: String,
    /// A PEM file of the authorities that sign for `https://` URLs. By default they are the host's.
    pub authorities: Option<PathBuf>,
    /// The PEM files of a certificate and its key, for an etcd that wants one of its clients.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The name of a user of etcd and a file with its password, for an etcd that wants a login.
    pub login: Option<(String, PathBuf)>,
    /// After how long without a word a node or a scheduler counts as lost: 10 s by default.
    pub lease: Duration,
    /// The same for a node whose server has ended in good order, as for an upgrade: 30 s by default.
    pub restart: Duration,
    /// How long the running sandboxes of a lost node wait for it, if nobody asks for them: a minute by default.
    pub abandon_after: Duration,
    /// How long an idempotency key is kept: a day by default.
    pub keep_receipts: Duration,
}

impl Options {
    /// Options with every default.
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
        }
    }

    pub(crate) fn tls(&self) -> http_client::Tls {
        let mut tls = http_client::Tls::default();
        tls.authorities.clone_from(&self.authorities);
        tls.identity.clone_from(&self.identity);
        tls
    }

    /// Reads from etcd once, to show that these options lead to it and are let in.
    pub async fn try_etcd(&self) -> Result<()> {
        self.check()?;
        Etcd::new(self)?.get("any").await.map(drop)
    }

    /// What stands for the secret on the network, for one `purpose`.
    pub(crate) fn proof(&self, purpose: &str) -> String {
        hex::encode(Sha256::digest(format!("aenv {purpose} {}", self.secret)))
    }

    /// Is the same for two parts exactly if their secrets are, and their API keys.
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

/// A cluster's name is a part of each key in etcd. The error calls it `what`.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !name.is_empty() && name.chars().all(is_plain) {
        return Ok(());
    }
    Err(Error::Settings(format!("{what} has letters, digits, `-`, `_` and `.`, unlike {name:?}")))
}
