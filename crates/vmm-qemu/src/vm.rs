//! One running QEMU. It keeps no record of changed pages, so each capture looks at all that the guest has written.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};
use vmm::{Capture, Context, DiskRate, Error, GuestMemory, PageHashes, Process, Region, Vm};

use crate::command::{JAIL, driver_for, volume_id};
use crate::qmp::Qmp;

pub(crate) const LIMIT: Duration = Duration::from_secs(60);
const STATE_FILE: &str = "device-state";

pub(crate) struct QemuVm {
    dir: PathBuf,
    process: Process,
    /// The QMP connection. It is opened at the first command, so that even a hung QEMU can be adopted.
    qmp: Option<Qmp>,
    pub(crate) spliced_memory: Option<Arc<GuestMemory>>,
}

impl QemuVm {
    pub(crate) fn new(dir: &Path, process: Process) -> Self {
        Self { dir: dir.to_owned(), process, qmp: None, spliced_memory: None }
    }

    pub(crate) async fn connect(&mut self) -> Result<(), Error> {
        self.connected().await.map(drop)
    }

    async fn connected(&mut self) -> Result<(&mut Qmp, &Process), Error> {
        let qmp = match self.qmp.take() {
            Some(qmp) => qmp,
            None => self.process.watch("connect to QEMU", LIMIT, Qmp::connect(&self.dir)).await?,
        };
        Ok((self.qmp.insert(qmp), &self.process))
    }

    pub(crate) async fn limit_disk(&mut self, id: &str, rate: DiskRate) -> Result<(), Error> {
        if rate == DiskRate::default() {
            return Ok(());
        }
        let [bps, iops] = [rate.bytes, rate.operations].map(|limit| limit.map_or(0, u64::from));
        let limits = json!({
            "id": id, "bps": bps, "iops": iops,
            "bps_rd": 0, "bps_wr": 0, "iops_rd": 0, "iops_wr": 0,
        });
        self.call("block_set_io_throttle", limits).await.map(drop)
    }

    /// Starts a new VM's vCPUs, and waits until they run. While a snapshot is still loading, `cont` returns
    /// at once and takes effect only afterwards.
    pub(crate) async fn run(&mut self) -> Result<(), Error> {
        self.thaw().await?;
        let (qmp, process) = self.connected().await?;
        process.watch("load the VM", LIMIT, qmp.resumed()).await
    }

    async fn call(&mut self, command: &str, arguments: Value) -> Result<Value, Error> {
        let action = format!("run {command} in QEMU");
        let (qmp, process) = self.connected().await?;
        process.watch(&action, LIMIT, qmp.call(command, arguments)).await
    }

    async fn save_devices(&mut self) -> Result<Vec<u8>, Error> {
        // Despite its name, this command needs no Xen. It is the only one that saves all state except memory.
        let arguments = json!({"filename": STATE_FILE, "live": false});
        if let Err(error) = self.call("xen-save-devices-state", arguments).await {
            // QEMU does not say why it could not write. Try a write of our own, to detect a cause such as a
            // full disk.
            let probe =
                tempfile::tempfile_in(&self.dir).and_then(|mut it| it.write_all(&[0; 1 << 16]));
            return probe.cannot("save the device state").and(Err(error));
        }
        let jail = File::open(self.dir.join(JAIL)).cannot("open QEMU's jail")?;
        vmm::read_device_state(jail, STATE_FILE).cannot("read the device state")
    }

    async fn find_memory(&mut self) -> Result<Arc<GuestMemory>, Error> {
        /// The first address above the ROMs that overlay low memory.
        const PROBE: u64 = 1 << 20;
        if let Some(memory) = &self.spliced_memory {
            return Ok(Arc::clone(memory));
        }
        let size =
            self.call("qom-get", json!({"path": "/objects/ram", "property": "size"})).await?;
        let question = json!({"command-line": format!("gpa2hva {PROBE:#x}")});
        let answer = self.call("human-monitor-command", question).await?;
        let address = answer.as_str().and_then(|text| text.trim().rsplit_once(" 0x"));
        let start =
            address.and_then(|(_, hex)| u64::from_str_radix(hex, 16).ok()?.checked_sub(PROBE));
        let (start, size) = start.zip(size.as_u64()).ok_or_else(|| Error::Refused {
            action: "find guest memory".into(),
            message: format!("QEMU answered {answer} and {size}"),
        })?;
        let regions = vec![Region { address: start, range: 0..size }];
        Ok(Arc::new(GuestMemory::new(self.process.clone(), regions)))
    }

    /// Has the drive `id` serve `file`, as a new block node with the name `node`.
    async fn put_in_drive(
        &mut self,
        id: &str,
        node: &str,
        driver: &str,
        file: &File,
    ) -> Result<(), Error> {
        let (qmp, process) = self.connected().await?;
        let filename = process.watch("give QEMU a disk", LIMIT, qmp.pass_file(file)).await?;
        let backing = json!({
            "driver": driver,
            "node-name": node,
            "filename": filename,
            "discard": "unmap",
            "cache": {"no-flush": true},
            "locking": "off",
        });
        self.call("blockdev-add", backing).await?;
        let device = format!("/machine/peripheral/{id}");
        self.call("qom-set", json!({"path": device, "property": "drive", "value": node})).await?;
        Ok(())
    }
}

#[async_trait]
impl Vm for QemuVm {
    fn process(&self) -> &Process {
        &self.process
    }

    async fn freeze(&mut self) -> Result<(), Error> {
        self.call("stop", json!({})).await.map(drop)
    }

    async fn thaw(&mut self) -> Result<(), Error> {
        self.call("cont", json!({})).await.map(drop)
    }

    async fn capture(&mut self, known: Arc<PageHashes>) -> Result<Capture, Error> {
        let device_state = self.save_devices().await?;
        let memory = self.find_memory().await?;
        let changes = tokio::task::spawn_blocking(move || memory.copy_changes(&known)).await;
        let changes = changes.map_err(io::Error::other).flatten();
        Ok(Capture::new(device_state, changes.cannot("copy the guest's changed pages")?))
    }

    async fn device_state(&mut self) -> Result<Vec<u8>, Error> {
        self.save_devices().await
    }

    async fn load_drive(
        &mut self,
        position: usize,
        disk: &Path,
        rate: DiskRate,
    ) -> Result<(), Error> {
        let action = format!("give QEMU {}", disk.display());
        let mut file = File::options().read(true).write(true).open(disk).cannot(&action)?;
        let size = file.seek(SeekFrom::End(0)).cannot(&action)?;
        let id = volume_id(position);

        // Only a resize makes QEMU tell the guest a drive's size, and a disk on FUSE cannot be resized. So the drive first
        // gets a blank file of the same size, which can.
        let blank =
            memfd_create("blank", MemfdFlags::CLOEXEC).map(File::from).map_err(io::Error::from);
        let blank = blank.and_then(|it| it.set_len(size).map(|()| it)).cannot(&action)?;
        let blank_node = format!("{id}-blank");
        self.put_in_drive(&id, &blank_node, "file", &blank).await?;
        self.call("block_resize", json!({"node-name": blank_node, "size": size})).await?;

        let driver = driver_for(disk).cannot(&action)?;
        self.put_in_drive(&id, &format!("{id}-loaded"), driver, &file).await?;
        self.limit_disk(&id, rate).await
    }

    fn spliced_memory(&self) -> Option<&Arc<GuestMemory>> {
        self.spliced_memory.as_ref()
    }

    fn acknowledge(&mut self) -> Result<(), Error> {
        Ok(())
    }
}
