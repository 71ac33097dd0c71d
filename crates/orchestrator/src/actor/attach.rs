//! Mounts a volume in a running sandbox.
//!
//! The volume is recorded before the guest is told to mount it. So whatever fails, the guest has no mount that the node does
//! not know of, and the same request again finishes the work. If the guest refuses the mount, its drive keeps the volume
//! until the VM ends, but no snapshot has it.

use sandbox_model::{Event, LogEntry, Record, Scope, VolumeMount, check_mount_paths};
use snapshot_repo::Mount;
use vm_runtime::{AfterCapture, Vm, VolumeToLoad};

use super::SandboxActor;
use crate::error::{Error, Result};
use crate::mounts::check_takes_volumes;

impl SandboxActor {
    pub(super) async fn attach(&mut self, mount: VolumeMount, volume: VolumeToLoad) -> Result<()> {
        // To its client, a sandbox that the node has paused by itself still runs.
        if self.record.sandbox.lifecycle.auto_paused.is_some() {
            self.apply(Event::Traffic).await?;
        }
        let recorded = self.head.volumes.iter().find(|copy| mount.matches(copy));
        if let Some(copy) = recorded.filter(|_| self.record.sandbox.volumes.contains(&mount)) {
            let copy = copy.clone();
            return Ok(self.running_vm()?.mount_volume(&copy).await?);
        }

        let copy = self.load_and_record(&mount, volume).await?;
        let mounted = self.running_vm()?.mount_volume(&copy).await;
        // After any other error, the guest may have mounted it, or may yet do so.
        if let Err(vm_runtime::Error::MountRefused { .. }) = mounted {
            self.running_vm()?.forget_volume(&copy);
            self.record_volumes(|volumes| volumes.retain(|other| *other != mount)).await?;
        }
        mounted?;
        let entry = LogEntry::lifecycle("volume attached").with("volume", &mount.name);
        self.log(entry.with("path", &mount.path)).await;
        Ok(())
    }

    async fn load_and_record(
        &mut self,
        mount: &VolumeMount,
        volume: VolumeToLoad,
    ) -> Result<Mount> {
        let present = &self.record.sandbox.volumes;
        check_mount_paths(present.iter().chain([mount]).map(|it| it.path.as_str()))?;
        let vm = self.running_vm()?;
        check_takes_volumes(vm.origin())?;
        let copy = vm.load_volume(volume).await?;
        if let Err(error) = self.record_volumes(|volumes| volumes.push(mount.clone())).await {
            self.running_vm()?.forget_volume(&copy);
            return Err(error);
        }
        Ok(copy)
    }

    /// The next server learns a VM's volumes from its head, so this takes a capture.
    async fn record_volumes(&mut self, change: impl FnOnce(&mut Vec<VolumeMount>)) -> Result<()> {
        let snapshot = self.capture_vm(Scope::Full, false, AfterCapture::Thaw).await?;
        let change = |record: &mut Record| change(&mut record.sandbox.volumes);
        self.make_head_with(snapshot, change).await?;
        self.show();
        Ok(())
    }

    fn running_vm(&mut self) -> Result<&mut Box<dyn Vm>> {
        let id = self.id();
        self.vm.as_mut().ok_or(Error::Paused(id))
    }
}
