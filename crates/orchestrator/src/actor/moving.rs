//! Moves a sandbox to another node. Until the cluster's claim names that node as the owner, the sandbox is still here.

use node_tasks::warn_if_failed;
use sandbox_model::{AutoPause, Event, Record};

use super::{SandboxActor, save};
use crate::cluster::{NODES_TO_TRY, Need, Offer};
use crate::error::{Error, Result};
use crate::handle::{Departure, MoveReason};

impl SandboxActor {
    /// Renews this node's claim to own the sandbox. In a cluster, that gives `record` a new epoch (version). If another
    /// node has taken the sandbox meanwhile, this gives the sandbox up and fails.
    pub(super) async fn renew_claim(&mut self, record: &mut Record) -> Result<()> {
        let renewed = self.deps.claims.renew(record).await;
        if matches!(renewed, Err(Error::Moved(_))) {
            self.give_up().await?;
        }
        renewed
    }

    pub(super) async fn renew_lost_claim(&mut self) -> Result<()> {
        let mut record = self.record.clone();
        self.renew_claim(&mut record).await?;
        save(&self.deps, &record, false).await?;
        self.record = record;
        self.show();
        Ok(())
    }

    /// Deletes the sandbox from this node, and ends its VM. The sandbox lives on elsewhere, so it gets no ending.
    pub(super) async fn give_up(&mut self) -> Result<()> {
        self.deps.registry.note_moved_away(&self.handle.id);
        self.deps.records.delete_moved(&self.handle.id).await?;
        tracing::info!(was_running = self.vm.is_some(), "it is another node's now");
        self.depart(Departure::Moved).await;
        Ok(())
    }

    pub(super) async fn hand_over(&mut self, reason: MoveReason) -> Result<()> {
        let was_running = self.vm.is_some();
        if was_running && reason == MoveReason::Resume {
            return Err(Error::Running(self.id()));
        }
        let mut need = Need::to_run(&self.head, self.deps.transfers.layers_of(&self.head));
        if let Some(vm) = &self.vm {
            // Its pause will save its memory, whether or not its head has any.
            need.provenance.get_or_insert_with(|| vm.origin().provenance.clone());
        }
        let will_run =
            was_running || reason == MoveReason::Resume || self.record.sandbox.lifecycle.is_idle();
        if !will_run {
            need.machine = None;
        }
        // The other node is chosen first, so that a sandbox with nowhere to go is not paused in vain.
        let Some(first_choice) = self.deps.other_nodes.choose(&need, &[]).await? else {
            return Err(Error::ClusterUnavailable("no other node takes sandboxes".into()));
        };
        if was_running {
            self.pause_for_move().await?;
        }

        let offered = self.offer(first_choice, &need, was_running).await;
        if self.is_finished {
            return Ok(());
        }
        // An offer that seemed to fail may have been taken all the same.
        let is_taken = offered.is_ok()
            || matches!(self.deps.claims.confirm(&self.handle.id).await, Err(Error::Moved(_)));
        if is_taken {
            return self.give_up().await;
        }
        if was_running {
            warn_if_failed("run a sandbox that stays", self.apply(Event::AutoResume).await);
        }
        self.show();
        offered
    }

    /// To its client, a sandbox that is paused in this way still runs.
    async fn pause_for_move(&mut self) -> Result<()> {
        self.is_moving = true;
        let paused = self.apply(Event::AutoPause(AutoPause::Idle)).await;
        self.is_moving = false;
        paused.map(drop)
    }

    /// Commits the sandbox, and offers it to `node` and then to others, until one takes it.
    async fn offer(&mut self, mut node: String, need: &Need, runs_on: bool) -> Result<()> {
        loop {
            self.update(|record| record.is_offered = true).await?;
            self.deps.publisher.publish(&self.handle.id).await?;
            // A slow commit may itself have been an incident, which has to move with the sandbox.
            if self.record.sandbox.incidents == self.handle.incidents_so_far() {
                break;
            }
        }
        let revision = self.deps.claims.confirm(&self.handle.id).await?.revision;
        let offer =
            Offer { sandbox: self.id(), revision, needs_room: need.machine.is_some(), runs_on };
        let other_nodes = &self.deps.other_nodes;
        let mut tried = Vec::new();
        loop {
            let Err(refusal) = other_nodes.offer(&node, &offer).await else { return Ok(()) };
            tried.push(node);
            let next = if tried.len() < NODES_TO_TRY {
                other_nodes.choose(need, &tried).await?
            } else {
                None
            };
            node = next.ok_or(refusal)?;
        }
    }
}
