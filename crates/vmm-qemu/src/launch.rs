//! A QEMU that waits to be given its VM.
//!
//! Loading the QEMU binary takes a good part of a restore's time. So QEMU is started early, with the options
//! that all VMs have in common, and blocks while it reads the rest of its configuration from a pipe. If the
//! pipe is closed with nothing written, as when the parent dies, QEMU exits.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Write};
use std::os::unix::fs::{chown, symlink};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::AsyncWriteExt;
use vmm::{Context, Error, Origin, Process, Spec, Splice, Vm, Vmm, VmmSpec};

use crate::command::{self, DISK, INCOMING, JAIL, Program, driver_for, volume_id};
use crate::vm::{LIMIT, QemuVm};

/// The names of symbolic links, in the VM's folder, to the disk and the memory file. The configuration names
/// the links, because its format cannot quote a path.
const DISK_LINK: &str = "disk";
const MEMORY_LINK: &str = "memory";

pub(crate) struct WaitingVmm {
    program: Program,
    vmm_spec: VmmSpec,
    process: Process,
    configuration: PipeWriter,
}

impl WaitingVmm {
    pub(crate) async fn launch(program: Program, vmm_spec: VmmSpec) -> Result<Self, Error> {
        let jail = vmm_spec.dir.join(JAIL);
        let uid = Some(vmm_spec.uid);
        fs::create_dir(&jail).and_then(|()| chown(&jail, uid, uid)).cannot("make QEMU's jail")?;
        Self::spawn(program, vmm_spec, None).await
    }

    async fn spawn(
        program: Program,
        vmm_spec: VmmSpec,
        origin: Option<&Origin>,
    ) -> Result<Self, Error> {
        let (reader, configuration) = io::pipe().cannot("make a pipe")?;
        let mut command = program.command(&vmm_spec, origin);
        command.stdin(reader);
        let prepare = || command::decline_huge_pages().map(|()| command);
        let process = Process::spawn(&vmm_spec, prepare).await?;
        Ok(Self { program, vmm_spec, process, configuration })
    }

    async fn run(self, spec: &Spec) -> Result<QemuVm, Error> {
        let Self { vmm_spec: VmmSpec { dir, .. }, process, mut configuration, .. } = self;
        let text = configure(&dir, spec).cannot(format!("give QEMU {}", spec.disk.display()))?;
        let load = async {
            configuration.write_all(text.as_bytes()).cannot("write to QEMU")?;
            drop(configuration);
            match &spec.origin {
                Origin::Boot { .. } => Ok(()),
                Origin::Snapshot { device_state, .. } => send_state(&dir, device_state).await,
            }
        };
        let load = process.watch("load the VM", LIMIT, load);
        let mut vm = QemuVm::new(&dir, process.clone());
        if let Origin::Snapshot { memory, layout: Some(layout), .. } = &spec.origin {
            // QEMU maps its memory before it gives up root, so it can open any file.
            let splice = Splice::attach(&process, memory, layout, |_, file| file.into()).await?;
            let loaded = async {
                load.await?;
                // QEMU answers only after it has made its machine.
                vm.connect().await
            };
            vm.spliced_memory = Some(Arc::new(splice.during(loaded).await?));
        } else {
            load.await?;
        }
        vm.limit_disk(DISK, spec.disk_rate).await?;
        for position in 0..spec.volume_drives.len() {
            if spec.volume_drives[position].is_some() {
                vm.limit_disk(&volume_id(position), spec.disk_rate).await?;
            }
        }
        vm.run().await?;
        Ok(vm)
    }
}

#[async_trait]
impl Vmm for WaitingVmm {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn start(self: Box<Self>, spec: Spec) -> Result<Box<dyn Vm>, Error> {
        let mut waiting = *self;
        // The waiting QEMU expects a snapshot and has loaded no kernel, so a boot needs a new process.
        if matches!(spec.origin, Origin::Boot { .. }) {
            waiting.process.kill().await?;
            waiting = Self::spawn(waiting.program, waiting.vmm_spec, Some(&spec.origin)).await?;
        }
        let dir = waiting.vmm_spec.dir.clone();
        let process = waiting.process.clone();
        let started = waiting.run(&spec).await;
        // A link that cannot be removed now is removed later with the VM's folder.
        let volume_links = (0..spec.volume_drives.len()).map(volume_id);
        for link in volume_links.chain([DISK_LINK.into(), MEMORY_LINK.into()]) {
            let _ = fs::remove_file(dir.join(link));
        }
        match started {
            Ok(vm) => Ok(Box::new(vm)),
            Err(error) => process.kill().await.and(Err(error)),
        }
    }
}

/// Creates the links to the disks and the memory file, and returns the configuration that uses them.
fn configure(dir: &Path, spec: &Spec) -> io::Result<String> {
    let mut drives = configure_drive(dir, DISK_LINK, Some(&spec.disk))?;
    for (position, disk) in spec.volume_drives.iter().enumerate() {
        let id = volume_id(position);
        drives += &configure_drive(dir, &id, disk.as_deref())?;
        // These come after the devices on the command line, which so keep their addresses.
        drives += &format!(
            "[device \"{id}\"]\ndriver = \"virtio-blk-device\"\ndrive = \"{id}\"\nwerror = \"report\"\n"
        );
    }
    let backend = match &spec.origin {
        Origin::Boot { .. } => r#"qom-type = "memory-backend-ram""#.to_owned(),
        Origin::Snapshot { memory, .. } => {
            symlink(memory, dir.join(MEMORY_LINK))?;
            format!("qom-type = \"memory-backend-file\"\nmem-path = \"{MEMORY_LINK}\"")
        }
    };
    let cpus = spec.machine.cpus;
    let mib = spec.machine.memory_mib;
    Ok(format!(
        r#"[smp-opts]
cpus = "{cpus}"
[memory]
size = "{mib}M"
[object "ram"]
{backend}
size = "{mib}M"
share = "off"
{drives}"#
    ))
}

/// Returns the configuration of the drive `name`, and creates a link of that name to its `disk`, if it has one.
fn configure_drive(dir: &Path, name: &str, disk: Option<&Path>) -> io::Result<String> {
    let backing = match disk {
        Some(disk) => {
            symlink(disk, dir.join(name))?;
            format!("driver = \"{}\"\nfilename = \"{name}\"\nlocking = \"off\"", driver_for(disk)?)
        }
        None => "driver = \"null-co\"\nsize = \"0\"".to_owned(),
    };
    // With `cache.no-flush`, the guest's flushes are not passed on to the host. Durability comes from
    // captures.
    Ok(format!(
        r#"[drive "{name}"]
if = "none"
{backing}
discard = "unmap"
cache.no-flush = "on"
auto-read-only = "off"
"#
    ))
}

async fn send_state(dir: &Path, file: &Path) -> Result<(), Error> {
    let state = fs::read(file).cannot("read the device state")?;
    let dir = File::open(dir).cannot("open the VM's folder")?;
    let mut socket = Process::connect(dir, INCOMING).await?;
    socket.write_all(&state).await.cannot("send the device state")
}
