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
use vmm::{Context, Engine, EngineInfo, Error, Place, Process, Vm, Vmm};

use crate::jail::{Jail, Jailer};
use crate::launch::Waiting;
use crate::vm::FirecrackerVm;

/// Starts VMs with Firecracker. It needs root and a working KVM.
#[derive(Debug)]
pub struct Firecracker {
    jailer: Arc<Jailer>,
    info: EngineInfo,
}

impl Firecracker {
    /// The name of this engine in [`EngineInfo`].
    pub const NAME: &str = "firecracker";

    /// Uses the statically linked Firecracker at `path`, and the `jailer` beside it.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let firecracker = path.canonicalize().cannot(format!("find {}", path.display()))?;
        let program = firecracker.with_file_name("jailer");
        let (version, jailer_version) =
            (vmm::version_of(&firecracker)?, vmm::version_of(&program)?);
        if version != jailer_version {
            return Err(Error::Refused {
                action: format!("use {}", firecracker.display()),
                message: format!("it is {version}, but the jailer beside it is {jailer_version}"),
            });
        }
        let info = EngineInfo::new(Self::NAME, &version, true);
        Ok(Self { jailer: Arc::new(Jailer { program, firecracker }), info })
    }
}

#[async_trait]
impl Engine for Firecracker {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    async fn launch(&self, place: Place) -> Result<Box<dyn Vmm>, Error> {
        let (process, jail) = self.jailer.spawn(&place).await?;
        Ok(Box::new(Waiting { place, vm: FirecrackerVm::new(process, jail) }))
    }

    async fn adopt(&self, _dir: &Path, process: Process) -> Result<Box<dyn Vm>, Error> {
        let jail = Jail::of(&process)?;
        Ok(Box::new(FirecrackerVm::new(process, jail)))
    }
}
