//! The settings file. The whole file is validated when it is read, including settings that flags override.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::capacity::{Capacity, Pool};
use super::images::{Builds, Images};
use super::repository::{Cache, Repository};
use super::source::Source;
use super::tables::{Base, Limits, Network, Sandboxes};
use super::{Cluster, EngineSetting, ExportSetting, LogFormat, NodeSettings};

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub(super) home: Option<PathBuf>,
    pub(super) listen: Option<SocketAddr>,
    pub(super) engine: Option<EngineSetting>,
    pub(super) disk_export: Option<ExportSetting>,
    pub(super) assets: Option<PathBuf>,
    pub(super) firecracker: Option<PathBuf>,
    pub(super) cpu_template: Option<PathBuf>,
    pub(super) domain: Option<String>,
    pub(super) log_format: Option<LogFormat>,
    pub(super) tls: Option<Tls>,
    sandboxes: Sandboxes,
    limits: Limits,
    capacity: Capacity,
    pool: Pool,
    base: Base,
    network: Network,
    repository: Repository,
    cache: Cache,
    images: Images,
    builds: Builds,
    pub(super) cluster: Cluster,
}

/// A second listener, which speaks TLS.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) listen: SocketAddr,
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

impl File {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let mut file: Self = source.parse(&Self::names())?;
        let checked = file.anchor_paths(&path.with_file_name("")).and_then(|()| file.check());
        checked.map(|()| file).map_err(|error| source.locate(&error))
    }

    /// Reads only the `home` setting from a file that has mistakes.
    pub(super) fn salvage(path: &Path) -> Result<Self> {
        let home = Source::read(path)?.string("home").map(PathBuf::from);
        let mut file = Self { home, ..Self::default() };
        file.anchor_paths(&path.with_file_name("")).map(|()| file)
    }

    /// Returns the name of every setting, as `key` or `table.key`.
    pub(super) fn names() -> Vec<String> {
        let listen = ([0; 4], 0).into();
        let none = PathBuf::new;
        let tls = Some(Tls { listen, certificate: none(), key: none() });
        let all = serde_json::json!(Self { tls, ..Self::default() });
        let names = all.as_object().into_iter().flatten().flat_map(|(name, value)| match value {
            Value::Object(table) => table.keys().map(|key| format!("{name}.{key}")).collect(),
            _ => vec![name.clone()],
        });
        names.collect()
    }

    pub(super) fn node(&self) -> NodeSettings {
        NodeSettings {
            sandboxes: self.sandboxes.clone(),
            limits: self.limits.clone(),
            capacity: self.capacity.clone(),
            pool: self.pool.clone(),
            base: self.base.clone(),
            network: self.network.clone(),
            repository: self.repository.clone(),
            cache: self.cache.clone(),
            images: self.images.clone(),
            builds: self.builds.clone(),
        }
    }

    /// Makes every path absolute. Relative paths are resolved against `folder`, which holds the settings file.
    /// Fails for a path that is empty or starts with `~/`.
    fn anchor_paths(&mut self, folder: &Path) -> Result<()> {
        let (certificate, key) =
            self.tls.as_mut().map(|it| (&mut it.certificate, &mut it.key)).unzip();
        let paths = [
            ("home", self.home.as_mut()),
            ("assets", self.assets.as_mut()),
            ("firecracker", self.firecracker.as_mut()),
            ("cpu_template", self.cpu_template.as_mut()),
            ("tls.certificate", certificate),
            ("tls.key", key),
            ("repository.path", self.repository.path.as_mut()),
            ("cache.path", self.cache.path.as_mut()),
            ("images.docker_config", self.images.docker_config.as_mut()),
            ("cluster.ca", self.cluster.ca.as_mut()),
            ("cluster.etcd_certificate", self.cluster.etcd_certificate.as_mut()),
            ("cluster.etcd_key", self.cluster.etcd_key.as_mut()),
            ("cluster.etcd_password_file", self.cluster.etcd_password_file.as_mut()),
        ];
        for (name, path) in paths {
            let Some(path) = path else { continue };
            ensure!(!path.as_os_str().is_empty(), "{name} must not be empty");
            ensure!(
                !path.starts_with("~"),
                "{name} is {}: write it out, without `~`",
                path.display()
            );
            *path = std::path::absolute(folder.join(&path))?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        self.domain.iter().try_for_each(|domain| check_domain(domain))?;
        self.cluster.check()?;
        self.node().config().map(drop)
    }
}

fn check_domain(domain: &str) -> Result<()> {
    let (name, port) = domain.split_once(':').unwrap_or((domain, "443"));
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    ensure!(
        name.split('.').all(is_label) && port.parse::<NonZeroU16>().is_ok(),
        "domain must be like sandboxes.example.com, with an optional port, not {domain:?}"
    );
    Ok(())
}
