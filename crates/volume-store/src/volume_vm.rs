//! The VM in which a volume's files are read and changed.
//!
//! A guest may have written the volume's filesystem, and can have made it so as to attack whatever parses it. So that is
//! left to the kernel of another guest, which has no network, runs no command, and ends with its one request.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use envd_client::{Client, VolumeAnswer};
use envd_proto::volume::{Call, Drive, Operation};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, stream};
use node_store::Snapshot;
use node_tasks::Tasks;
use sandbox_model::Scope;
use serde::de::DeserializeOwned;
use snapshot_repo::Stack;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use vm_runtime::{
    AfterCapture, Agent, Capture, Launcher, MicroVm, Vm, VmSpec, VolumeToLoad, anonymous_identity,
    drive_of,
};

use crate::error::{Error, Result};

/// The most of these VMs that a node runs at a time.
const MAX_VMS: usize = 16;
/// How long a request waits for a permit.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a client may send or take nothing, while its VM keeps other requests waiting.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the guest may take over an operation, or over each part of a download.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

/// Starts the VMs that work on volumes' files.
pub struct VolumeVms {
    launcher: Arc<Launcher>,
    permits: Arc<Semaphore>,
    tasks: Tasks,
}

/// The right to run one of these VMs.
pub struct VmPermit {
    _permit: OwnedSemaphorePermit,
}

impl VolumeVms {
    /// The VMs are started by `launcher`.
    pub fn new(launcher: Arc<Launcher>, tasks: Tasks) -> Self {
        Self { launcher, permits: Arc::new(Semaphore::new(MAX_VMS)), tasks }
    }

    /// Waits until another VM may run. Fails if that takes too long.
    pub async fn acquire(&self) -> Result<VmPermit> {
        let acquired = timeout(QUEUE_TIMEOUT, Arc::clone(&self.permits).acquire_owned()).await;
        let permit = acquired.map_err(|_| Error::Busy)?.expect("the semaphore is never closed");
        Ok(VmPermit { _permit: permit })
    }

    /// Restores `template`, which must have this node's envd, with a copy of `content`.
    pub async fn start(
        &self,
        permit: VmPermit,
        template: Snapshot,
        content: Snapshot,
    ) -> Result<VolumeVm> {
        let launcher = Arc::clone(&self.launcher);
        let tasks = self.tasks.clone();
        // A client may hang up at any `await`, and a start that is cut off would leave its VM behind. On a task of its own
        // the start finishes, and the VM ends when nobody takes the result.
        let start = async move {
            let identity = anonymous_identity("volume");
            let token = identity.access_token.clone();
            let start_permit = launcher.permits().acquire().await;
            let mut vm =
                launcher.restore(start_permit, &template, VmSpec::offline(identity)).await?;
            let [id, name, path] = Default::default();
            match vm.load_volume(VolumeToLoad { id, name, path, read_only: false, content }).await {
                Ok(mount) => Ok(VolumeVm {
                    agent: vm.agent(&token, OPERATION_TIMEOUT),
                    drive: drive_of(&mount),
                    running: Some((vm, permit)),
                    tasks,
                }),
                Err(error) => {
                    vm.end().await;
                    Err(error.into())
                }
            }
        };
        self.tasks.run_to_end(start).await
    }
}

/// A VM with a copy of a volume. Dropping it ends the VM, and discards the copy.
pub struct VolumeVm {
    agent: Agent,
    drive: Drive,
    /// This is `None` only during `drop`.
    running: Option<(MicroVm, VmPermit)>,
    tasks: Tasks,
}

/// A file or an archive on its way out of a volume.
pub struct Download {
    /// The file's length, or about that of the archive.
    pub expected_length: Option<u64>,
    /// Its bytes. The stream ends with an error unless it has brought all of them.
    pub chunks: BoxStream<'static, io::Result<Bytes>>,
}

impl VolumeVm {
    /// Does an operation that takes no content, and whose answer is JSON.
    pub async fn operate<T: DeserializeOwned>(
        &self,
        path: &str,
        operation: Operation,
    ) -> Result<T> {
        self.operate_with(path, operation, stream::empty()).await
    }

    /// Does an operation whose answer is JSON, with the `content` that a client is sending.
    pub async fn operate_with<T: DeserializeOwned>(
        &self,
        path: &str,
        operation: Operation,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<T> {
        let (content, mut failure) = watch_upload(content);
        let operate = async {
            let (_envd, answer) = self.call(path, operation, content).await?;
            Ok(self.agent.watch(answer.parse()).await?)
        };
        operate.await.map_err(|error| match failure.try_recv() {
            Ok(cause) => Error::Invalid(format!("the upload broke off: {cause}")),
            Err(_) => error,
        })
    }

    /// Does an operation whose answer is a file or an archive. The VM ends with the download.
    pub async fn download(self, path: &str, operation: Operation) -> Result<Download> {
        let (envd, mut answer) = self.call(path, operation, stream::empty()).await?;
        let expected_length = answer.expected_length;
        // The task sends `None` after the last chunk.
        let (sender, receiver) = mpsc::channel(2);
        self.tasks.clone().spawn_until_closing(async move {
            let _envd = envd;
            while let Ok(chunk) = self.agent.watch(answer.next_chunk()).await {
                let is_last = chunk.is_none();
                if sender.send_timeout(chunk, CLIENT_TIMEOUT).await.is_err() || is_last {
                    break;
                }
            }
        });
        let chunks = stream::try_unfold(receiver, async |mut receiver| {
            let chunk = receiver.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?;
            Ok(chunk.map(|chunk| (chunk, receiver)))
        });
        Ok(Download { expected_length, chunks: chunks.boxed() })
    }

    /// Ends the VM, and returns its copy of the volume, with the snapshot that keeps that copy's layers.
    pub async fn finish(mut self) -> Result<(Stack, Snapshot)> {
        let tasks = self.tasks.clone();
        let capture = async move {
            let (vm, _) = self.running.as_mut().expect("only a drop takes it");
            let request = Capture {
                scope: Scope::Filesystem,
                is_flushed: true,
                afterwards: AfterCapture::StayFrozen,
                contents: vm.origin().guest.clone().into(),
            };
            let snapshot = vm.capture(request).await?;
            Ok((snapshot.volumes[0].stack.clone(), snapshot))
        };
        tasks.run_to_end(capture).await
    }

    /// The answer can be read for as long as the client is kept.
    async fn call(
        &self,
        path: &str,
        operation: Operation,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(Client, VolumeAnswer)> {
        let call = Call { drive: self.drive, path: path.to_owned(), operation };
        let mut envd = self.agent.connect().await?;
        let answer = envd.operate_on_volume(self.agent.control_key(), &call, content);
        match self.tasks.unless_closing(self.agent.watch(answer)).await? {
            Err(vm_runtime::Error::Envd(envd_client::Error::Refused { code, message })) => {
                Err(Error::Refused { code, message })
            }
            answer => Ok((envd, answer?)),
        }
    }
}

impl Drop for VolumeVm {
    fn drop(&mut self) {
        if let Some((vm, permit)) = self.running.take() {
            self.tasks.spawn(async move {
                vm.end().await;
                drop(permit);
            });
        }
    }
}

/// Makes `content` fail if its client falls silent. The receiver learns why it has failed, if it does.
fn watch_upload(
    content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> (impl Stream<Item = io::Result<Bytes>> + Send + 'static, oneshot::Receiver<String>) {
    let (report, failure) = oneshot::channel();
    let watched = stream::try_unfold((content.boxed(), report), async |(mut content, report)| {
        let silent = |_| io::Error::other(format!("nothing came for {CLIENT_TIMEOUT:?}"));
        let next = timeout(CLIENT_TIMEOUT, content.next()).await.map_err(silent);
        match next.and_then(Option::transpose) {
            Ok(chunk) => Ok(chunk.map(|chunk| (chunk, (content, report)))),
            Err(error) => {
                let _ = report.send(error.to_string());
                Err(error)
            }
        }
    });
    (watched, failure)
}
