//! Where a repository is.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ObjectStore, RetryConfig};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, cannot};
use crate::http::Http;
use crate::repository::FOLDERS;

/// Where a repository is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Location {
    /// A folder, on a local or a shared filesystem.
    #[serde(rename = "posix_fs")]
    Folder(PathBuf),
    /// A bucket of an S3-compatible store.
    #[serde(rename = "oss")]
    Bucket(Bucket),
}

/// A bucket of an S3-compatible store, which must support `If-None-Match` on writes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bucket {
    /// Its name.
    pub name: String,
    /// The region that requests are signed for.
    pub region: String,
    /// The store's URL, unless it is AWS's own.
    pub endpoint: Option<String>,
    /// What the names of the repository's objects start with, if it shares the bucket.
    pub prefix: String,
    /// The usual `AWS_*` variables, which hold the credentials or say where to get them.
    pub variables: BTreeMap<String, String>,
}

impl Bucket {
    /// A bucket at AWS, with this process's `AWS_*` variables.
    pub fn new(name: impl Into<String>, region: impl Into<String>) -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| name.starts_with("AWS_"))
            .collect();
        Self {
            name: name.into(),
            region: region.into(),
            endpoint: None,
            prefix: String::new(),
            variables,
        }
    }

    fn connect(&self, patience: Duration) -> Result<Arc<dyn ObjectStore>> {
        let is_plain =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if let Some(text) = [&self.name, &self.region].into_iter().find(|text| !is_plain(text)) {
            return Err(Error::Settings(format!(
                "{text:?} cannot be the name of a bucket or a region"
            )));
        }
        let mut builder = AmazonS3Builder::new();
        for (name, value) in &self.variables {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        if let Some(endpoint) = &self.endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..Default::default() };
        let store = builder
            .with_bucket_name(&self.name)
            .with_region(&self.region)
            .with_retry(RetryConfig { backoff, max_retries: 100_000, retry_timeout: patience })
            .with_http_connector(Http::new(patience))
            // Not every store has them, and nothing here depends on a deletion's speed.
            .with_disable_bulk_delete(true)
            .build()
            .map_err(|error| Error::Settings(error.to_string()))?;
        Ok(Arc::new(PrefixStore::new(store, self.prefix.as_str())))
    }
}

/// Leaves out the credentials.
impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bucket").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Location {
    /// A folder, on a local or a shared filesystem.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self::Folder(path.into())
    }

    pub(crate) fn connect(&self, patience: Duration) -> Result<Arc<dyn ObjectStore>> {
        let root = match self {
            Self::Bucket(bucket) => return bucket.connect(patience),
            Self::Folder(root) => root,
        };
        // Snapshots hold all of a guest's memory.
        for folder in FOLDERS.map(|name| root.join(name)) {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            created.map_err(cannot("create", &folder))?;
        }
        let store = LocalFileSystem::new_with_prefix(root);
        Ok(Arc::new(store.map_err(|error| Error::Settings(error.to_string()))?.with_fsync(true)))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(Bucket { name, prefix, .. }) => write!(f, "s3://{name}/{prefix}"),
        }
    }
}
