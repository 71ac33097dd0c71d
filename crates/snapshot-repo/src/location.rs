//! Where a repository is.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use http_client::Proxies;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::http::Http;
use crate::objects::Objects;

/// The domain of Alibaba's OSS, which needs special handling. It accepts the bucket only as part of the host
/// name, and has its own header in place of `If-None-Match`.
const OSS_DOMAIN: &str = ".aliyuncs.com";
const OSS_FORBID_OVERWRITE: HeaderName = HeaderName::from_static("x-oss-forbid-overwrite");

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

/// A bucket of Alibaba's OSS or of an S3-compatible store. The latter must support `If-None-Match` on writes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bucket {
    /// Its name.
    pub name: String,
    /// The region that requests are signed for.
    pub region: String,
    /// The store's URL, or `None` for AWS S3 itself.
    pub endpoint: Option<String>,
    /// The key prefix of the repository's objects, for a bucket that also holds other data.
    pub prefix: String,
    /// The usual `AWS_*` variables, which hold the credentials or say where to get them.
    pub variables: BTreeMap<String, String>,
    /// The proxies to go through.
    #[serde(default)]
    pub proxies: Proxies,
}

impl Bucket {
    /// A bucket at AWS, with this process's `AWS_*` variables and proxies.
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
            proxies: Proxies::from_environment(),
        }
    }

    /// The bucket's virtual-hosted URL, if the endpoint belongs to OSS.
    fn oss_url(&self) -> Option<String> {
        let endpoint: Uri = self.endpoint.as_ref()?.parse().ok()?;
        let is_oss = endpoint.host()?.to_ascii_lowercase().ends_with(OSS_DOMAIN);
        let authority = endpoint.authority()?.as_str();
        let region = authority.strip_prefix(&format!("{}.", self.name)).unwrap_or(authority);
        is_oss.then_some(format!("{}://{}.{region}", endpoint.scheme_str()?, self.name))
    }

    fn connect(&self, retry_timeout: Duration) -> Result<Objects> {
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
        let oss_url = self.oss_url();
        if let Some(endpoint) = oss_url.as_ref().or(self.endpoint.as_ref()) {
            // This key takes precedence over both `AWS_ENDPOINT_URL` and `AWS_ENDPOINT_URL_S3`.
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
        }
        if oss_url.is_some() {
            builder = builder.with_virtual_hosted_style_request(true);
        }
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..Default::default() };
        let builder = builder
            .with_bucket_name(&self.name)
            .with_region(&self.region)
            .with_retry(RetryConfig { backoff, max_retries: 100_000, retry_timeout })
            .with_http_connector(Http::new(retry_timeout, &self.proxies)?)
            // Not every store supports bulk deletes, and nothing here needs deletion to be fast.
            .with_disable_bulk_delete(true);
        let build = |builder: AmazonS3Builder| {
            let store = builder.build().map_err(|error| Error::Settings(error.to_string()))?;
            Ok::<Arc<dyn ObjectStore>, _>(Arc::new(PrefixStore::new(store, self.prefix.as_str())))
        };
        let mut objects = Objects::new(build(builder.clone())?);
        if oss_url.is_some() {
            let header = (OSS_FORBID_OVERWRITE, HeaderValue::from_static("true"));
            let options = ClientOptions::new().with_default_headers(HeaderMap::from_iter([header]));
            objects.creator = Some(build(builder.with_client_options(options))?);
        }
        Ok(objects)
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

    pub(crate) fn connect(&self, retry_timeout: Duration) -> Result<Objects> {
        match self {
            Self::Bucket(bucket) => bucket.connect(retry_timeout),
            Self::Folder(root) => {
                let folder = Folder::new(root)?;
                Ok(Objects { folder: Some(folder.clone()), ..Objects::new(folder.store()?) })
            }
        }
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
