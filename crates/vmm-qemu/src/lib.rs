//! The QEMU `microvm` engine: AgentENV's fallback for hosts without working KVM.
//!
//! It runs the same guest as Firecracker, and also supports snapshots and forks, but neither engine can
//! restore memory that the other captured. **QEMU's emulator is not a security boundary**: use it for
//! development and tests, not for hostile code.
//!
//! ```no_run
//! use vmm::Engine;
//!
//! let engine = vmm_qemu::Qemu::new("/usr/bin/qemu-system-x86_64".as_ref(), vmm::probe_kvm().is_ok())?;
//! println!("{}", engine.info());
//! # Ok::<(), vmm::Error>(())
//! ```

mod command;
mod launch;
mod qmp;
mod vm;

use std::path::Path;

use async_trait::async_trait;
use vmm::{Context, Engine, EngineInfo, Error, Process, Vm, Vmm, VmmSpec};

use crate::command::Program;
use crate::launch::WaitingVmm;
use crate::vm::QemuVm;

/// Starts VMs with `qemu-system-x86_64`, 7.2 or later.
#[derive(Debug)]
pub struct Qemu {
    program: Program,
    info: EngineInfo,
}

impl Qemu {
    /// The name of this engine in [`EngineInfo`].
    pub const NAME: &str = "qemu";

    /// Uses the QEMU at `path`: on KVM if `kvm` is true, and as an emulator if not. Fails if it is older than 7.2.
    pub fn new(path: &Path, kvm: bool) -> Result<Self, Error> {
        let path = std::path::absolute(path).cannot(format!("find {}", path.display()))?;
        let info = EngineInfo::new(Self::NAME, &vmm::version_of(&path)?, kvm);
        Ok(Self { program: Program::new(path, &info)?, info })
    }
}

#[async_trait]
impl Engine for Qemu {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    async fn launch(&self, vmm_spec: VmmSpec) -> Result<Box<dyn Vmm>, Error> {
        Ok(Box::new(WaitingVmm::launch(self.program.clone(), vmm_spec).await?))
    }

    async fn adopt(&self, dir: &Path, process: Process) -> Result<Box<dyn Vm>, Error> {
        Ok(Box::new(QemuVm::new(dir, process)))
    }
}
