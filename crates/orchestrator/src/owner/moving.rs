//! From this node to another. Until that one has the claim, the sandbox is still here, as it was.

use super::{Owner, save};
use crate::cluster::{Need, Offer, TRIES, claims};
use crate::error::{Error, Result, warn_if_failed};
use crate::handle::Move;
use crate::lifecycle::{Event, Rest};
use crate::log::{Incident, LogEntry};
use crate::publish;
use crate::sandbox::Record;

impl Owner {
    /// Gives `record` a new epoch, or else gives up the sandbox if that is another node's by now.
    pub(super) async fn fence(&mut self, record: &mut Record) -> Result<()> {
        let renewed = claims::renew(&self.node, record).await;
        if matches!(renewed, Err(Error::Moved(_))) {
            self.give_up().await?;
        }
        renewed
    }

    /// Claims a sandbox that the cluster does not know.
    pub(super) async fn reclaim(&mut self) -> Result<()> {
        let mut record = self.record.clone();
        self.fence(&mut record).await?;
        save(&self.node, &record, false).await?;
        self.record = record;
        self.show();
        Ok(())
    }

    /// Forgets the sandbox and ends its VM. It has not ended, so there is no ending.
    pub(super) async fn give_up(&mut self) -> Result<()> {
        let id = self.record.sandbox.id.clone();
        self.node.note_departure(&id);
        self.node.blocking(move |node| node.store.disown(&id)).await?;
        tracing::info!(was_running = self.instance.is_some(), "it is another node's now");
        self.leave().await;
        Ok(())
    }

    pub(super) async fn hand_over(&mut self, why: Move) -> Result<()> {
        let (node, was_running) = (self.node.clone(), self.instance.is_some());
        if was_running && why == Move::Resume {
            return Err(Error::Running(self.record.sandbox.id.clone()));
        }
        let mut need = Need::of(&node, &self.head);
        let needs_room =
            was_running || why == Move::Resume || self.record.sandbox.lifecycle.is_idle();
        need.machine = need.machine.filter(|_| needs_room);
        let nowhere = || Error::ClusterUnavailable("no other node takes sandboxes".into());
        let first = node.in_cluster()?.place(&need, &[]).await?.ok_or_else(nowhere)?;
        if was_running {
            self.is_moving = true;
            let paused = self.apply(Event::Rest(Rest::Idle)).await;
            self.is_moving = false;
            paused?;
            if why == Move::ForcedDrain {
                self.note(LogEntry::incident(Incident::Drain, "its open requests were broken"))
                    .await;
            }
        }
        let offered = self.offer(first, &need, was_running).await;
        // An offer that seemed to fail may have been taken.
        if !self.ended
            && matches!(claims::confirm(&node, &self.record.sandbox.id).await, Err(Error::Moved(_)))
        {
            self.give_up().await?;
        }
        if self.ended {
            return Ok(());
        }
        if offered.is_ok() {
            return self.give_up().await;
        }
        if was_running {
            warn_if_failed("run a sandbox that stays", self.apply(Event::Rouse).await);
        }
        self.show();
        offered
    }

    async fn offer(&mut self, mut to: String, need: &Need, runs_on: bool) -> Result<()> {
        let (node, sandbox) = (self.node.clone(), self.record.sandbox.id.clone());
        self.update(|record| record.is_offered = true).await?;
        publish::publish(&node, &sandbox).await?;
        let (cluster, mut tried) = (node.in_cluster()?, Vec::new());
        let revision = claims::confirm(&node, &sandbox).await?.revision;
        let offer = Offer { sandbox, revision, needs_room: need.machine.is_some(), runs_on };
        loop {
            let Err(refusal) = cluster.offer(&to, &offer).await else { return Ok(()) };
            tried.push(to);
            let next = if tried.len() < TRIES { cluster.place(need, &tried).await? } else { None };
            to = next.ok_or(refusal)?;
        }
    }
}
