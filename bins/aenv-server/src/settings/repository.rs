//! The tables of the settings file that say where snapshots are kept.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::http::Uri;
use orchestrator::{Bucket, Config, Location};
use serde::{Deserialize, Serialize};

use super::tables::seconds;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Repository {
    backend: Backend,
    pub(super) path: Option<PathBuf>,
    endpoint: Option<String>,
    bucket: Option<String>,
    region: Option<String>,
    prefix: Option<String>,
    patience_seconds: Option<NonZeroU32>,
    commit_delay_seconds: Option<u32>,
    gc_interval_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Backend {
    #[default]
    PosixFs,
    Oss,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Cache {
    pub(super) path: Option<PathBuf>,
    limit_mib: Option<u32>,
}

impl Cache {
    pub(super) fn apply_to(&self, config: &mut Config) {
        config.cache.clone_from(&self.path);
        config.cache_limit = self.limit_mib.map_or(config.cache_limit, |mib| u64::from(mib) << 20);
    }
}

impl Repository {
    pub(super) fn apply_to(&self, config: &mut Config) -> Result<()> {
        config.repository = self.location()?;
        config.patience = self.patience_seconds.map_or(config.patience, seconds);
        if let Some(delay) = self.commit_delay_seconds {
            config.commit_delay = Duration::from_secs(delay.into());
        }
        if let Some(interval) = self.gc_interval_seconds {
            config.gc_interval = NonZeroU32::new(interval).map(seconds);
        }
        Ok(())
    }

    fn location(&self) -> Result<Option<Location>> {
        let Self { endpoint, bucket, region, prefix, .. } = self;
        if let Backend::PosixFs = self.backend {
            let keys = [
                ("endpoint", endpoint),
                ("bucket", bucket),
                ("region", region),
                ("prefix", prefix),
            ];
            return match keys.into_iter().find(|(_, value)| value.is_some()) {
                Some((key, _)) => bail!("repository.{key} is for backend = \"oss\""),
                None => Ok(self.path.clone().map(Location::folder)),
            };
        }
        ensure!(
            self.path.is_none(),
            "repository.path is for backend = \"posix_fs\"; a bucket takes a prefix"
        );
        let required = |key, value: &Option<String>| {
            let value = value.clone().filter(|value| !value.is_empty());
            value.with_context(|| format!("repository.{key} is required with backend = \"oss\""))
        };
        let mut found = Bucket::new(required("bucket", bucket)?, required("region", region)?);
        let is_url = |text: &String| {
            text.parse::<Uri>().is_ok_and(|it| matches!(it.scheme_str(), Some("http" | "https")))
        };
        ensure!(
            endpoint.iter().all(is_url),
            "repository.endpoint must be a URL, such as https://s3.example.com"
        );
        found.endpoint = endpoint.clone();
        found.prefix = prefix.clone().unwrap_or_default();
        Ok(Some(Location::Bucket(found)))
    }
}
