//! Decides whether the node has room for one more running sandbox.
//!
//! A request takes a [`Seat`] at once or is refused at once, so only what will fit waits for a
//! [turn](crate::turn). The node's own short-lived VMs, such as a build's, take turns but no seats.

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::time::timeout;
use vmm::Machine;

use crate::config::Capacity;
use crate::error::{Error, Result};
use crate::node::Node;
use crate::turn::Turn;
use crate::{disk_space, room};

/// One of the limits in a node's [`Capacity`]. It displays as the name of its setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// [`Capacity::max_sandboxes`].
    Sandboxes,
    /// [`Capacity::max_total_memory`].
    TotalMemory,
    /// [`Capacity::min_free_memory`].
    FreeMemory,
    /// [`Capacity::min_free_disk`].
    FreeDisk,
    /// [`Capacity::max_concurrent_starts`].
    Starts,
}

impl Limit {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sandboxes => "max_sandboxes",
            Self::TotalMemory => "max_total_memory_mib",
            Self::FreeMemory => "min_free_memory_mib",
            Self::FreeDisk => "min_free_disk_mib",
            Self::Starts => "max_concurrent_starts",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Default)]
pub(crate) struct Seats(Arc<Mutex<Taken>>);

#[derive(Default)]
struct Taken {
    count: u32,
    memory: u64,
}

/// One sandbox's share of the node, from its admission to its VM's end.
pub(crate) struct Seat {
    seats: Seats,
    memory: u64,
}

impl Seats {
    fn taken(&self) -> MutexGuard<'_, Taken> {
        self.0.lock().expect("not poisoned")
    }

    /// How many are taken, and their memory.
    pub(crate) fn total(&self) -> (u32, u64) {
        let taken = self.taken();
        (taken.count, taken.memory)
    }

    fn reserve(&self, machine: Machine, capacity: &Capacity) -> Result<Seat, Limit> {
        let mut taken = self.taken();
        if capacity.max_sandboxes.is_some_and(|most| taken.count >= most) {
            return Err(Limit::Sandboxes);
        }
        if capacity
            .max_total_memory
            .is_some_and(|most| taken.memory + machine.memory_bytes() > most)
        {
            return Err(Limit::TotalMemory);
        }
        Ok(self.add(&mut taken, machine))
    }

    /// Takes a seat whatever the limits say, for a sandbox that runs already.
    pub(crate) fn occupy(&self, machine: Machine) -> Seat {
        self.add(&mut self.taken(), machine)
    }

    fn add(&self, taken: &mut Taken, machine: Machine) -> Seat {
        let memory = machine.memory_bytes();
        (taken.count, taken.memory) = (taken.count + 1, taken.memory + memory);
        Seat { seats: self.clone(), memory }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.seats.taken();
        (taken.count, taken.memory) = (taken.count - 1, taken.memory - self.memory);
    }
}

impl Node {
    pub(crate) async fn admit(self: &Arc<Self>, machine: Machine) -> Result<Seat> {
        self.check_not_draining()?;
        self.cluster().map_or(Ok(()), |cluster| cluster.check())?;
        let capacity = &self.config.capacity;
        // Whoever is told to wait for this would wait for ever.
        if let Some(total) =
            capacity.max_total_memory.filter(|total| machine.memory_bytes() > *total)
        {
            return Err(Error::Invalid(format!(
                "{} MiB of memory are more than all of this node's {} (capacity.{})",
                machine.memory_mib,
                total >> 20,
                Limit::TotalMemory
            )));
        }
        let seat = self.seats.reserve(machine, capacity).map_err(|limit| self.refusal(limit))?;
        self.check_room().await.map(|()| seat)
    }

    pub(crate) fn check_not_draining(&self) -> Result<()> {
        if self.is_draining.load(Ordering::Relaxed) { Err(Error::Draining) } else { Ok(()) }
    }

    /// Waits for leave to start the VM that `seat` is for.
    pub(crate) async fn turn_for(self: &Arc<Self>, seat: Seat) -> Result<Turn> {
        let turn = timeout(self.config.capacity.max_queue_time, self.next_turn()).await;
        let mut turn = turn.map_err(|_| self.refusal(Limit::Starts))?;
        // Those that were ahead in the queue have taken their share by now.
        self.check_room().await?;
        turn.seat = Some(seat);
        Ok(turn)
    }

    async fn check_room(self: &Arc<Self>) -> Result<()> {
        let capacity = &self.config.capacity;
        if room::free_memory(self) < capacity.min_free_memory {
            return Err(self.refusal(Limit::FreeMemory));
        }
        disk_space::check(self).await
    }

    fn refusal(&self, limit: Limit) -> Error {
        self.metrics.count_refusal(limit);
        Error::AtCapacity(limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seat_counts_against_both_limits_until_it_is_dropped() {
        let capacity = Capacity {
            max_sandboxes: Some(2),
            max_total_memory: Some(1 << 30),
            ..Capacity::default()
        };
        let seats = Seats::default();
        let reserve = |memory_mib| seats.reserve(Machine::new(1, memory_mib), &capacity);

        let large = reserve(768).unwrap();
        assert_eq!(reserve(512).err(), Some(Limit::TotalMemory));
        let _small = reserve(256).unwrap();
        assert_eq!(reserve(256).err(), Some(Limit::Sandboxes));
        drop(large);
        assert!(reserve(768).is_ok());
    }
}
