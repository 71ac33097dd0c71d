//! The steps that involve a VM. Each either happens whole, or leaves the sandbox as it was.

use sandbox_net::Policy;
use snapshot_repo::Guest;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Owner, RETRY};
use crate::capture::Stored;
use crate::error::{Error, Result, warn_if_failed};
use crate::instance::Instance;
use crate::lifecycle::{Event, Lifecycle};
use crate::sandbox::Record;
use crate::store::Snapshot;

impl Owner {
    pub(super) async fn snapshot(&mut self) -> Result<(Record, Snapshot)> {
        if let Some(instance) = &mut self.instance {
            let capture = instance.freeze(&self.node).await;
            instance.vm.thaw().await?;
            let (instance, guest) = (&*instance, guest_of(&self.record, &self.head));
            let storing = async { instance.store(&self.node, capture?, &self.head, guest).await };
            let (stored, ()) = tokio::join!(storing, instance.correct_clock());
            self.advance(stored?).await?;
        }
        Ok((self.record.clone(), self.head.clone()))
    }

    /// Makes a capture the sandbox's head.
    async fn advance(&mut self, stored: Stored) -> Result<()> {
        self.update(|record| record.head = stored.snapshot.id).await?;
        self.head = stored.snapshot.clone();
        if let Some(instance) = &mut self.instance {
            instance.settle(&self.node, stored).await;
        }
        Ok(())
    }

    pub(super) async fn pause(&mut self, paused: Lifecycle) -> Result<()> {
        let outcome = self.persist(paused).await;
        let Some(mut instance) = self.instance.take() else { return outcome };
        if outcome.is_ok() {
            self.show();
            instance.end(&self.node).await;
            tracing::info!("paused");
        } else {
            warn_if_failed("thaw the guest", instance.vm.thaw().await.map_err(Into::into));
            instance.correct_clock().await;
            self.instance = Some(instance);
        }
        outcome
    }

    /// Captures the guest, leaving it frozen, and durably records the sandbox as paused.
    async fn persist(&mut self, paused: Lifecycle) -> Result<()> {
        if let Some(instance) = &mut self.instance {
            let capture = instance.freeze(&self.node).await?;
            let guest = guest_of(&self.record, &self.head);
            let stored = instance.store(&self.node, capture, &self.head, guest).await?;
            self.advance(stored).await?;
        }
        let (running, head) = (self.record.clone(), self.head.clone());
        let mut record = Record { placement: None, ..running.clone() };
        record.sandbox.lifecycle = paused;
        let saved = self.node.blocking(move |node| {
            node.store.sync_files(&head)?;
            node.store.save(&record)?;
            let undo = |_: &Error| warn_if_failed("undo a pause", node.store.save(&running));
            node.store.sync_records().inspect_err(undo).map(|()| record)
        });
        self.record = saved.await?;
        Ok(())
    }

    pub(super) async fn resume(&mut self, event: Event) -> Result<()> {
        let id = self.record.sandbox.id.clone();
        // Each request that waited for a wake that failed would otherwise repeat it.
        if matches!(event, Event::Traffic) && Instant::now() < self.retry_after {
            return Err(Error::Paused(id));
        }
        let turn = self.doomed.run_until_cancelled(self.node.turns.next()).await;
        let mut turn = turn.ok_or(Error::NoSuchSandbox(id))?;
        turn.abandoned = self.doomed.clone();
        let restored = Instance::restore(&self.node, turn, &self.head, &self.record).await;
        let instance = restored.inspect_err(|_| self.retry_after = Instant::now() + RETRY)?;
        // Asked again, so that the sandbox's time counts from when it runs.
        let running =
            self.after(event).ok().flatten().expect("the event led to running a moment ago");
        let placement = Some(instance.placement());
        match self
            .update(|record| (record.sandbox.lifecycle, record.placement) = (running, placement))
            .await
        {
            Ok(()) => {
                self.instance = Some(instance);
                tracing::info!("resumed");
                Ok(())
            }
            Err(error) => {
                instance.end(&self.node).await;
                Err(error)
            }
        }
    }

    /// If the server dies half-way, the next one enforces whichever policy was saved.
    pub(super) async fn set_egress(&mut self, policy: Policy) -> Result<()> {
        self.enforce(&policy).await?;
        let saved = self.update(|record| record.sandbox.egress = policy).await;
        if saved.is_err() {
            warn_if_failed(
                "restore the network policy",
                self.enforce(&self.record.sandbox.egress).await,
            );
        }
        self.show();
        saved
    }

    async fn enforce(&self, policy: &Policy) -> Result<()> {
        let Some(instance) = &self.instance else { return Ok(()) };
        Ok(instance.slot.link.namespace.set_policy(policy).await?)
    }

    pub(super) async fn end(&mut self) -> Result<()> {
        let id = self.record.sandbox.id.clone();
        if let Err(error) = self.node.blocking(move |node| node.store.forget(&id)).await {
            // It lives on, so it must be able to resume.
            self.doomed = CancellationToken::new();
            let id = self.record.sandbox.id.clone();
            self.node
                .sandboxes()
                .entry(id)
                .and_modify(|handle| handle.doomed = self.doomed.clone());
            return Err(error);
        }
        self.unlist().await;
        tracing::info!("ended");
        Ok(())
    }

    pub(super) async fn unlist(&mut self) {
        self.ended = true;
        self.node.sandboxes().remove(&self.record.sandbox.id);
        if let Some(instance) = self.instance.take() {
            instance.end(&self.node).await;
        }
    }
}

fn guest_of(record: &Record, head: &Snapshot) -> Guest {
    let mut guest = head.guest.clone();
    guest.env_vars.clone_from(&record.env_vars);
    guest
}
