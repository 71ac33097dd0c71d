//! A real VM in its slot, from its start to its end.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use envd_proto::control::Init;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use node_store::Snapshot;
use node_tasks::warn_if_failed;
use sandbox_model::{Cause, Placement};
use sandbox_net::Policy;
use snapshot_repo::{Manifest, Mount};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use vmm::{DiskRate, EngineInfo};

use crate::agent::Agent;
use crate::capture::{Capturer, Frozen, MemoryState, Unacknowledged};
use crate::disks::Disk;
use crate::error::{Error, Result};
use crate::interface::{AfterCapture, Capture, LingeringVm, Vm, VmHandle, VolumeToLoad};
use crate::linger::LingerPool;
use crate::link::Link;
use crate::slot::Slot;
use crate::storage::StorageProcess;
use crate::volumes::Phase;
use crate::working_set::Recording;

/// How long a VMM that is about to be killed has to freeze its guest.
const LAST_FREEZE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a frozen guest has to answer once it runs again. It answered a moment before it was frozen, so if it
/// now takes longer, starting another VM is quicker.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a pause waits to hear whether the guest has timers.
const JOBS_TIMEOUT: Duration = Duration::from_secs(2);

/// A VM that Firecracker or QEMU runs. [`Vm`] has its operations.
pub struct MicroVm {
    pub(crate) slot: Slot,
    pub(crate) link: Arc<Link>,
    pub(crate) engine_vm: Box<dyn vmm::Vm>,
    pub(crate) engine: EngineInfo,
    pub(crate) volume_drives: usize,
    pub(crate) disk_rate: DiskRate,
    pub(crate) origin: Snapshot,
    /// The layers that the next capture builds on.
    pub(crate) base: Manifest,
    /// Keeps the disk layers of `base` from being removed. It is the last acknowledged capture, or else what
    /// the VM started on.
    pub(crate) base_disk: Snapshot,
    /// Other snapshots whose layers the exports may read: those of volumes that were loaded since, and earlier values of
    /// `base_disk` if a rebase has failed or was cut short.
    pub(crate) exported_bases: Vec<Snapshot>,
    pub(crate) memory: MemoryState,
    /// The latest capture, until it is acknowledged.
    pub(crate) unacknowledged: Option<Unacknowledged>,
    /// Whether deep stacks of layers are merged. This is off while a container image is unpacked, so that
    /// each of the image's layers becomes one disk layer.
    pub(crate) merges_layers: bool,
    pub(crate) startup_failure: Option<String>,
    pub(crate) recording: Option<Recording>,
    pub(crate) storage: StorageProcess,
    /// Cancelled if the very process that exported this VM's disk and memory dies.
    pub(crate) storage_died: CancellationToken,
    pub(crate) capturer: Arc<Capturer>,
    pub(crate) linger_pool: Arc<LingerPool>,
}

impl MicroVm {
    /// Returns an agent that runs commands in the guest. Each call through it may take up to `timeout`.
    pub fn agent(&self, access_token: &str, timeout: Duration) -> Agent {
        Agent::new(Arc::clone(&self.link), access_token.to_owned(), timeout)
    }

    /// [`Vm::end`], for a VM that is not boxed.
    pub async fn end(self) {
        let tasks = self.capturer.tasks.clone();
        tasks.spawn(self.end_but_for_slot().await);
    }

    /// Kills the VMM, and returns the work of removing its slot.
    pub(crate) async fn end_but_for_slot(self) -> BoxFuture<'static, ()> {
        self.link.ended().cancel();
        warn_if_failed("end a VM", self.capturer.timings.step("end_vm", self.kill()).await);
        let Self {
            slot, engine_vm, origin, base_disk, exported_bases, recording, capturer, ..
        } = self;
        Box::pin(async move {
            drop(engine_vm);
            if let Some(recording) = recording {
                recording.released_slot().await;
            }
            capturer.timings.step("clear", capturer.slots.destroy(slot)).await;
            // The exports read these snapshots' files until now.
            drop((origin, base_disk, exported_bases));
        })
    }

    /// Lets a frozen guest run with this identity and policy, as a restore would.
    pub(crate) async fn activate(
        &mut self,
        identity: &Init,
        egress: Option<&Policy>,
    ) -> Result<()> {
        let vmm = self.link.vmm.clone();
        let activate = async {
            let firewall = self.capturer.slots.network.check_firewall();
            tokio::try_join!(firewall, self.slot.apply_policy(&identity.sandbox_id, egress))?;
            self.thaw().await?;
            self.link.initialize(identity).await
        };
        vmm.watch("reach the guest's agent", ANSWER_TIMEOUT, activate).await
    }

    async fn freeze(&mut self, request: &Capture) -> Result<Frozen> {
        let disks = Disk::all_of(&self.slot.dir, &self.base);
        let freeze =
            self.capturer.freeze(self.engine_vm.as_mut(), &disks, &mut self.memory, request);
        if request.afterwards != AfterCapture::Kill {
            return freeze.await;
        }
        match timeout(LAST_FREEZE_TIMEOUT, freeze).await {
            Ok(Err(Error::Engine(_))) | Err(_) => self.capturer.freeze_disks_alone(&disks).await,
            Ok(frozen) => frozen,
        }
    }
}

#[async_trait]
impl Vm for MicroVm {
    async fn capture(&mut self, mut request: Capture) -> Result<Snapshot> {
        request.contents.guest.envd_revision = self.link.envd_revision();
        // The precopier of a capture that was never acknowledged must be gone before another begins.
        self.unacknowledged = None;
        if self.merges_layers {
            self.capturer.compactor.wait_until_shallow(&self.base_disk).await;
        }
        let frozen = match self.freeze(&request).await {
            Err(error) if error.is_stall() => return Err(error),
            outcome => outcome,
        };
        // The guest is thawed even if the freeze failed half-way.
        let thaws = request.afterwards == AfterCapture::Thaw;
        if thaws {
            self.capturer.timings.step("thaw", self.engine_vm.thaw()).await?;
        }
        let store = async {
            self.capturer.store(&self.placement(), frozen?, &self.base, request.contents).await
        };
        let correct_clock = async {
            if thaws {
                self.link.correct_clock().await;
            }
        };
        let (stored, ()) = tokio::join!(store, correct_clock);
        let (snapshot, unacknowledged) = stored?;
        self.unacknowledged = Some(unacknowledged);
        Ok(snapshot)
    }

    async fn acknowledge(&mut self, snapshot: &Snapshot) {
        let capture = self.unacknowledged.take().filter(|capture| capture.snapshot == snapshot.id);
        let mut capture = capture.expect("only the latest capture is acknowledged");
        capture.settle(&mut self.memory);
        self.base.id = snapshot.id;
        self.base.disk.clone_from(&snapshot.disk);
        self.base.volumes.clone_from(&snapshot.volumes);
        if snapshot.has_memory() {
            self.base.memory.clone_from(&snapshot.memory);
            self.base.shared_memory_layers = snapshot.shared_memory_layers;
        }
        self.exported_bases.push(std::mem::replace(&mut self.base_disk, snapshot.clone()));
        if self.merges_layers {
            self.capturer.compactor.merge_in_background(snapshot);
        }
        let bytes_before = self.link.bytes_in_slot();
        let rebase =
            self.capturer.rebase(self.engine_vm.as_mut(), &self.slot.dir, snapshot, capture);
        let rebased = self.capturer.timings.step("settle", rebase).await;
        let captured = bytes_before.saturating_sub(self.link.bytes_in_slot());
        self.link.captured_bytes.fetch_add(captured, Ordering::Relaxed);
        // A failure only makes the next capture larger.
        warn_if_failed("tidy up after a capture", rebased.map(|()| self.exported_bases.clear()));
    }

    fn handle(&self) -> Arc<dyn VmHandle> {
        self.link.clone()
    }

    fn origin(&self) -> &Snapshot {
        &self.origin
    }

    fn volumes(&self) -> &[Mount] {
        &self.base.volumes
    }

    fn placement(&self) -> Placement {
        Placement {
            slot: self.slot.id.clone(),
            origin: self.origin.id,
            engine: self.engine.clone(),
            volume_drives: self.volume_drives,
        }
    }

    fn startup_failure(&self) -> Option<&str> {
        self.startup_failure.as_deref()
    }

    fn lost(&self) -> BoxFuture<'static, ()> {
        let vmm = self.link.vmm.clone();
        let storage_died = self.storage_died.clone();
        async move { _ = storage_died.run_until_cancelled(vmm.exited()).await }.boxed()
    }

    async fn cause_of_loss(&self) -> Cause {
        let fault = self.link.fault().await;
        // The storage process may have died, and taken the VM with it, before the node has noticed. So check
        // whether the VM's disk is still exported.
        let is_exported =
            self.storage.client.status().await.is_ok_and(|it| it.disks.contains(&self.slot.id));
        if !is_exported || !self.has_storage() {
            return Cause::storage_died();
        }
        Cause::of_exit(self.link.vmm.exit(), fault.map(|it| it.message))
    }

    fn has_storage(&self) -> bool {
        !self.storage_died.is_cancelled()
    }

    async fn flush(&self, timeout: Duration) -> Result<()> {
        let flush = async { Ok(self.link.envd().await?.flush(&self.link.control_key).await?) };
        self.capturer
            .timings
            .step("flush", self.link.vmm.watch("flush the guest's disk", timeout, flush))
            .await
    }

    async fn thaw(&mut self) -> Result<()> {
        Ok(self.engine_vm.thaw().await?)
    }

    async fn load_volume(&mut self, volume: VolumeToLoad) -> Result<Mount> {
        self.load_into_free_drive(volume).await
    }

    async fn mount_volume(&self, mount: &Mount) -> Result<()> {
        self.mount(mount, Phase::InUse).await
    }

    fn forget_volume(&mut self, mount: &Mount) {
        self.base.volumes.retain(|other| other.drive != mount.drive);
    }

    async fn set_egress(&self, policy: &Policy) -> Result<()> {
        self.slot.namespace.set_policy(policy).await?;
        self.link.install_authority().await;
        Ok(())
    }

    async fn kill(&self) -> Result<()> {
        self.capturer.slots.kill_vmm(&self.slot.id, &self.link.vmm).await
    }

    async fn may_linger(&self) -> bool {
        self.linger_pool.is_enabled()
            && matches!(timeout(JOBS_TIMEOUT, self.link.jobs()).await, Ok(Ok(jobs)) if jobs.has_no_timers)
    }

    async fn linger(self: Box<Self>) -> Option<Box<dyn LingeringVm>> {
        self.link.ended().cancel();
        // Until it wakes, nothing may pile up for the guest.
        if self.capturer.tasks.is_closing() || self.slot.namespace.hold().await.is_err() {
            Self::end(*self).await;
            return None;
        }
        Some(Arc::clone(&self.linger_pool).add(*self))
    }

    async fn leave(self: Box<Self>) {
        self.slot.namespace.stop_serving().await;
        // The next server may end the VM, and the connections that this one still carries must notice that.
        let vmm = self.link.vmm.clone();
        let ended = self.link.ended().clone();
        tokio::spawn(async move {
            vmm.exited().await;
            ended.cancel();
        });
    }

    async fn end(self: Box<Self>) {
        Self::end(*self).await;
    }
}
