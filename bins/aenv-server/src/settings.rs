//! The operator's settings. Flags beat the environment, which beats the file, which beats defaults.

mod capacity;
mod cluster;
mod images;
mod repository;
mod tables;

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use guest_assets::Assets;
use serde::Deserialize;

use self::capacity::{Capacity, Pool};
pub(crate) use self::cluster::Cluster;
use self::images::{Builds, Images};
use self::repository::{Cache, Repository};
pub(crate) use self::tables::NodeSettings;
use self::tables::{Base, Limits, Network, Sandboxes};

/// Those that a gateway and a scheduler have too.
#[derive(Args, Default)]
pub(crate) struct CommonFlags {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", env = "AENV_CONFIG")]
    config: Option<PathBuf>,
    /// The address to listen on [default: 127.0.0.1, with port 8000 for a node]
    #[arg(long, value_name = "ADDR", env = "AENV_LISTEN")]
    listen: Option<SocketAddr>,
    /// The etcd of the cluster that this is a part of. Name each member, between commas
    #[arg(long, value_name = "URL", env = "AENV_ETCD", value_delimiter = ',')]
    etcd: Vec<String>,
    /// Where the rest of that cluster reaches this [default: where it listens]
    #[arg(long, value_name = "URL", env = "AENV_ADVERTISE")]
    advertise: Option<String>,
    /// How the log on standard error is written [default: text]
    #[arg(long, value_name = "FORMAT", env = "AENV_LOG_FORMAT")]
    log_format: Option<LogFormat>,
}

impl From<CommonFlags> for Flags {
    fn from(common: CommonFlags) -> Self {
        Self { common, ..Self::default() }
    }
}

#[derive(Args, Default)]
pub(crate) struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    /// The folder that holds this server's state [default: /var/lib/aenv]
    #[arg(long, value_name = "DIR", env = "AENV_HOME")]
    home: Option<PathBuf>,
    /// What runs the VMs [default: auto]
    #[arg(long, env = "AENV_ENGINE")]
    engine: Option<EngineSetting>,
    /// How disks reach the VMs [default: auto]
    #[arg(long, env = "AENV_DISK_EXPORT")]
    disk_export: Option<ExportSetting>,
    /// The folder of the guest's kernel, initramfs and root [default: ~/.cache/aenv/assets]
    #[arg(long, value_name = "DIR", env = "AENV_ASSETS")]
    assets: Option<PathBuf>,
    /// Firecracker, with its jailer beside it [default: on PATH, else in the assets]
    #[arg(long, value_name = "FILE", env = "AENV_FIRECRACKER")]
    firecracker: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum EngineSetting {
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ExportSetting {
    #[default]
    Auto,
    Ublk,
    Fuse,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    home: Option<PathBuf>,
    listen: Option<SocketAddr>,
    engine: Option<EngineSetting>,
    disk_export: Option<ExportSetting>,
    assets: Option<PathBuf>,
    firecracker: Option<PathBuf>,
    domain: Option<String>,
    log_format: Option<LogFormat>,
    tls: Option<Tls>,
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
    cluster: Cluster,
}

/// A second listener, which speaks TLS.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) listen: SocketAddr,
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) home: PathBuf,
    pub(crate) listen: SocketAddr,
    pub(crate) engine: EngineSetting,
    pub(crate) disk_export: ExportSetting,
    pub(crate) assets: PathBuf,
    pub(crate) firecracker: Option<PathBuf>,
    pub(crate) domain: Option<String>,
    pub(crate) log_format: LogFormat,
    pub(crate) tls: Option<Tls>,
    pub(crate) node: NodeSettings,
    pub(crate) cluster: Cluster,
}

impl Flags {
    /// `port` is the one to listen on by default.
    pub(crate) fn resolve(self, port: u16) -> Result<Settings> {
        let CommonFlags { config, listen, mut etcd, advertise, log_format } = self.common;
        let file = config.as_deref().map(File::read).transpose()?.unwrap_or_default();
        let mut cluster = file.cluster;
        etcd.retain(|url| !url.trim().is_empty());
        if !etcd.is_empty() {
            cluster.etcd = etcd;
        }
        cluster.advertise = advertise.or(cluster.advertise);
        cluster.check()?;
        let node = NodeSettings {
            sandboxes: file.sandboxes,
            limits: file.limits,
            capacity: file.capacity,
            pool: file.pool,
            base: file.base,
            network: file.network,
            repository: file.repository,
            cache: file.cache,
            images: file.images,
            builds: file.builds,
        };
        node.config()?;
        file.domain.iter().try_for_each(|domain| check_domain(domain))?;
        Ok(Settings {
            home: self.home.or(file.home).unwrap_or_else(|| "/var/lib/aenv".into()),
            listen: listen.or(file.listen).unwrap_or_else(|| ([127, 0, 0, 1], port).into()),
            engine: self.engine.or(file.engine).unwrap_or_default(),
            disk_export: self.disk_export.or(file.disk_export).unwrap_or_default(),
            assets: std::path::absolute(
                self.assets.or(file.assets).unwrap_or_else(Assets::default_dir),
            )?,
            firecracker: self.firecracker.or(file.firecracker),
            domain: file.domain,
            log_format: log_format.or(file.log_format).unwrap_or_default(),
            tls: file.tls,
            node,
            cluster,
        })
    }
}

impl File {
    /// A relative path in the file starts at the file's folder.
    fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(toml::from_str::<Self>(&std::fs::read_to_string(path)?)?);
        let mut file = read().with_context(|| format!("cannot read {}", path.display()))?;
        let paths = [
            &mut file.home,
            &mut file.assets,
            &mut file.firecracker,
            &mut file.repository.path,
            &mut file.cache.path,
            &mut file.images.docker_config,
            &mut file.cluster.ca,
            &mut file.cluster.etcd_certificate,
            &mut file.cluster.etcd_key,
        ];
        let of_tls = file.tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        for setting in paths.into_iter().flatten().chain(of_tls) {
            ensure!(
                !setting.starts_with("~"),
                "{}: write the path out, without `~`",
                setting.display()
            );
            *setting = std::path::absolute(path.with_file_name("").join(&setting))?;
        }
        Ok(file)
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

impl Settings {
    /// `port` is where the default domain leads.
    pub(crate) fn domain(&self, port: u16) -> String {
        self.domain.clone().unwrap_or_else(|| format!("localhost:{port}"))
    }

    pub(crate) fn api_options(&self, key: String, port: u16) -> api_e2b::Options {
        let mut options = api_e2b::Options::new(key);
        options.domain = self.domain(port);
        self.node.apply_to(&mut options);
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str, flags: Flags) -> (tempfile::TempDir, Result<Settings>) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("aenv.toml");
        std::fs::write(&path, text).unwrap();
        (
            dir,
            Flags { common: CommonFlags { config: Some(path), ..flags.common }, ..flags }
                .resolve(8000),
        )
    }

    #[test]
    fn a_flag_beats_the_file_and_the_file_beats_the_default() {
        let flags = Flags { engine: Some(EngineSetting::Qemu), ..Flags::default() };
        let (dir, settings) = resolve("engine = 'firecracker'\nhome = 'state'", flags);
        let settings = settings.unwrap();
        assert_eq!(
            (settings.engine, settings.home),
            (EngineSetting::Qemu, dir.path().join("state"))
        );
        assert_eq!(settings.listen.to_string(), "127.0.0.1:8000");
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let (_dir, settings) = resolve("\u{feff}[base]\r\ncpus = 2\r\n", Flags::default());
        assert_eq!(settings.unwrap().node.config().unwrap().base.cpus, 2);
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (text, named) in [
            ("engin = 'qemu'", "engin"),
            ("[base]\ncpus = 0", "base.cpus"),
            ("[limits]\nmax_memory_mib = 256", "base.memory_mib"),
            ("domain = 'https://a.test'", "domain"),
            ("domain = '*.a.test'", "domain"),
            ("home = '~/aenv'", "~/aenv"),
            ("[repository]\nbackend = 'oss'\nbucket = 'b'", "repository.region is required"),
            ("[repository]\nbackend = 'oss'\nregion = 'r'", "repository.bucket is required"),
            ("[repository]\nbucket = 'b'", "repository.bucket is for backend"),
            (
                "[repository]\nbackend='oss'\nbucket='b'\nregion='r'\nendpoint='s3:9'",
                "must be a URL",
            ),
            ("[images]\nplain_http = ['http://a']", "images"),
            ("[images.mirrors]\n'docker.io' = ['a b']", "\"a b\" is not a host"),
            ("[images]\ndisk_size_mib = 16", "images.disk_size_mib"),
            ("[builds]\nconcurrency = 0", "concurrency"),
            ("[capacity]\nmax_concurrent_starts = 0", "max_concurrent_starts"),
            ("[limits]\ncgroup = '/a/../..'", "limits.cgroup"),
            ("[limits]\nnetwork_mbit_per_second = 99999", "limits.network_mbit_per_second"),
            ("[sandboxes]\nkeep_final_disk_seconds = 90000", "sandboxes.history_seconds"),
            ("[limits]\nmax_cpus = 33", "limits.max_cpus"),
            ("[limits]\nmax_connections = 0", "max_connections"),
            ("[sandboxes]\nmax_lifetime_seconds = 0", "max_lifetime_seconds"),
            ("[tls]\nlisten = '127.0.0.1:443'", "certificate"),
            ("[network]\naddress_pool = 'x'", "network.address_pool"),
            ("[cluster]\nlease_seconds = 1", "cluster.lease_seconds"),
            ("[cluster]\netcd_key = 'key.pem'", "cluster.etcd_certificate"),
            ("[repository]\nbackend = 'tape'", "posix_fs"),
        ] {
            let error = format!("{:#}", resolve(text, Flags::default()).1.unwrap_err());
            assert!(error.contains(named), "{error}");
        }
    }
}
