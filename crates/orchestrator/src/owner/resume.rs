//! From paused to running. If any of it fails, the sandbox stays paused, with all that it had.

use futures_util::future::OptionFuture;
use tokio::time::Instant;
use vmm::Machine;

use super::{Owner, RETRY, save};
use crate::boot::{self, DOUBTFUL_LIMIT, Loss};
use crate::error::{Error, Result, warn_if_failed};
use crate::instance::{IfServiceFails, Instance};
use crate::lifecycle::Event;
use crate::log::LogEntry;
use crate::options::Resume;
use crate::prefetch;
use crate::sandbox::Record;
use crate::store::Snapshot;
use crate::turn::Turn;

impl Owner {
    pub(super) async fn resume(&mut self, event: Event) -> Result<()> {
        let (asked, cause) = match (event, &self.failed_start) {
            (Event::Resume(asked) | Event::Connect(asked), _) => (asked, "request"),
            // Each request that waited for a wake that failed would otherwise repeat it.
            (_, Some((when, why))) if when.elapsed() < RETRY => {
                return Err(Error::WakeFailed(why.clone()));
            }
            (Event::Rouse, _) => (Resume::default(), "room"),
            _ => (Resume::default(), "traffic"),
        };
        let machine = asked.size.applied_to(self.head.machine, self.node.config.largest)?;
        let seat = self.seat.is_none().then(|| self.node.admit(machine));
        let seat = OptionFuture::from(seat).await.transpose()?;
        let origin = self.origin_for(asked, machine).await?;
        prefetch::alongside(&self.node, &origin);
        let turn = match seat {
            Some(seat) => self.unless_killed(self.node.turn_for(seat)).await??,
            None => self.unless_killed(self.node.next_turn()).await?,
        };
        let (mut fenced, saved_epoch) = (self.record.clone(), self.record.epoch);
        if fenced.is_publishable() {
            self.fence(&mut fenced).await?;
        }
        // It is saved only with the outcome, or it could be committed as paused and then run.
        self.record.epoch = fenced.epoch;
        let outcome = self.run_from(turn, origin, event, cause).await;
        if outcome.is_err() && self.record.epoch != saved_epoch {
            warn_if_failed("save an epoch", save(&self.node, &self.record, false).await);
            self.show();
        }
        outcome
    }

    async fn run_from(
        &mut self,
        turn: Turn,
        origin: Snapshot,
        event: Event,
        cause: &str,
    ) -> Result<()> {
        let started = self.start(turn, &origin, &self.record, IfServiceFails::Warn).await;
        let lasting = started.as_ref().err().filter(|error| !error.is_storage_down());
        self.failed_start = lasting.map(|error| (Instant::now(), error.with_causes()));
        let mut instance = started?;
        if let Err(error) = self.record_as_running(event, &instance).await {
            instance.end(&self.node).await;
            return Err(error);
        }
        instance.seat = instance.seat.or(self.seat.take());
        let message = if origin.has_memory() { "resumed" } else { "booted from its disk" };
        (self.head, self.instance) = (origin, Some(instance));
        self.note(LogEntry::lifecycle(message).with("cause", cause)).await;
        Ok(())
    }

    async fn origin_for(&self, asked: Resume, machine: Machine) -> Result<Snapshot> {
        let head = self.head.clone();
        if asked.reboot || !head.has_memory() {
            return boot::disk_of(&self.node, head, machine, &self.record, Loss::Accepted).await;
        }
        let reason = "a sandbox changes its size only by a boot: resume it without its memory";
        (machine == head.machine).then_some(head).ok_or_else(|| Error::Invalid(reason.into()))
    }

    pub(super) async fn start(
        &self,
        mut turn: Turn,
        origin: &Snapshot,
        record: &Record,
        if_failed: IfServiceFails,
    ) -> Result<Instance> {
        turn.abandoned = self.doomed.clone();
        // It may only have been slow, so it gets its chance before its memory is called useless.
        let doubtful = record.sandbox.unresponsive_at_pause && origin.has_memory();
        if doubtful {
            turn.patience = DOUBTFUL_LIMIT;
        }
        match Instance::launch(&self.node, turn, origin, record, if_failed).await {
            Err(Error::Engine(vmm::Error::Timeout { .. }) | Error::Guest(_)) if doubtful => {
                Err(Error::SavedUnresponsive(record.sandbox.id.clone()))
            }
            outcome => {
                let (instance, warning) = outcome?;
                if let Some(warning) = warning {
                    self.note(warning).await;
                }
                Ok(instance)
            }
        }
    }

    async fn record_as_running(&mut self, event: Event, instance: &Instance) -> Result<()> {
        if self.record.rolled_back || !instance.origin.has_memory() {
            let (id, key) = (&self.record.sandbox.id, &instance.origin.guest.control_key);
            self.monitor.skip_past(&self.node, id, &instance.slot.link, key).await?;
        }
        // Asked again, so that the sandbox's time counts from when it runs.
        let running = self.after(event)?.expect("the event led to running a moment ago");
        self.update(|record| {
            let paused = record.sandbox.lifecycle;
            if paused.resting.is_none() {
                record.last_pause = Some(paused.deadline);
            }
            record.sandbox.lifecycle = running;
            record.place(instance);
        })
        .await
    }
}
