//! Decides whether the node has room for one more running sandbox.
//!
//! A request gets a [`Reservation`] at once or is refused at once. So only the requests that will fit wait in
//! the queue for a [`StartPermit`]. The node's own short-lived VMs, such as a build's, need a permit but no
//! reservation.

mod disk_space;
mod reservations;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use node_tasks::Tasks;
use tokio::time::timeout;
use vm_runtime::{HostResources, StartPermit, StartPermits};
use vmm::Machine;

pub(crate) use self::disk_space::{DiskSpace, cache_leaves_free};
pub(crate) use self::reservations::{Reservation, Reservations};
use crate::claims::Claims;
use crate::config::{Capacity, Limit};
use crate::error::{Error, Result};
use crate::metrics::RefusalCounter;

pub(crate) struct Admission {
    pub(crate) capacity: Capacity,
    pub(crate) reservations: Reservations,
    pub(crate) permits: StartPermits,
    pub(crate) resources: HostResources,
    pub(crate) disk_space: DiskSpace,
    pub(crate) is_draining: AtomicBool,
    pub(crate) claims: Arc<dyn Claims>,
    pub(crate) refusals: RefusalCounter,
    pub(crate) tasks: Tasks,
}

/// All that a sandbox needs before its VM may start.
pub(crate) struct Admitted {
    pub(crate) reservation: Reservation,
    pub(crate) permit: StartPermit,
}

impl Admission {
    /// Reserves room for a sandbox, if the limits allow it and the host has memory and disk to spare.
    pub(crate) async fn admit(&self, machine: Machine) -> Result<Reservation> {
        let reservation = self.reserve(machine)?;
        self.check_host().await?;
        Ok(reservation)
    }

    /// Like [`admit`](Self::admit), but does not check the host's free memory and disk. Use it just after such a check.
    pub(crate) fn reserve(&self, machine: Machine) -> Result<Reservation> {
        self.check_not_draining()?;
        self.claims.check_renewable()?;
        // This machine can never fit, so the error is not `AtCapacity`, which would have the client retry for ever.
        if let Some(total) =
            self.capacity.max_total_memory.filter(|total| machine.memory_bytes() > *total)
        {
            return Err(Error::Invalid(format!(
                "{} MiB of memory are more than all of this node's {} (capacity.{})",
                machine.memory_mib,
                total >> 20,
                Limit::TotalMemory
            )));
        }
        self.reservations.try_reserve(machine, &self.capacity).map_err(|limit| self.refuse(limit))
    }

    /// Waits in the queue until the VM that `reservation` is for may start. Fails after `max_queue_time`, or if the
    /// host has run short of memory or disk meanwhile.
    pub(crate) async fn wait_for_start(&self, reservation: Reservation) -> Result<Admitted> {
        let permit = timeout(self.capacity.max_queue_time, self.permits.acquire()).await;
        let permit = permit.map_err(|_| self.refuse(Limit::Starts))?;
        // The sandboxes that were ahead in the queue have taken their memory by now.
        self.check_host().await?;
        Ok(Admitted { reservation, permit })
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    pub(crate) fn check_not_draining(&self) -> Result<()> {
        if self.is_draining() { Err(Error::Draining) } else { Ok(()) }
    }

    async fn check_host(&self) -> Result<()> {
        let resources = self.resources.clone();
        let measure = move || Result::<_>::Ok((resources.free_memory(), resources.free_disk()));
        let (free_memory, free_disk) = self.tasks.blocking(measure).await?;
        if free_memory < self.capacity.min_free_memory {
            return Err(self.refuse(Limit::FreeMemory));
        }
        if free_disk < self.capacity.min_free_disk {
            self.disk_space
                .free_up_or_refuse()
                .await
                .inspect_err(|_| self.refusals.count(Limit::FreeDisk))?;
        }
        Ok(())
    }

    fn refuse(&self, limit: Limit) -> Error {
        self.refusals.count(limit);
        Error::AtCapacity(limit)
    }
}
