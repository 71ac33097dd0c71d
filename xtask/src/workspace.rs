//! The paths that xtask uses. It writes nothing into the checkout, apart from cargo's own output.

use std::env;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use guest_assets::Assets;

use crate::process::{self, Signals};

/// The cargo features of every build that xtask starts.
pub(crate) const FEATURES: &str = "aenv-server/ublk";

/// The cargo features of a release.
pub(crate) const ALL_FEATURES: &str = "aenv-server/ublk,aenv-server/peers";

/// The checkout and the folders that go with it, all absolute.
pub(crate) struct Workspace {
    pub(crate) checkout: PathBuf,
    pub(crate) cache: PathBuf,
    pub(crate) assets: PathBuf,
    pub(crate) venv: PathBuf,
    /// The folder of the third-party programs that the tests use, such as the clients of the `sdk` suite.
    pub(crate) clients: PathBuf,
    /// Cargo's target folder.
    pub(crate) target: PathBuf,
    /// The Cargo profile of the binaries.
    pub(crate) profile: &'static str,
    /// The folder of the binaries.
    pub(crate) bin: PathBuf,
    pub(crate) signals: Signals,
    xtask: PathBuf,
}

impl Workspace {
    pub(crate) fn find(default_profile: &'static str) -> Result<Self> {
        // Prefer the run-time value of `CARGO_MANIFEST_DIR` to the compiled-in one. Checkouts may share a
        // target folder, so this binary may have been compiled in another checkout.
        let manifest_dir =
            path_in("CARGO_MANIFEST_DIR")?.unwrap_or(env!("CARGO_MANIFEST_DIR").into());
        let checkout = manifest_dir.parent().context("cannot find the checkout")?.into();

        // Derive the target folder from this binary's path, which works however that folder was configured.
        let xtask = env::current_exe().context("cannot find xtask's own binary")?;
        let target = xtask.ancestors().nth(2).context("cannot find the target folder")?.to_owned();

        let default_assets = Assets::default_dir();
        let cache = default_assets.parent().context("cannot find the cache")?.to_owned();
        // Create the cache now, as the user, so that a step that runs as root does not create it first.
        fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;

        let profile = match env::var_os("AENV_PROFILE").unwrap_or_default().to_str() {
            Some("") => default_profile,
            Some("release") => "release",
            Some("quick") => "quick",
            _ => bail!("AENV_PROFILE must be `release` or `quick`"),
        };

        Ok(Self {
            checkout,
            assets: path_in("AENV_ASSETS")?.unwrap_or(default_assets),
            venv: cache.join("venv"),
            clients: cache.join("clients"),
            cache,
            profile,
            bin: target.join(profile),
            target,
            signals: Signals::catch()?,
            xtask,
        })
    }

    /// Returns a cargo command with `--locked` that runs in the checkout, as the user and not through sudo.
    pub(crate) fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = self.cargo_unlocked(subcommand);
        cargo.arg("--locked");
        cargo
    }

    /// Like [`Self::cargo`], but without `--locked`, so it may change the lock file.
    pub(crate) fn cargo_unlocked(&self, subcommand: &str) -> Command {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.arg(subcommand).current_dir(&self.checkout);
        if env::var_os("CARGO_TARGET_DIR").is_some_and(|dir| Path::new(&dir).is_relative()) {
            cargo.env("CARGO_TARGET_DIR", &self.target);
        }
        // Remove the variables that `cargo run` set for xtask. Build scripts that watch them would otherwise
        // run again.
        for (name, _) in env::vars_os() {
            if name
                .to_str()
                .is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
            {
                cargo.env_remove(name);
            }
        }
        cargo
    }

    /// A command that runs as root in the checkout, and is told where the binaries and assets are.
    pub(crate) fn as_root(&self, program: &Path) -> Command {
        let mut command = process::as_root(program);
        command
            .current_dir(&self.checkout)
            .env("AENV_BIN", &self.bin)
            .env("AENV_ASSETS", &self.assets);
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }

    pub(crate) fn server_as_root(&self) -> Command {
        self.as_root(&self.bin.join("aenv-server"))
    }

    /// Returns a command that runs xtask itself as root, for the steps whose own code needs root.
    pub(crate) fn xtask_as_root(&self) -> Command {
        self.as_root(&self.xtask)
    }

    pub(crate) fn python(&self) -> PathBuf {
        self.venv.join("bin/python")
    }

    /// Takes the lock named `what`, which is a file in the cache, waiting for any other xtask that holds it.
    /// Dropping the returned file releases the lock.
    pub(crate) fn lock(&self, what: &str) -> Result<File> {
        let path = self.cache.join(format!("{what}.lock"));
        let file = File::open(&path).or_else(|_| File::create(&path));
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        if file.try_lock().is_err() {
            eprintln!("Waiting for another xtask to finish with the {what}");
            self.signals.poll(|| Ok(file.try_lock().ok()))?;
        }
        Ok(file)
    }
}

/// The path in an environment variable that is set and not empty.
pub(crate) fn path_in(variable: &str) -> Result<Option<PathBuf>> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    value.map(path::absolute).transpose().with_context(|| format!("cannot resolve {variable}"))
}
