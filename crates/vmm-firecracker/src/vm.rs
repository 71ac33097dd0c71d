//! One running Firecracker.
//!
//! Firecracker clears its record of dirty pages as it writes them out, and writes each diff on top of the
//! existing memory file. So that file is kept until a capture is acknowledged, and accumulates the pages of
//! any captures that were not.

use std::io;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hyper::Method;
use serde_json::{Value, json};
use vmm::{Capture, Context, DiskRate, Error, GuestMemory, PageHashes, Process, Vm};

use crate::api;
use crate::jail::{self, CAPTURED_MEMORY, CAPTURED_STATE, Jail};

/// The timeout for an API call. It is long enough to write out all the memory of a large guest.
pub(crate) const LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct FirecrackerVm {
    process: Process,
    pub(crate) jail: Jail,
    /// Whether Firecracker may have cleared dirty pages without writing them. If so, the next capture is a
    /// full one.
    lost_track: bool,
    pub(crate) spliced_memory: Option<Arc<GuestMemory>>,
}

impl FirecrackerVm {
    pub(crate) fn new(process: Process, jail: Jail) -> Self {
        // An adopted VM's jail may still hold captured memory. The capture that left it may have failed halfway.
        let lost_track = vmm::open_jailed(&jail, CAPTURED_MEMORY).is_ok();
        Self { process, jail, lost_track, spliced_memory: None }
    }

    pub(crate) async fn call(&self, method: Method, path: &str, body: Value) -> Result<(), Error> {
        let action = format!("{method} {path} on Firecracker");
        self.process.watch(&action, LIMIT, api::call(&self.jail, method, path, body)).await
    }

    fn read_capture(&self) -> io::Result<Capture> {
        let device_state = vmm::read_device_state(&self.jail, CAPTURED_STATE)?;
        Ok(Capture::new(device_state, vmm::open_jailed(&self.jail, CAPTURED_MEMORY)?))
    }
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

    async fn capture(&mut self, _: Arc<PageHashes>) -> Result<Capture, Error> {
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

    /// Firecracker has no request for this. But it writes the device state first, and opens the memory file before
    /// it clears its record of dirty pages. So a snapshot whose memory file cannot be opened does just this.
    async fn device_state(&mut self) -> Result<Vec<u8>, Error> {
        self.jail.remove_if_present(CAPTURED_STATE).cannot("remove Firecracker's snapshot")?;
        let request =
            json!({"snapshot_type": "Diff", "snapshot_path": CAPTURED_STATE, "mem_file_path": "/"});
        // This does not use `Process::watch`, which takes its time over a refusal in case the VMM is dying.
        let create = async {
            Ok::<_, Error>(api::call(&self.jail, Method::PUT, "/snapshot/create", request).await)
        };
        match self.process.watch("save the device state", LIMIT, create).await? {
            Err(Error::Refused { message, .. }) if message.contains("Is a directory") => {}
            outcome => outcome?,
        }
        vmm::read_device_state(&self.jail, CAPTURED_STATE).cannot("read Firecracker's snapshot")
    }

    async fn load_drive(
        &mut self,
        position: usize,
        disk: &Path,
        rate: DiskRate,
    ) -> Result<(), Error> {
        jail::replace_volume(&self.process, position, disk).await?;
        let name = jail::volume_name(position);
        let drive = json!({"drive_id": name, "path_on_host": name, "rate_limiter": limiter(rate)});
        self.call(Method::PATCH, &format!("/drives/{name}"), drive).await
    }

    fn spliced_memory(&self) -> Option<&Arc<GuestMemory>> {
        self.spliced_memory.as_ref()
    }

    fn acknowledge(&mut self) -> Result<(), Error> {
        self.jail.remove_if_present(CAPTURED_MEMORY).cannot("remove Firecracker's snapshot")
    }
}

/// Firecracker's rate limiter for `rate`. A token bucket of size zero means no limit.
pub(crate) fn limiter(rate: DiskRate) -> Value {
    let bucket =
        |size: Option<NonZeroU64>| json!({"size": size.map_or(0, u64::from), "refill_time": 1000});
    json!({"bandwidth": bucket(rate.bytes), "ops": bucket(rate.operations)})
}
