//! The interface that AgentENV's virtual machine engines share, and a probe for working KVM.
//!
//! An [`Engine`] launches a [`Vmm`], which then starts a [`Vm`] from a kernel or from a snapshot. The launch
//! can be done ahead of time. The VM is a [`Process`] of its own that outlives its parent, and can be found
//! again from its folder alone.
//!
//! ```no_run
//! # async fn example(vm: &mut dyn vmm::Vm) -> Result<(), vmm::Error> {
//! vm.freeze().await?;
//! let capture = vm.capture(Default::default()).await;
//! vm.thaw().await?;
//! println!("{} bytes of device state", capture?.device_state.len());
//! vm.acknowledge()?;
//! # Ok(())
//! # }
//! ```

mod cgroup;
mod console;
mod engine;
mod error;
mod exit;
mod identity;
mod jailed;
mod machine;
mod memory;
mod precopy;
mod probe;
mod process;
mod scheduling;
mod splice;
mod vmm_spec;
mod write_tracker;

pub use cgroup::{Cgroup, Cgroups};
pub use console::{VMM_LOG, last_output, trim_console};
pub use engine::{Capture, DiskRate, Engine, EngineInfo, GUEST_ARGUMENTS, Origin, Spec, Vm, Vmm};
pub use error::{Context, Error};
pub use exit::Exit;
pub use jailed::{open_jailed, read_device_state};
pub use machine::Machine;
pub use memory::{GuestMemory, PAGE, PAGE_BYTES, PageHashes, Region};
pub use precopy::Precopier;
pub use probe::{KvmError, Tsc, probe_kvm};
pub use process::{Process, version_of};
pub use scheduling::{CpuReading, Obstacle};
pub use splice::{Layout, Source, Splice, probe_splice};
pub use vmm_spec::VmmSpec;
