//! The host's access to one running guest: to its ports, to its envd and to its VMM's process.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use envd_client::Client;
use envd_proto::connect::Code;
use envd_proto::control::Init;
use envd_proto::net::ENVD_PORT;
use envd_proto::report::{Activity, Jobs, Report};
use futures_util::future::join_all;
use node_tasks::{lock, warn_if_failed};
use sandbox_model::{IoError, with_causes};
use sandbox_net::{Namespace, Notice};
use snapshot_repo::{Manifest, SnapshotId};
use storaged::Stalls;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use vmm::{CpuReading, Obstacle, Process};

use crate::disks::Disk;
use crate::error::{Error, Result};
use crate::guest_init;
use crate::interface::{StorageHealth, VmHandle};
use crate::slot::Slot;
use crate::storage::StorageProcess;
use crate::valve::Valve;

/// The connection on which envd was initialized is reused once, if it is needed within this time. An older
/// connection no longer shows that envd is alive.
const REUSE_WITHIN: Duration = Duration::from_secs(1);
const TRUST_TIMEOUT: Duration = Duration::from_secs(30);
const CLOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// The [`VmHandle`] of a real VM.
pub(crate) struct Link {
    pub(crate) vmm: Process,
    /// The secret with which the host proves itself to envd.
    pub(crate) control_key: String,
    pub(crate) slot: String,
    pub(crate) origin: SnapshotId,
    /// The revision of the guest's envd. It is taken to be 0 until the snapshot or envd has said otherwise.
    envd_revision: AtomicU32,
    slot_dir: PathBuf,
    /// When this server started the VM, or adopted it.
    since: SystemTime,
    /// How many bytes of the guest's writes have left the slot in captures.
    pub(crate) captured_bytes: AtomicU64,
    namespace: Arc<Namespace>,
    storage: StorageProcess,
    ended: CancellationToken,
    valve: Valve,
    /// The connection on which the guest was initialized, and when.
    reusable: Mutex<Option<(TcpStream, Instant)>>,
}

impl Link {
    pub(crate) fn new(
        slot: &Slot,
        vmm: Process,
        origin: &Manifest,
        storage: StorageProcess,
    ) -> Self {
        let ended = CancellationToken::new();
        Self {
            vmm,
            control_key: origin.guest.control_key.clone(),
            slot: slot.id.clone(),
            origin: origin.id,
            // A guest that boots is reached at its own address, since its workload cannot have run yet.
            envd_revision: AtomicU32::new(if origin.has_memory() {
                origin.guest.envd_revision
            } else {
                0
            }),
            slot_dir: slot.dir.clone(),
            since: SystemTime::now(),
            captured_bytes: AtomicU64::new(0),
            namespace: Arc::clone(&slot.namespace),
            storage,
            valve: Valve::new(ended.clone()),
            ended,
            reusable: Mutex::default(),
        }
    }

    /// A link to the same guest that has not ended, for a VM that runs again after its sandbox's pause.
    pub(crate) fn renewed(&self) -> Self {
        let ended = CancellationToken::new();
        Self {
            vmm: self.vmm.clone(),
            control_key: self.control_key.clone(),
            slot: self.slot.clone(),
            envd_revision: self.envd_revision().into(),
            slot_dir: self.slot_dir.clone(),
            since: SystemTime::now(),
            captured_bytes: 0.into(),
            namespace: Arc::clone(&self.namespace),
            storage: self.storage.clone(),
            valve: Valve::new(ended.clone()),
            ended,
            reusable: Mutex::default(),
            origin: self.origin,
        }
    }

    /// Waits for envd, and gives it an identity and the time.
    pub(crate) async fn initialize(&self, identity: &Init) -> Result<()> {
        let mut envd = self.envd().await?;
        let revision = guest_init::initialize(&mut envd, &self.control_key, identity).await?;
        let has_changed = self.envd_revision.swap(revision, Ordering::Relaxed) != revision;
        self.install_authority().await;
        if has_changed {
            // This connection is not on the control interface, so the workload could break a request on it.
            return Ok(());
        }
        self.keep_for_reuse(envd).await
    }

    /// Lets the sandbox's next request use this connection, and so not wait for a new one.
    pub(crate) async fn keep_for_reuse(&self, envd: Client) -> Result<()> {
        let stream = envd.into_stream().await?;
        *lock(&self.reusable) = Some((stream, Instant::now()));
        Ok(())
    }

    /// Has the guest trust the host's certificate authority, if its policy has rules. A workload can make that fail,
    /// which must not keep its sandbox from running. So a failure only goes to the sandbox's log.
    pub(crate) async fn install_authority(&self) {
        let Some(credentials) = self.namespace.credentials_in_use() else { return };
        let install = async {
            let envd = self.envd().await.map_err(|error| with_causes(&error))?;
            guest_init::install_authority(envd, &self.control_key, credentials).await
        };
        if let Err(why) = timeout(TRUST_TIMEOUT, install)
            .await
            .unwrap_or_else(|_| Err("its agent does not answer".into()))
        {
            self.namespace.report(format!(
                "the guest was not made to trust the certificates of its rules' hosts: {why}"
            ));
        }
    }

    /// The envd of release 0.1.0 cannot tell, and so counts as having no jobs but perhaps timers.
    pub(crate) async fn jobs(&self) -> Result<Jobs> {
        if self.envd_revision() == 0 {
            return Ok(Jobs::default());
        }
        Ok(self.envd().await?.jobs(&self.control_key).await?)
    }

    /// Returns why I/O last failed on the VM's disk or its memory, if it has.
    pub(crate) async fn fault(&self) -> Option<storaged::Fault> {
        self.storage.fault(&self.slot_dir, self.origin, self.since).await
    }

    /// The size of the files in the VM's slot, which is mostly that of its uncaptured writes.
    pub(crate) fn bytes_in_slot(&self) -> u64 {
        let folders = Disk::all_in(&self.slot_dir).into_iter().map(|disk| disk.folder);
        let files = folders.flat_map(std::fs::read_dir).flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    pub(crate) fn envd_revision(&self) -> u32 {
        self.envd_revision.load(Ordering::Relaxed)
    }

    /// For an adopted VM, whose envd gets no init.
    pub(crate) fn set_envd_revision(&self, revision: u32) {
        self.envd_revision.store(revision, Ordering::Relaxed);
    }

    /// Connects to envd, trying until it accepts. This sets no deadline, so the caller must.
    ///
    /// A booting guest drops or refuses connections, and TCP would wait a second before it tried again. So
    /// each attempt is given up sooner than that, with a growing timeout for the sake of a slow guest.
    pub(crate) async fn envd(&self) -> Result<Client> {
        let mut attempt_timeout = Duration::from_millis(200);
        loop {
            match timeout(attempt_timeout, self.open(ENVD_PORT)).await {
                Ok(Ok(stream)) => return Ok(Client::over(stream).await?),
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    sleep(Duration::from_millis(10)).await;
                }
                Ok(Err(error)) => return Err(envd_unreachable(error)),
                Err(_) => attempt_timeout = attempt_timeout.mul_f32(1.5),
            }
        }
    }

    async fn open(&self, port: u16) -> io::Result<TcpStream> {
        let reusable = if port == ENVD_PORT { lock(&self.reusable).take() } else { None };
        match reusable {
            Some((stream, answered_at)) if answered_at.elapsed() < REUSE_WITHIN => Ok(stream),
            _ if port == ENVD_PORT && self.envd_revision() > 0 => {
                self.namespace.connect_to_control_interface().await
            }
            _ => self.namespace.connect(port).await,
        }
    }

    async fn connect_directly(&self, port: u16) -> Result<TcpStream> {
        self.open(port).await.map_err(|source| match source.kind() {
            io::ErrorKind::ConnectionRefused => Error::PortClosed(port),
            _ => IoError::new(format!("connect to port {port}"), source).into(),
        })
    }

    /// Has envd connect to a port on the guest's loopback address, and relay.
    async fn tunnel(&self, port: u16) -> Result<TcpStream> {
        let envd = self.connect_directly(ENVD_PORT).await?;
        envd_client::tunnel(envd, &self.control_key, port).await.map_err(|error| match error {
            // `NotFound` comes from an envd that has no tunnels.
            envd_client::Error::Refused { code: Code::Unavailable | Code::NotFound, .. } => {
                Error::PortClosed(port)
            }
            other => other.into(),
        })
    }
}

#[async_trait]
impl VmHandle for Link {
    fn ended(&self) -> &CancellationToken {
        &self.ended
    }

    fn valve(&self) -> Valve {
        self.valve.clone()
    }

    async fn connect(&self, port: u16, or_loopback: bool) -> Result<TcpStream> {
        match self.connect_directly(port).await {
            Err(Error::PortClosed(_)) if or_loopback => self.tunnel(port).await,
            outcome => outcome,
        }
    }

    async fn report(&self, after: u64) -> Result<Report> {
        Ok(self.envd().await?.report(&self.control_key, after).await?)
    }

    async fn activity(&self) -> Result<Activity> {
        Ok(self.envd().await?.activity(&self.control_key).await?)
    }

    async fn pending_jobs(&self) -> Result<usize> {
        Ok(self.jobs().await?.pending)
    }

    async fn drop_caches(&self) -> Result<()> {
        Ok(self.envd().await?.reclaim(&self.control_key).await?)
    }

    async fn correct_clock(&self) {
        let correct =
            async { guest_init::set_clock(&mut self.envd().await?, &self.control_key).await };
        let outcome = timeout(CLOCK_TIMEOUT, correct).await.map_err(envd_unreachable).flatten();
        warn_if_failed("correct a guest's clock", outcome);
    }

    fn private_memory(&self) -> u64 {
        self.vmm.private_memory()
    }

    async fn has_outbound_connections(&self) -> bool {
        self.namespace.has_outbound_connections().await.unwrap_or(true)
    }

    async fn take_network_notices(&self) -> Vec<Notice> {
        self.namespace.take_notices().await
    }

    fn private_disk(&self) -> u64 {
        self.captured_bytes.load(Ordering::Relaxed) + self.bytes_in_slot()
    }

    fn obstacle(&self, last: &mut Option<CpuReading>) -> Option<Obstacle> {
        self.vmm.obstacle(last)
    }

    fn exports(&self) -> [String; 2] {
        [self.slot.clone(), self.origin.to_string()]
    }

    fn has_halted(&self) -> bool {
        self.vmm.has_halted()
    }

    async fn kill_vmm(&self) -> Result<()> {
        Ok(self.vmm.kill().await?)
    }

    async fn storage_health(&self) -> StorageHealth {
        let client = &self.storage.client;
        let memory = self.origin.to_string();
        let disks = Disk::all_in(&self.slot_dir);
        let of_disks = join_all(disks.iter().map(|disk| client.stalls(&disk.export)));
        let (fault, of_disks, of_memory) =
            tokio::join!(self.fault(), of_disks, client.stalls(&memory));
        let mut stalls = Stalls::default();
        stalls.read = of_memory.unwrap_or_default().read;
        for of_disk in of_disks.into_iter().flatten() {
            stalls.read |= of_disk.read;
            stalls.write |= of_disk.write;
            stalls.disk |= of_disk.disk;
        }
        StorageHealth { fault: fault.map(|it| it.message), stalls }
    }

    async fn last_output(&self) -> String {
        let vmm = self.vmm.clone();
        tokio::task::spawn_blocking(move || vmm.last_output()).await.unwrap_or_default()
    }
}

fn envd_unreachable(source: impl Into<io::Error>) -> Error {
    IoError::new("reach the guest's agent", source).into()
}
