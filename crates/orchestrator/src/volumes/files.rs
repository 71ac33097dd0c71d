//! Reads and changes a volume's files, each time in a VM of its own.

use std::io;

use bytes::Bytes;
use envd_proto::volume::{Entry, Operation};
use futures_util::{Stream, TryFutureExt};
use node_store::Snapshot;
use volume_store::{Download, Volume, VolumeVm};

use super::Volumes;
use crate::error::{Error, Result};

/// The longest path that Linux takes.
const MAX_PATH: usize = 4095;

impl Volumes {
    /// Does an operation that changes nothing, and whose answer is JSON.
    pub(crate) async fn inspect<T: serde::de::DeserializeOwned>(
        &self,
        text: &str,
        path: &str,
        operation: Operation,
    ) -> Result<T> {
        check_path(path)?;
        let vm = self.start_vm(self.present_content(text)).await?;
        Ok(vm.operate(path, operation).await?)
    }

    pub(crate) async fn download(
        &self,
        text: &str,
        path: &str,
        operation: Operation,
    ) -> Result<Download> {
        check_path(path)?;
        let vm = self.start_vm(self.present_content(text)).await?;
        Ok(vm.download(path, operation).await?)
    }

    /// Does an operation that changes a volume. If any part of it fails, the volume stays as it was.
    pub(crate) async fn change(
        &self,
        text: &str,
        path: &str,
        operation: Operation,
        upload: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<Entry> {
        check_path(path)?;
        let id = self.store.find(text).await?.id.clone();
        let _only_change = self.changing.lock(&id).await;
        let before = self.store.find(&id).await?;
        self.users.check_unused(&before).await?;
        let vm = self.start_vm(self.store.check_out(&before).err_into()).await?;
        let entry = vm.operate_with(path, operation, upload).await?;
        let (uploaded, _kept) = self.store.upload(self.finish(vm).await?).await?;
        loop {
            let found = self.store.find(&id).await?;
            if found.content == uploaded {
                return Ok(entry);
            }
            self.users.check_no_writer(&found).await?;
            if found.content != before.content {
                return Err(Error::VolumeChanged(found.name.clone()));
            }
            let switch = |volume: &mut Volume| {
                volume.content = uploaded.clone();
                volume.writer = None;
            };
            if self.store.change(&found, switch).await?.is_some() {
                return Ok(entry);
            }
        }
    }

    /// Getting the `content` may take a capture or a VM too, so that waits for the permit as well.
    pub(super) async fn start_vm(
        &self,
        content: impl Future<Output = Result<Snapshot>>,
    ) -> Result<VolumeVm> {
        let permit = self.vms.acquire().await?;
        let content = content.await?;
        let base = self.templates.base().get().await?;
        let base = base.ok_or_else(|| Error::Invalid("this node has no guest assets".into()))?;
        Ok(self.vms.start(permit, base, content).await?)
    }

    pub(super) async fn finish(&self, vm: VolumeVm) -> Result<Snapshot> {
        let (stack, _kept) = vm.finish().await?;
        Ok(self.store.content_of(stack).await?)
    }
}

fn check_path(path: &str) -> Result<()> {
    if path.len() > MAX_PATH || path.contains('\0') {
        return Err(Error::Invalid(format!(
            "a path can have at most {MAX_PATH} bytes, and no NUL"
        )));
    }
    Ok(())
}
