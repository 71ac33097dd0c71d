//! The operator's settings. Flags beat the environment, which beats the file, which beats defaults.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use guest_assets::Assets;
use orchestrator::OnTimeout;
use serde::{Deserialize, Serialize};
use vmm::Machine;

#[derive(Args, Default)]
pub(crate) struct Flags {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE", env = "AENV_CONFIG")]
    config: Option<PathBuf>,
    /// The folder that holds this server's state [default: /var/lib/aenv]
    #[arg(long, value_name = "DIR", env = "AENV_HOME")]
    home: Option<PathBuf>,
    /// The address of the API [default: 127.0.0.1:8000]
    #[arg(long, value_name = "ADDR", env = "AENV_LISTEN")]
    listen: Option<SocketAddr>,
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
    sandboxes: Defaults,
    base: Base,
    network: Network,
    repository: Repository,
}

/// What a sandbox gets when its creator does not say.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Defaults {
    pub(crate) on_timeout: Option<OnTimeout>,
    pub(crate) paused_retention_seconds: Option<NonZeroU32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Base {
    cpus: Option<u32>,
    memory_mib: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Network {
    name_servers: Vec<IpAddr>,
    address_pool: Option<String>,
    open_ranges: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Repository {
    backend: Backend,
    path: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Backend {
    #[default]
    PosixFs,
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
    pub(crate) sandboxes: Defaults,
    pub(crate) node: NodeSettings,
}

/// The settings that go to the orchestrator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeSettings {
    base: Base,
    network: Network,
    repository: Repository,
}

impl Flags {
    pub(crate) fn resolve(self) -> Result<Settings> {
        let file = self.config.as_deref().map(File::read).transpose()?.unwrap_or_default();
        let node =
            NodeSettings { base: file.base, network: file.network, repository: file.repository };
        node.config()?;
        Ok(Settings {
            home: self.home.or(file.home).unwrap_or_else(|| "/var/lib/aenv".into()),
            listen: self.listen.or(file.listen).unwrap_or_else(|| ([127, 0, 0, 1], 8000).into()),
            engine: self.engine.or(file.engine).unwrap_or_default(),
            disk_export: self.disk_export.or(file.disk_export).unwrap_or_default(),
            assets: std::path::absolute(
                self.assets.or(file.assets).unwrap_or_else(Assets::default_dir),
            )?,
            firecracker: self.firecracker.or(file.firecracker),
            domain: file.domain,
            sandboxes: file.sandboxes,
            node,
        })
    }
}

impl File {
    /// A relative path in the file starts at the file's folder.
    fn read(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(toml::from_str::<Self>(&std::fs::read_to_string(path)?)?);
        let mut file = read().with_context(|| format!("cannot read {}", path.display()))?;
        let paths =
            [&mut file.home, &mut file.assets, &mut file.firecracker, &mut file.repository.path];
        for setting in paths.into_iter().flatten() {
            *setting = std::path::absolute(path.with_file_name("").join(&setting))?;
        }
        Ok(file)
    }
}

impl NodeSettings {
    pub(crate) fn config(&self) -> Result<orchestrator::Config> {
        let mut config = orchestrator::Config::default();
        let cpus = self.base.cpus.unwrap_or(config.base.cpus);
        let memory_mib = self.base.memory_mib.unwrap_or(config.base.memory_mib);
        ensure!((1..=32).contains(&cpus), "base.cpus must be from 1 to 32, not {cpus}");
        ensure!(memory_mib >= 256, "base.memory_mib must be at least 256, not {memory_mib}");
        config.base = Machine { cpus, memory_mib };
        config.repository.clone_from(&self.repository.path);
        config.name_servers =
            self.network.name_servers.iter().map(|address| (*address, 53).into()).collect();
        let pool = self.network.address_pool.as_deref().map(str::parse).transpose();
        config.address_pool = pool.context("network.address_pool must be like 198.19.0.0/17")?;
        let ranges = self.network.open_ranges.iter().map(|range| sandbox_net::parse_network(range));
        config.open_ranges = ranges.collect::<Result<_, _>>().context("network.open_ranges")?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str, flags: Flags) -> (tempfile::TempDir, Result<Settings>) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("aenv.toml");
        std::fs::write(&path, text).unwrap();
        (dir, Flags { config: Some(path), ..flags }.resolve())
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
            ("[network]\naddress_pool = 'x'", "network.address_pool"),
            ("[repository]\nbackend = 'tape'", "posix_fs"),
        ] {
            let error = format!("{:#}", resolve(text, Flags::default()).1.unwrap_err());
            assert!(error.contains(named), "{error}");
        }
    }
}
