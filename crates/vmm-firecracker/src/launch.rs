//! A Firecracker that waits in an empty jail to be given its VM.
//!
//! Dirty pages are tracked from the start, so that even the first capture is a diff. That setting is not
//! saved in a snapshot, so each restore asks for it again.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};
use vmm::{DiskRate, Error, GUEST_ARGUMENTS, Origin, Process, Spec, Splice, Vm, Vmm, VmmSpec};

use crate::jail;
use crate::vm::{FirecrackerVm, LIMIT, limiter};

const ROOT_DRIVE: &str = "root";

pub(crate) struct WaitingVmm {
    pub(crate) vmm_spec: VmmSpec,
    pub(crate) cpu_template: Option<Value>,
    pub(crate) vm: FirecrackerVm,
}

impl WaitingVmm {
    async fn run(&mut self, spec: &Spec) -> Result<(), Error> {
        let populate = async {
            // Once Firecracker listens on its API socket, the jailer has finished setting up the jail.
            Process::connect(&self.vm.jail, jail::SOCKET).await?;
            jail::populate(self.process(), spec, self.vmm_spec.uid).await
        };
        self.process().watch("start Firecracker", LIMIT, populate).await?;
        match spec.origin {
            Origin::Boot { .. } => self.boot(spec).await,
            Origin::Snapshot { .. } => self.restore(spec).await,
        }
    }

    async fn restore(&mut self, spec: &Spec) -> Result<(), Error> {
        let load = json!({
            "snapshot_path": jail::STATE,
            "mem_backend": {"backend_type": "File", "backend_path": jail::MEMORY},
            "track_dirty_pages": true,
            "resume_vm": true,
        });
        let load = self.vm.call(Method::PUT, "/snapshot/load", load);
        if let Origin::Snapshot { memory, layout: Some(layout), .. } = &spec.origin {
            let name_in_jail = |position, file: &Path| {
                if file == memory { jail::MEMORY.into() } else { jail::source_name(position) }
            };
            let splice = Splice::attach(self.vm.process(), memory, layout, name_in_jail).await?;
            self.vm.spliced_memory = Some(Arc::new(splice.during(load).await?));
        } else {
            load.await?;
        }
        // A snapshot contains the rate limits of the node that made it, so replace them with this VM's.
        let loaded = spec.volume_drives.iter().enumerate().filter(|(_, disk)| disk.is_some());
        let volumes = loaded.map(|(position, _)| jail::volume_name(position));
        for id in [ROOT_DRIVE.to_owned()].into_iter().chain(volumes) {
            let drive = json!({"drive_id": id, "rate_limiter": limiter(spec.disk_rate)});
            self.vm.call(Method::PATCH, &format!("/drives/{id}"), drive).await?;
        }
        Ok(())
    }

    async fn add_drive(&self, id: &str, file: &str, rate: DiskRate) -> Result<(), Error> {
        // With `Unsafe`, the guest's flushes are not passed on to the host. Durability comes from captures
        // instead.
        let drive = json!({
            "drive_id": id,
            "path_on_host": file,
            "is_root_device": false,
            "is_read_only": false,
            "cache_type": "Unsafe",
            "rate_limiter": limiter(rate),
        });
        self.vm.call(Method::PUT, &format!("/drives/{id}"), drive).await
    }

    async fn boot(&self, spec: &Spec) -> Result<(), Error> {
        let machine = json!({
            "vcpu_count": spec.machine.cpus,
            "mem_size_mib": spec.machine.memory_mib,
            "track_dirty_pages": true,
        });
        let kernel = json!({
            "kernel_image_path": jail::KERNEL,
            "initrd_path": jail::INITRAMFS,
            "boot_args": format!("{GUEST_ARGUMENTS} reboot=k"),
        });
        let tap = &self.vmm_spec.tap;
        let mac = self.vmm_spec.mac_text();
        let network = json!({"iface_id": "eth0", "host_dev_name": tap, "guest_mac": mac});
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
        for (path, body) in [
            ("/machine-config", machine),
            ("/boot-source", kernel),
            ("/network-interfaces/eth0", network),
            ("/balloon", balloon),
        ] {
            self.vm.call(Method::PUT, path, body).await?;
        }
        // The guest names its disks in this order.
        self.add_drive(ROOT_DRIVE, jail::DISK, spec.disk_rate).await?;
        for name in (0..spec.volume_drives.len()).map(jail::volume_name) {
            self.add_drive(&name, &name, spec.disk_rate).await?;
        }
        if let Some(template) = &self.cpu_template {
            self.vm.call(Method::PUT, "/cpu-config", template.clone()).await?;
        }
        self.vm.call(Method::PUT, "/actions", json!({"action_type": "InstanceStart"})).await
    }
}

#[async_trait]
impl Vmm for WaitingVmm {
    fn process(&self) -> &Process {
        self.vm.process()
    }

    async fn start(mut self: Box<Self>, spec: Spec) -> Result<Box<dyn Vm>, Error> {
        match self.run(&spec).await {
            Ok(()) => Ok(Box::new(self.vm)),
            Err(error) => self.process().kill().await.and(Err(error)),
        }
    }
}
