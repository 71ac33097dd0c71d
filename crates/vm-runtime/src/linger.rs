//! Keeps the VMs of paused sandboxes frozen, while nobody needs their memory.
//!
//! Such a VM *lingers*. Its pause has stored a snapshot as always, and the VM has not run since. So waking it is
//! the same as restoring that snapshot, only nothing has to be started, and ending it loses nothing. No record
//! names a lingering VM, so the next server removes it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use node_store::Snapshot;
use node_tasks::{Tasks, Timings, lock, warn_if_failed};

use crate::host_resources::{HostResources, Reclaimable};
use crate::interface::{LingeringVm, Vm, VmSpec};
use crate::micro_vm::MicroVm;

/// VMs never linger with less unused memory than this, whatever the settings say.
const LEAST_UNUSED_MEMORY: u64 = 512 << 20;

/// The lingering VMs.
pub struct LingerPool {
    max: usize,
    /// VMs linger only while the host has this many bytes of [unused memory](HostResources::unused_memory).
    min_unused_memory: u64,
    /// The VM that was paused first is first.
    vms: Mutex<VecDeque<(MicroVm, Reclaimable)>>,
    resources: HostResources,
    tasks: Tasks,
    timings: Timings,
}

impl LingerPool {
    pub(crate) fn new(
        max: usize,
        min_unused_memory: u64,
        resources: HostResources,
        tasks: Tasks,
        timings: Timings,
    ) -> Self {
        let min_unused_memory = min_unused_memory.max(LEAST_UNUSED_MEMORY);
        Self { max, min_unused_memory, vms: Mutex::default(), resources, tasks, timings }
    }

    /// How many VMs linger.
    pub fn size(&self) -> usize {
        lock(&self.vms).len()
    }

    /// Ends the VMs that have lingered longest, until the host has enough unused memory and there are not too many.
    pub fn make_room(&self) {
        if self.size() == 0 {
            return;
        }
        let mut lacking = self.min_unused_memory.saturating_sub(self.resources.unused_memory());
        let mut vms = lock(&self.vms);
        while (lacking > 0 || vms.len() > self.max)
            && let Some((vm, memory)) = vms.pop_front()
        {
            lacking = lacking.saturating_sub(memory.bytes());
            self.discard(vm, memory);
        }
    }

    pub(crate) fn discard_all(&self) {
        lock(&self.vms).drain(..).for_each(|(vm, memory)| self.discard(vm, memory));
    }

    /// Ends the VM that has lingered longest, and waits until its slot is free. Returns whether there was one.
    pub(crate) async fn free_a_slot(&self) -> bool {
        let Some((vm, _)) = lock(&self.vms).pop_front() else { return false };
        let remove_slot = vm.end_but_for_slot().await;
        remove_slot.await;
        true
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.max > 0
    }

    pub(crate) fn add(self: Arc<Self>, vm: MicroVm) -> Box<dyn LingeringVm> {
        let slot = vm.slot.id.clone();
        vm.link.vmm.set_expendable(true);
        let memory = self.resources.count_as_reclaimable(vm.link.vmm.private_memory());
        lock(&self.vms).push_back((vm, memory));
        self.make_room();
        Box::new(Ticket { pool: self, slot })
    }

    fn take(&self, slot: &str) -> Option<(MicroVm, Reclaimable)> {
        let mut vms = lock(&self.vms);
        let position = vms.iter().position(|(vm, _)| vm.slot.id == slot)?;
        vms.remove(position)
    }

    fn discard(&self, vm: MicroVm, memory: Reclaimable) {
        self.tasks.spawn(async move {
            vm.end().await;
            drop(memory);
        });
    }
}

/// A paused sandbox's claim on its VM, which the pool may have ended meanwhile.
struct Ticket {
    pool: Arc<LingerPool>,
    slot: String,
}

#[async_trait]
impl LingeringVm for Ticket {
    fn is_kept(&self) -> bool {
        lock(&self.pool.vms).iter().any(|(vm, _)| vm.slot.id == self.slot)
    }

    async fn wake(self: Box<Self>, snapshot: &Snapshot, spec: &VmSpec) -> Option<Box<dyn Vm>> {
        let pool = &self.pool;
        let (mut vm, _) = pool.take(&self.slot)?;
        if vm.base.id == snapshot.id && vm.has_storage() && !vm.link.vmm.has_exited() {
            vm.link = Arc::new(vm.link.renewed());
            spec.starting.set(&(vm.link.clone() as _));
            match pool.timings.step("wake", vm.activate(&spec.identity, spec.egress.as_ref())).await
            {
                Ok(()) => {
                    vm.link.vmm.set_expendable(false);
                    return Some(Box::new(vm));
                }
                failed => warn_if_failed("wake a lingering VM", failed),
            }
        }
        vm.end().await;
        None
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((vm, memory)) = self.pool.take(&self.slot) {
            self.pool.discard(vm, memory);
        }
    }
}
