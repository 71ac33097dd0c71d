//! The other steps that involve a VM. Each either happens whole, or leaves the sandbox as it was.

use std::time::Duration;

use sandbox_net::Policy;
use snapshot_repo::{Guest, Name};
use tokio::time::{Instant, timeout};

use super::{Owner, RETRY};
use crate::capture::Stored;
use crate::error::{Error, Result, warn_if_failed};
use crate::handle::{Captured, Purpose};
use crate::lifecycle::Scope;
use crate::log::{Incident, LogEntry};
use crate::sandbox::Durable;
use crate::{compact, greet, lineage};

/// A guest chooses how long a flush takes, and all else that is asked of its sandbox waits meanwhile.
const NEEDED_FLUSH: Duration = Duration::from_secs(30);
const OPTIONAL_FLUSH: Duration = Duration::from_secs(5);
const THAW_LIMIT: Duration = Duration::from_secs(5);

impl Owner {
    /// Takes what the guest has to tell, and says whether it answered.
    pub(super) async fn check_in(&self) -> bool {
        let view = self.view.borrow().clone();
        self.node.metrics.step("check", self.monitor.poll(&self.node, &view)).await
    }

    /// A VMM that hangs holds up nothing but its own sandbox, and not a kill of that.
    pub(super) async fn thaw_adopted(&mut self) {
        self.thaw_at = None;
        let Some(instance) = &mut self.instance else { return };
        let thawed = self.doomed.run_until_cancelled(timeout(THAW_LIMIT, instance.vm.thaw())).await;
        if let Some(Ok(Ok(()))) = thawed {
            // It may have been frozen for as long as there was no server.
            let (link, key) = (instance.slot.link.clone(), self.head.guest.control_key.clone());
            self.node.in_background(async move {
                let corrected = link.ended.run_until_cancelled(greet::correct_clock(&link, &key));
                warn_if_failed("correct a guest's clock", corrected.await.transpose());
            });
        } else {
            self.thaw_at = Some(Instant::now() + RETRY);
            let incident = LogEntry::incident(Incident::VmmHung, "its VMM does not answer");
            self.monitor.note_once(&self.node, &self.record.sandbox.id, incident).await;
        }
    }

    /// For a request that is of no use without it.
    pub(super) async fn flush(&self) -> Result<()> {
        self.flush_within(NEEDED_FLUSH).await.map_err(|error| match error {
            Error::Engine(vmm::Error::Timeout { .. }) => {
                Error::Unresponsive(self.record.sandbox.id.clone())
            }
            other => other,
        })
    }

    /// For what can keep the memory instead. Says whether it is done.
    pub(super) async fn try_flush(&self) -> bool {
        self.flush_within(OPTIONAL_FLUSH).await.is_ok()
    }

    async fn flush_within(&self, limit: Duration) -> Result<()> {
        let Some(instance) = &self.instance else { return Ok(()) };
        self.unless_killed(instance.flush(&self.node, limit)).await?
    }

    /// Cuts a wait short for the sake of a kill.
    pub(super) async fn unless_killed<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let outcome = self.doomed.run_until_cancelled(wait).await;
        outcome.ok_or_else(|| Error::NoSuchSandbox(self.record.sandbox.id.clone()))
    }

    pub(super) fn guest(&self) -> Guest {
        self.record.guest_on(&self.head)
    }

    /// Captures memory whatever the purpose, since the next capture builds on this one.
    pub(super) async fn capture(&mut self, purpose: Purpose) -> Result<Captured> {
        // A named snapshot may one day be booted, at another size or on another engine.
        let flushed = match purpose {
            _ if self.instance.is_none() => false,
            Purpose::Fork => false,
            Purpose::Snapshot(Scope::Full) | Purpose::Comparison => {
                self.check_in().await && self.try_flush().await
            }
            Purpose::Snapshot(Scope::Filesystem) => match self.check_in().await {
                true => self.flush().await.map(|()| true)?,
                false => return Err(Error::Unresponsive(self.record.sandbox.id.clone())),
            },
        };
        let (guest, lineage) = (self.guest(), self.record.lineage.clone());
        if let Some(instance) = &mut self.instance {
            compact::make_room(&self.node, &self.head).await;
            let frozen = match instance.freeze(&self.node, Scope::Full).await {
                Err(stalled @ (Error::Stalled | Error::AwaitsRoom)) => return Err(stalled),
                other => other,
            };
            self.node.metrics.step("thaw", instance.vm.thaw()).await?;
            let storing = async {
                let mut frozen = frozen?;
                frozen.flushed = flushed;
                instance.store(&self.node, frozen, &self.head, guest, lineage).await
            };
            let (stored, ()) = tokio::join!(storing, instance.correct_clock());
            self.advance(stored?).await?;
        }
        let branched = lineage::extended(&self.record.lineage, self.head.id);
        if purpose != Purpose::Comparison && branched != self.record.lineage {
            self.update(|record| record.lineage = branched).await?;
        }
        self.show();
        let purpose = match purpose {
            Purpose::Fork => "a fork",
            Purpose::Snapshot(_) => "a snapshot",
            Purpose::Comparison => "a comparison",
        };
        self.note(LogEntry::lifecycle(&format!("captured for {purpose}"))).await;
        let durable = self.record.durable.map(|it| self.node.store.get(it.snapshot)).transpose()?;
        Ok((self.record.clone(), self.head.clone(), durable.flatten()))
    }

    /// Makes a capture the sandbox's head.
    pub(super) async fn advance(&mut self, stored: Stored) -> Result<()> {
        self.update(|record| record.head = stored.snapshot.id).await?;
        self.head = stored.snapshot.clone();
        compact::look_ahead(&self.node, &self.head);
        if let Some(instance) = &mut self.instance {
            instance.settle(&self.node, stored).await;
        }
        Ok(())
    }

    /// Notes that a state which the running sandbox once had is safe, unless a later one is. Other
    /// nodes can find it too, if it has a `name`.
    pub(super) async fn anchor(&mut self, name: Option<Name>, durable: Durable) -> Result<()> {
        if self.instance.is_none()
            || self.record.durable.is_some_and(|it| it.since >= durable.since)
        {
            return Ok(());
        }
        self.update(|record| {
            record.durable = Some(durable);
            record.anchor = name.map(|name| (name, durable)).or(record.anchor.take());
        })
        .await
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
        saved?;
        self.note(LogEntry::lifecycle("network policy changed")).await;
        Ok(())
    }

    async fn enforce(&self, policy: &Policy) -> Result<()> {
        let Some(instance) = &self.instance else { return Ok(()) };
        Ok(instance.slot.link.namespace.set_policy(policy).await?)
    }
}
