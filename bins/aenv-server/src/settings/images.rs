//! The tables of the settings file that say how images are pulled and templates built.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use orchestrator::BuildConfig;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Images {
    disk_size_mib: Option<u32>,
    max_image_mib: Option<NonZeroU32>,
    pub(super) metadata_key: Option<String>,
    pub(super) docker_config: Option<PathBuf>,
    plain_http: Vec<String>,
    mirrors: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Builds {
    concurrency: Option<NonZeroU16>,
    timeout_seconds: Option<NonZeroU32>,
}

pub(super) fn config(images: &Images, builds: &Builds) -> Result<BuildConfig> {
    let mut config = BuildConfig::default();
    let bytes = |mib: u32| u64::from(mib) << 20;
    ensure!(
        images.disk_size_mib.is_none_or(|mib| (256..=4 << 20).contains(&mib)),
        "images.disk_size_mib must be from 256 MiB to 4 TiB"
    );
    config.disk_size = images.disk_size_mib.map_or(config.disk_size, bytes);
    config.max_image_size =
        images.max_image_mib.map_or(config.max_image_size, |mib| bytes(mib.get()));
    config.concurrency = builds.concurrency.map_or(config.concurrency, |count| count.get().into());
    config.timeout =
        builds.timeout_seconds.map_or(config.timeout, |it| Duration::from_secs(it.get().into()));

    let registries = &mut config.registries;
    registries.docker_config.clone_from(&images.docker_config);
    registries.mirrors.clone_from(&images.mirrors);
    registries.check().context("images.mirrors")?;
    registries.plain_http.clone_from(&images.plain_http);
    registries.check().context("images.plain_http")?;
    Ok(config)
}
