//! The settings with which the last server ran, saved in its home so that `stop` needs no settings of its own.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use orchestrator::Location;
use serde::{Deserialize, Serialize};

use crate::engines::Program;
use crate::key::write_secret;
use crate::settings::{Cluster, NodeSettings};

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) program: Program,
    pub(crate) node: NodeSettings,
    /// The repository's location. It includes the credentials, which `stop` may not have in its environment.
    pub(crate) repository: Option<Location>,
    #[serde(default)]
    pub(crate) cluster: Cluster,
}

impl Launch {
    fn path(home: &Path) -> PathBuf {
        home.join("launch.json")
    }

    pub(crate) fn save(&self, home: &Path) -> Result<()> {
        let path = Self::path(home);
        write_secret(&path, &serde_json::to_vec(self)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn load(home: &Path) -> Result<Option<Self>> {
        let path = Self::path(home);
        let load = || match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
            bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    pub(crate) fn forget(home: &Path) -> Result<()> {
        let path = Self::path(home);
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }
}
