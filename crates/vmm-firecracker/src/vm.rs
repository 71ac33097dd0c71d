//! One running Firecracker.
//!
//! Firecracker forgets which pages are dirty as it writes them out, and lays each diff over the
//! file that it finds. So that file is kept until a capture is acknowledged, and gathers the pages
//! of any that were not.

use std::io;
use std::num::NonZeroU64;
use std::time::Duration;

use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};
use vmm::{Capture, Context, DiskRate, Error, GUEST_ARGUMENTS, Origin, Process, Spec, Vm};

use crate::api;
use crate::jail::{self, CAPTURED_MEMORY, CAPTURED_STATE, Jail};

/// Long enough to write out all the memory of a large guest.
const LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct FirecrackerVm {
    process: Process,
    jail: Jail,
    /// Whether Firecracker may have forgotten dirty pages without writing them.
    lost_track: bool,
}

impl FirecrackerVm {
    pub(crate) fn new(process: Process, jail: Jail) -> Self {
        // In an adopted jail, nobody knows how the capture that left this file ended.
        let lost_track = vmm::open_jailed(&jail, CAPTURED_MEMORY).is_ok();
        Self { process, jail, lost_track }
    }

    /// Dirty pages are tracked from the start, so that even the first capture is a diff. The
    /// setting is not saved in a snapshot.
    pub(crate) async fn start(&self, spec: &Spec) -> Result<(), Error> {
        match spec.origin {
            Origin::Boot { .. } => self.boot(spec).await,
            Origin::Snapshot { .. } => {
                let load = json!({
                    "snapshot_path": jail::STATE,
                    "mem_backend": {"backend_type": "File", "backend_path": jail::MEMORY},
                    "track_dirty_pages": true,
                    "resume_vm": true,
                });
                self.call(Method::PUT, "/snapshot/load", load).await?;
                // A snapshot brings along the limits of the node that made it.
                let disk = json!({"drive_id": "root", "rate_limiter": limiter(spec.disk_rate)});
                self.call(Method::PATCH, "/drives/root", disk).await
            }
        }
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
        // With `Unsafe` a guest's flush stops here: durability is what captures are for.
        let disk = json!({
            "drive_id": "root",
            "path_on_host": jail::DISK,
            "is_root_device": false,
            "is_read_only": false,
            "cache_type": "Unsafe",
            "rate_limiter": limiter(spec.disk_rate),
        });
        let network =
            json!({"iface_id": "eth0", "host_dev_name": spec.tap, "guest_mac": spec.mac_text()});
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
        for (path, body) in [
            ("/machine-config", machine),
            ("/boot-source", kernel),
            ("/drives/root", disk),
            ("/network-interfaces/eth0", network),
            ("/balloon", balloon),
            ("/actions", json!({"action_type": "InstanceStart"})),
        ] {
            self.call(Method::PUT, path, body).await?;
        }
        Ok(())
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<(), Error> {
        let action = format!("{method} {path} on Firecracker");
        self.process.watch(&action, LIMIT, api::call(&self.jail, method, path, body)).await
    }

    fn read_capture(&self) -> io::Result<Capture> {
        Ok(Capture {
            device_state: vmm::read_device_state(&self.jail, CAPTURED_STATE)?,
            memory: vmm::open_jailed(&self.jail, CAPTURED_MEMORY)?,
        })
    }
}

/// A bucket of size zero is no limit.
fn limiter(rate: DiskRate) -> Value {
    let bucket =
        |size: Option<NonZeroU64>| json!({"size": size.map_or(0, u64::from), "refill_time": 1000});
    json!({"bandwidth": bucket(rate.bytes), "ops": bucket(rate.operations)})
}

#[async_trait]
impl Vm for FirecrackerVm {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn freeze(&mut self) -> Result<(), Error> {
        self.call(Method::PATCH, "/vm", json!({"state": "Paused"})).await
    }

    async fn thaw(&mut self) -> Result<(), Error> {
        self.call(Method::PATCH, "/vm", json!({"state": "Resumed"})).await
    }

    async fn capture(&mut self) -> Result<Capture, Error> {
        let request = json!({
            "snapshot_type": if self.lost_track { "Full" } else { "Diff" },
            "snapshot_path": CAPTURED_STATE,
            "mem_file_path": CAPTURED_MEMORY,
        });
        self.lost_track = true;
        self.call(Method::PUT, "/snapshot/create", request).await?;
        self.lost_track = false;
        self.read_capture().cannot("read Firecracker's snapshot")
    }

    fn acknowledge(&mut self) -> Result<(), Error> {
        self.jail.remove_if_present(CAPTURED_MEMORY).cannot("remove Firecracker's snapshot")
    }
}
