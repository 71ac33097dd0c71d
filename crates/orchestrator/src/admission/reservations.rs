//! Counts how much of the node is promised to sandboxes.

use std::sync::{Arc, Mutex};

use node_tasks::lock;
use vmm::Machine;

use crate::config::{Capacity, Limit};

#[derive(Clone, Copy, Default)]
pub(crate) struct Reserved {
    pub(crate) sandboxes: u32,
    /// In bytes.
    pub(crate) memory: u64,
}

#[derive(Default)]
pub(crate) struct Reservations(Arc<Mutex<Reserved>>);

/// One sandbox's share of the node. Dropping it frees that share.
pub(crate) struct Reservation {
    total: Arc<Mutex<Reserved>>,
    memory: u64,
}

impl Reservations {
    pub(crate) fn total(&self) -> Reserved {
        *lock(&self.0)
    }

    /// Fails with the limit that one more `machine` would exceed.
    pub(super) fn try_reserve(
        &self,
        machine: Machine,
        capacity: &Capacity,
    ) -> Result<Reservation, Limit> {
        let mut total = lock(&self.0);
        if capacity.max_sandboxes.is_some_and(|most| total.sandboxes >= most) {
            return Err(Limit::Sandboxes);
        }
        if capacity
            .max_total_memory
            .is_some_and(|most| total.memory + machine.memory_bytes() > most)
        {
            return Err(Limit::TotalMemory);
        }
        Ok(self.add(&mut total, machine))
    }

    /// Reserves room even if that exceeds the limits. This is for a sandbox that was admitted before.
    pub(crate) fn force(&self, machine: Machine) -> Reservation {
        self.add(&mut lock(&self.0), machine)
    }

    fn add(&self, total: &mut Reserved, machine: Machine) -> Reservation {
        total.sandboxes += 1;
        total.memory += machine.memory_bytes();
        Reservation { total: Arc::clone(&self.0), memory: machine.memory_bytes() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut total = lock(&self.total);
        total.sandboxes -= 1;
        total.memory -= self.memory;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_counts_against_both_limits_until_it_is_dropped() {
        let capacity = Capacity {
            max_sandboxes: Some(2),
            max_total_memory: Some(1 << 30),
            ..Capacity::default()
        };
        let reservations = Reservations::default();
        let reserve = |memory_mib| reservations.try_reserve(Machine::new(1, memory_mib), &capacity);

        let large = reserve(768).unwrap();
        assert_eq!(reserve(512).err(), Some(Limit::TotalMemory));
        let _small = reserve(256).unwrap();
        assert_eq!(reserve(256).err(), Some(Limit::Sandboxes));
        drop(large);
        assert!(reserve(768).is_ok());
    }
}
