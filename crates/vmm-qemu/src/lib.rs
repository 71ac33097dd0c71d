//! The QEMU `microvm` engine: AgentENV's fallback for hosts without working KVM.
//!
//! It runs the same guest as Firecracker, with the same snapshots and forks. **QEMU's emulator is
//! not a security boundary**: use it for development and tests, not for hostile code.
//!
//! ```no_run
//! use vmm::Engine;
//!
//! let engine = vmm_qemu::Qemu::new("/usr/bin/qemu-system-x86_64".into(), vmm::probe_kvm().is_ok())?;
//! println!("{}", engine.info());
//! # Ok::<(), vmm::Error>(())
//! ```

mod command;
mod memory;
mod qmp;
mod vm;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use vmm::{Engine, EngineInfo, Error, Process, Spec, Vm};

use crate::command::Program;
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

    /// Uses the QEMU at `path`, on KVM or else as an emulator.
    pub fn new(path: PathBuf, kvm: bool) -> Result<Self, Error> {
        let info = EngineInfo::new(Self::NAME, &vmm::version_of(&path)?, kvm);
        Ok(Self { program: Program::new(path, &info)?, info })
    }
}

#[async_trait]
impl Engine for Qemu {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    async fn start(&self, spec: Spec) -> Result<Box<dyn Vm>, Error> {
        let command = self.program.command(&spec)?;
        let prepare = || command::decline_huge_pages().map(|()| command);
        let process = Process::spawn(&spec, prepare).await?;
        let started = async {
            let mut vm = QemuVm::new(&spec.dir, process.clone());
            vm.limit_disk(spec.disk_rate).await?;
            vm.run().await?;
            Ok(vm)
        };
        match started.await {
            Ok(vm) => Ok(Box::new(vm)),
            Err(error) => process.kill().await.and(Err(error)),
        }
    }

    async fn adopt(&self, dir: &Path, process: Process) -> Result<Box<dyn Vm>, Error> {
        Ok(Box::new(QemuVm::new(dir, process)))
    }
}
