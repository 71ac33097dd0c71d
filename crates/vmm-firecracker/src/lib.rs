//! The Firecracker engine: the stock release, always under its jailer.
//!
//! ```no_run
//! use vmm::Engine;
//!
//! // The `jailer` of the same release must lie beside it.
//! let engine = vmm_firecracker::Firecracker::new("/usr/local/bin/firecracker".as_ref())?;
//! println!("{}", engine.info());
//! # Ok::<(), vmm::Error>(())
//! ```

mod api;
mod jail;
mod launch;
mod vm;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;
use sha2::{Digest, Sha256};
use vmm::{Context, Engine, EngineInfo, Error, Process, Vm, Vmm, VmmSpec};

use crate::jail::{Jail, Jailer};
use crate::launch::WaitingVmm;
use crate::vm::FirecrackerVm;

/// The oldest supported Firecracker. Before 1.14 no guest boots, as the balloon cannot report free pages.
/// 1.14.0 and 1.14.1 silently corrupt the diff snapshots of guests with over 3 GiB.
const OLDEST_SUPPORTED: [u32; 3] = [1, 14, 2];

/// Starts VMs with Firecracker. It needs root and a working KVM.
#[derive(Debug)]
pub struct Firecracker {
    jailer: Arc<Jailer>,
    info: EngineInfo,
    cpu_template: Option<Value>,
}

impl Firecracker {
    /// The name of this engine in [`EngineInfo`].
    pub const NAME: &str = "firecracker";

    /// Uses the statically linked Firecracker at `path`, and the `jailer` beside it. Fails if their versions
    /// differ, or are too old to be supported.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let firecracker = path.canonicalize().cannot(format!("find {}", path.display()))?;
        let program = firecracker.with_file_name("jailer");
        let version = vmm::version_of(&firecracker)?;
        let jailer_version = vmm::version_of(&program)?;
        if version != jailer_version {
            return Err(Error::Refused {
                action: format!("use {}", firecracker.display()),
                message: format!("it is {version}, but the jailer beside it is {jailer_version}"),
            });
        }
        if !is_supported(&version) {
            let [major, minor, patch] = OLDEST_SUPPORTED;
            return Err(Error::Refused {
                action: format!("use {}", firecracker.display()),
                message: format!(
                    "Firecracker {version} is not supported: versions before {major}.{minor}.{patch} cannot boot our guests, or corrupt their snapshots"
                ),
            });
        }
        let info = EngineInfo::new(Self::NAME, &version, true);
        Ok(Self { jailer: Arc::new(Jailer { program, firecracker }), info, cpu_template: None })
    }

    /// Boots guests with the custom CPU template in the JSON file at `path`. Hosts that have the same
    /// template can restore each other's snapshots, even on different processor models of one vendor.
    pub fn with_cpu_template(mut self, path: &Path) -> Result<Self, Error> {
        let action = format!("read the CPU template {}", path.display());
        let text = text_file::read(path).cannot(&action)?;
        let template: serde_json::Map<_, _> = serde_json::from_str(&text).cannot(&action)?;
        let template = Value::Object(template);
        self.info.cpu_template = Some(hex::encode(&Sha256::digest(template.to_string())[..8]));
        Ok(Self { cpu_template: Some(template), ..self })
    }
}

fn is_supported(version: &str) -> bool {
    let numbers = version.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    numbers.ge(OLDEST_SUPPORTED)
}

#[async_trait]
impl Engine for Firecracker {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    async fn launch(&self, vmm_spec: VmmSpec) -> Result<Box<dyn Vmm>, Error> {
        let (process, jail) = self.jailer.spawn(&vmm_spec).await?;
        let cpu_template = self.cpu_template.clone();
        Ok(Box::new(WaitingVmm { vmm_spec, cpu_template, vm: FirecrackerVm::new(process, jail) }))
    }

    async fn adopt(&self, _dir: &Path, process: Process) -> Result<Box<dyn Vm>, Error> {
        let jail = Jail::of(&process)?;
        Ok(Box::new(FirecrackerVm::new(process, jail)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_that_cannot_boot_or_that_corrupt_snapshots_are_not_supported() {
        assert!(!["1.9.1", "1.13.2", "1.14.0", "1.14.1", "", "dev"].into_iter().any(is_supported));
        assert!(["1.14.2", "1.14.10", "1.16.1", "1.17.0-dev"].into_iter().all(is_supported));
    }
}
