//! A runtime whose VMs are counters, and whose steps fail when a test says so.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use envd_proto::connect::Code;
use envd_proto::control::Init;
use envd_proto::report::{Activity, Report};
use futures_util::future::BoxFuture;
use node_store::{Snapshot, Snapshots};
use node_tasks::lock;
use overlaybd_lite::LayerId;
use sandbox_model::{Cause, Placement, Reason, Scope};
use sandbox_net::Policy;
use snapshot_repo::{Guest, Manifest, Mount, Provenance, SnapshotId};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use vm_runtime::{
    AfterCapture, Capture, Contents, Error, LingeringVm, Result, Runtime, StartPermit,
    StorageHealth, Valve, Vm, VmHandle, VmSpec, VolumeToLoad,
};
use vmm::{EngineInfo, Machine};

/// A step that a test can make fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Restore,
    /// A lingering VM is woken.
    Wake,
    /// The guest's agent is asked for its report.
    Report,
    Flush,
    Capture,
    /// A captured snapshot is made durable.
    SyncSnapshot,
}

#[derive(Clone)]
pub(super) struct ScriptedRuntime {
    provenance: Arc<Provenance>,
    snapshots: Snapshots,
    store_dir: PathBuf,
    script: Arc<Mutex<Script>>,
}

#[derive(Default)]
struct Script {
    failing: Option<Step>,
    /// Why a VM dies, if not by a crash of its VMM.
    cause_of_loss: Option<Reason>,
    /// Told when the restore that is to hang has begun.
    hanging_restore: Option<oneshot::Sender<()>>,
    /// The guests whose VMs have not been ended, by their sandboxes' ids.
    guests: HashMap<String, GuestState>,
    saved_counts: HashMap<SnapshotId, u32>,
    is_lingering_allowed: bool,
    /// The ids of the sandboxes that have a lingering VM. Those are not among `guests`.
    lingering: BTreeSet<String>,
}

struct GuestState {
    count: u32,
    /// The part of the count that the disk has.
    flushed_count: u32,
    is_frozen: bool,
}

impl ScriptedRuntime {
    pub(super) fn new(snapshots: Snapshots, store_dir: PathBuf) -> Self {
        let provenance =
            Arc::new(Provenance::of_this_host(EngineInfo::new("scripted", "1.0.0", false)));
        Self { provenance, snapshots, store_dir, script: Arc::default() }
    }

    pub(super) fn fail(&self, step: Step) {
        lock(&self.script).failing = Some(step);
    }

    pub(super) fn lose_vms_by(&self, reason: Reason) {
        lock(&self.script).cause_of_loss = Some(reason);
    }

    pub(super) fn let_vms_linger(&self) {
        lock(&self.script).is_lingering_allowed = true;
    }

    pub(super) fn lingering(&self) -> BTreeSet<String> {
        lock(&self.script).lingering.clone()
    }

    pub(super) fn heal(&self) {
        lock(&self.script).failing = None;
    }

    /// Makes the next restore wait until it is cancelled. The receiver is told when that restore has begun.
    pub(super) fn hang_next_restore(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.script).hanging_restore = Some(sender);
        receiver
    }

    /// Has a sandbox's guest count one up, and returns its new count.
    pub(super) fn count(&self, sandbox: &str) -> u32 {
        self.with_guest(sandbox, |guest| {
            assert!(!guest.is_frozen, "the guest was left frozen");
            guest.count += 1;
            guest.count
        })
    }

    /// Returns the ids of the sandboxes that have a VM, in order. Panics if any of those is frozen.
    pub(super) fn running(&self) -> Vec<String> {
        let script = lock(&self.script);
        assert!(script.guests.values().all(|guest| !guest.is_frozen), "a guest was left frozen");
        let mut ids = Vec::from_iter(script.guests.keys().cloned());
        ids.sort();
        ids
    }

    /// Adds a snapshot of a guest with this count. Its files are empty.
    pub(super) async fn add_snapshot(
        &self,
        count: u32,
        scope: Scope,
        guest: Guest,
    ) -> Result<Snapshot> {
        let mut manifest = Manifest::new(
            Machine::new(1, 128),
            1 << 20,
            guest,
            Provenance::clone(&self.provenance),
        );
        manifest.guest.assets = "scripted".into();
        manifest.disk.push(LayerId::random());
        if scope == Scope::Full {
            manifest.memory.push(LayerId::random());
        }
        for name in manifest.file_names() {
            fs::write(self.store_dir.join(name), "").unwrap();
        }
        lock(&self.script).saved_counts.insert(manifest.id, count);
        let snapshot = self.snapshots.add(manifest).await?;
        if self.take_step(Step::SyncSnapshot).is_err() {
            fs::remove_file(self.store_dir.join(snapshot.disk[0].file_name())).unwrap();
        }
        Ok(snapshot)
    }

    fn run_guest(&self, sandbox: String, count: u32, origin: &Snapshot) -> Box<dyn Vm> {
        let guest = GuestState { count, flushed_count: count, is_frozen: false };
        let earlier = lock(&self.script).guests.insert(sandbox.clone(), guest);
        assert!(earlier.is_none(), "one sandbox has two VMs");
        let ended = CancellationToken::new();
        let handle = Arc::new(ScriptedHandle {
            runtime: self.clone(),
            valve: Valve::new(ended.clone()),
            ended,
        });
        Box::new(ScriptedVm { runtime: self.clone(), sandbox, origin: origin.clone(), handle })
    }

    fn take_step(&self, step: Step) -> Result<()> {
        if lock(&self.script).failing == Some(step) {
            return Err(Error::CommandFailed(format!("the script fails {step:?}")));
        }
        Ok(())
    }

    fn with_guest<T>(&self, sandbox: &str, act: impl FnOnce(&mut GuestState) -> T) -> T {
        act(lock(&self.script).guests.get_mut(sandbox).expect("the sandbox has a VM"))
    }
}

#[async_trait]
impl Runtime for ScriptedRuntime {
    fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    fn check_restorable(&self, _: &Manifest) -> Result<()> {
        Ok(())
    }

    async fn restore(
        &self,
        _: StartPermit,
        snapshot: &Snapshot,
        spec: VmSpec,
    ) -> Result<Box<dyn Vm>> {
        self.take_step(Step::Restore)?;
        let hanging_restore = lock(&self.script).hanging_restore.take();
        if let Some(has_begun) = hanging_restore {
            has_begun.send(()).unwrap();
            spec.cancelled.cancelled().await;
            return Err(Error::Cancelled);
        }
        let script = lock(&self.script);
        // A snapshot that was made to boot another's disk is new to the script.
        let known = [Some(snapshot.id), snapshot.parent].into_iter().flatten();
        let count = known.filter_map(|id| script.saved_counts.get(&id)).copied().next().unwrap();
        drop(script);
        Ok(self.run_guest(spec.identity.sandbox_id, count, snapshot))
    }

    async fn flush_snapshot(&self, source: &Snapshot, _: Init) -> Result<Snapshot> {
        Ok(source.clone())
    }

    async fn remove_remains(&self, _: &Placement) {
        unreachable!("no test starts with a dead VM");
    }

    async fn salvage_disk(
        &self,
        vm: &Placement,
        _: &Snapshot,
        contents: Contents,
    ) -> Result<Snapshot> {
        let count = self.with_guest(&vm.slot, |guest| guest.flushed_count);
        self.add_snapshot(count, Scope::Filesystem, contents.guest).await
    }
}

struct ScriptedVm {
    runtime: ScriptedRuntime,
    sandbox: String,
    origin: Snapshot,
    handle: Arc<ScriptedHandle>,
}

impl ScriptedVm {
    fn with_guest<T>(&self, act: impl FnOnce(&mut GuestState) -> T) -> T {
        self.runtime.with_guest(&self.sandbox, act)
    }
}

#[async_trait]
impl Vm for ScriptedVm {
    fn handle(&self) -> Arc<dyn VmHandle> {
        self.handle.clone()
    }

    fn origin(&self) -> &Snapshot {
        &self.origin
    }

    fn volumes(&self) -> &[Mount] {
        &self.origin.volumes
    }

    fn placement(&self) -> Placement {
        Placement {
            slot: self.sandbox.clone(),
            origin: self.origin.id,
            engine: self.runtime.provenance.engine.clone(),
            volume_drives: 0,
        }
    }

    fn startup_failure(&self) -> Option<&str> {
        None
    }

    fn lost(&self) -> BoxFuture<'static, ()> {
        Box::pin(self.handle.ended.clone().cancelled_owned())
    }

    async fn cause_of_loss(&self) -> Cause {
        lock(&self.runtime.script).cause_of_loss.unwrap_or(Reason::VmmCrash).into()
    }

    fn has_storage(&self) -> bool {
        true
    }

    async fn flush(&self, _: Duration) -> Result<()> {
        self.runtime.take_step(Step::Flush)?;
        self.with_guest(|guest| guest.flushed_count = guest.count);
        Ok(())
    }

    async fn capture(&mut self, request: Capture) -> Result<Snapshot> {
        // As the trait allows, a capture that fails leaves the guest frozen.
        let count = self.with_guest(|guest| {
            guest.is_frozen = request.afterwards != AfterCapture::Thaw;
            if request.scope == Scope::Full { guest.count } else { guest.flushed_count }
        });
        self.runtime.take_step(Step::Capture)?;
        self.runtime.add_snapshot(count, request.scope, request.contents.guest).await
    }

    async fn acknowledge(&mut self, _: &Snapshot) {}

    async fn thaw(&mut self) -> Result<()> {
        self.with_guest(|guest| guest.is_frozen = false);
        Ok(())
    }

    async fn load_volume(&mut self, _: VolumeToLoad) -> Result<Mount> {
        Err(Error::NoFreeDrive)
    }

    async fn mount_volume(&self, _: &Mount) -> Result<()> {
        unreachable!("no volume can be loaded")
    }

    fn forget_volume(&mut self, _: &Mount) {}

    async fn set_egress(&self, _: &Policy) -> Result<()> {
        Ok(())
    }

    async fn kill(&self) -> Result<()> {
        self.handle.kill_vmm().await
    }

    async fn may_linger(&self) -> bool {
        lock(&self.runtime.script).is_lingering_allowed
    }

    async fn linger(self: Box<Self>) -> Option<Box<dyn LingeringVm>> {
        assert!(lock(&self.runtime.script).lingering.insert(self.sandbox.clone()));
        let count = self.with_guest(|guest| guest.count);
        let lingering = ScriptedLingeringVm {
            runtime: self.runtime.clone(),
            sandbox: self.sandbox.clone(),
            count,
        };
        self.end().await;
        Some(Box::new(lingering))
    }

    async fn leave(self: Box<Self>) {}

    async fn end(self: Box<Self>) {
        self.handle.ended.cancel();
        lock(&self.runtime.script).guests.remove(&self.sandbox);
    }
}

struct ScriptedLingeringVm {
    runtime: ScriptedRuntime,
    sandbox: String,
    count: u32,
}

#[async_trait]
impl LingeringVm for ScriptedLingeringVm {
    fn is_kept(&self) -> bool {
        true
    }

    async fn wake(self: Box<Self>, snapshot: &Snapshot, _: &VmSpec) -> Option<Box<dyn Vm>> {
        self.runtime.take_step(Step::Wake).ok()?;
        Some(self.runtime.run_guest(self.sandbox.clone(), self.count, snapshot))
    }
}

impl Drop for ScriptedLingeringVm {
    fn drop(&mut self) {
        lock(&self.runtime.script).lingering.remove(&self.sandbox);
    }
}

struct ScriptedHandle {
    runtime: ScriptedRuntime,
    ended: CancellationToken,
    valve: Valve,
}

#[async_trait]
impl VmHandle for ScriptedHandle {
    fn ended(&self) -> &CancellationToken {
        &self.ended
    }

    fn valve(&self) -> Valve {
        self.valve.clone()
    }

    async fn connect(&self, port: u16, _: bool) -> Result<TcpStream> {
        Err(Error::PortClosed(port))
    }

    async fn report(&self, _: u64) -> Result<Report> {
        // An agent that refuses is no healthier than one that is silent.
        let refusal = envd_client::Error::from(Code::Internal.because("the script refuses"));
        self.runtime.take_step(Step::Report).map_err(|_| refusal)?;
        Ok(Report::default())
    }

    async fn activity(&self) -> Result<Activity> {
        Ok(Activity::default())
    }

    async fn drop_caches(&self) -> Result<()> {
        Ok(())
    }

    async fn correct_clock(&self) {}

    fn private_memory(&self) -> u64 {
        0
    }

    async fn pending_jobs(&self) -> Result<usize> {
        Ok(0)
    }

    async fn has_outbound_connections(&self) -> bool {
        false
    }

    async fn take_network_notices(&self) -> Vec<sandbox_net::Notice> {
        std::future::pending().await
    }

    fn private_disk(&self) -> u64 {
        0
    }

    fn obstacle(&self, _: &mut Option<vmm::CpuReading>) -> Option<vmm::Obstacle> {
        None
    }

    fn exports(&self) -> [String; 2] {
        Default::default()
    }

    fn has_halted(&self) -> bool {
        false
    }

    async fn kill_vmm(&self) -> Result<()> {
        self.ended.cancel();
        Ok(())
    }

    async fn storage_health(&self) -> StorageHealth {
        StorageHealth::default()
    }

    async fn last_output(&self) -> String {
        String::new()
    }
}
