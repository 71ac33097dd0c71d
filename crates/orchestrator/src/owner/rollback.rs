//! From any state to that of a snapshot, as the same sandbox.
//!
//! The new VM starts beside the old one, which runs on until the record names the new. So if any of
//! it fails, the sandbox is as it was.

use std::sync::Arc;

use snapshot_repo::Name;

use super::Owner;
use crate::error::{Result, warn_if_failed};
use crate::instance::IfServiceFails;
use crate::lifecycle::Scope;
use crate::log::LogEntry;
use crate::sandbox::{Durable, Record};
use crate::store::Snapshot;
use crate::{boot, limits, lineage};

impl Owner {
    pub(super) async fn roll_back(&mut self, name: Name, target: Snapshot) -> Result<()> {
        let mut next = self.record.clone();
        next.stand_on(&target);
        next.durable = Some(Durable::now(target.id));
        next.anchor = next.durable.map(|durable| (name.clone(), durable));
        next.lineage = lineage::extended(&target.lineage, target.id);
        next.env_vars = target.guest.env_vars.clone().into_iter().chain(next.env_vars).collect();
        limits::check_variables(&next.env_vars)?;
        match self.instance {
            Some(_) => self.replace_vm(next, target).await?,
            None => self.replace_pause(next, target).await?,
        }
        self.note(LogEntry::lifecycle("rolled back").with("snapshot", name)).await;
        Ok(())
    }

    async fn replace_vm(&mut self, mut next: Record, target: Snapshot) -> Result<()> {
        let node = Arc::clone(&self.node);
        let origin = boot::fitted(&node, target.clone(), next.sandbox.machine, &next).await?;
        let mut turn = self.unless_killed(node.next_turn()).await?;
        turn.seat = Some(node.seats.occupy(origin.machine));
        let if_failed = IfServiceFails::for_copy_of(&target);
        // What the old guest has done stays in the log.
        let (new, _) = tokio::join!(self.start(turn, &origin, &next, if_failed), self.check_in());
        let new = new?;
        next.place(&new);
        if let Err(error) = self.update(|record| *record = next).await {
            new.end(&node).await;
            return Err(error);
        }
        let skipped = self.monitor.skip_past(
            &node,
            &self.record.sandbox.id,
            &new.slot.link,
            &origin.guest.control_key,
        );
        warn_if_failed("find the log's place", skipped.await);
        let old = self.instance.replace(new);
        self.head = origin;
        self.show();
        if let Some(old) = old {
            old.end(&node).await;
        }
        Ok(())
    }

    async fn replace_pause(&mut self, mut next: Record, target: Snapshot) -> Result<()> {
        self.node.engine_for(&target)?;
        next.sandbox.lifecycle.saved =
            if target.has_memory() { Scope::Full } else { Scope::Filesystem };
        next.rolled_back = true;
        let files = target.clone();
        self.node.blocking(move |node| node.store.sync_files(&files)).await?;
        self.update(|record| *record = next).await?;
        self.seat = self.seat.take().map(|_| self.node.seats.occupy(target.machine));
        self.head = target;
        self.show();
        Ok(())
    }
}
