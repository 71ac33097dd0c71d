//! Asks a running guest how it is. The answer feeds the sandbox's log and its history of usage,
//! and that there is one shows that the guest is alive.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use envd_proto::report::Report;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result, warn_if_failed};
use crate::handle::{Handle, View};
use crate::instance::{check_flow, storage_fault};
use crate::link::Link;
use crate::log::{self, Incident, LogEntry};
use crate::node::Node;
use crate::{greet, random};

/// An agent that takes longer than this to answer counts as unresponsive.
const LIMIT: Duration = Duration::from_secs(5);

/// How soon after a request to envd it is polled, so that a sudden end loses few of its commands.
const AFTER_USE: Duration = Duration::from_secs(1);

/// A guest that has no requests and uses less of its CPUs than this is asked ever less often, down to
/// once in so many intervals. Answering is most of what it does.
const CALM_PERCENT: f32 = 2.0;
const CALM_STRIDE: u32 = 6;

/// How many reports one poll takes, which bounds what a guest can make the node write.
const MAX_PAGES: usize = 4;
const MAX_SAMPLES: usize = 360;

/// What a guest said that it used, at one moment. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// That moment.
    pub at: Timestamp,
    /// The number of its vCPUs.
    pub cpus: u32,
    /// The share of them all that was busy since the sample before, from 0 to 100.
    pub cpu_percent: f32,
    /// Memory that its kernel manages.
    pub memory_total: u64,
    /// The part of that which cannot be reclaimed.
    pub memory_used: u64,
    /// The part that caches files.
    pub memory_cached: u64,
    /// Its root filesystem's size.
    pub disk_total: u64,
    /// The part of that which is in use.
    pub disk_used: u64,
}

#[derive(Default)]
pub(crate) struct Monitor {
    /// Held from a question until its answer is stored, so that no event is taken twice.
    asking: tokio::sync::Mutex<()>,
    samples: Mutex<Vec<Sample>>,
    /// The kinds of incident that are in the log.
    incidents: Mutex<HashSet<String>>,
    /// Told of each request to envd.
    pub(crate) used: Notify,
}

impl Monitor {
    pub(crate) fn samples(&self) -> MutexGuard<'_, Vec<Sample>> {
        self.samples.lock().expect("not poisoned")
    }

    fn is_calm(&self) -> bool {
        self.samples().last().is_some_and(|sample| sample.cpu_percent < CALM_PERCENT)
    }

    /// Brings the log and the samples up to date, and says whether the guest answered.
    pub(crate) async fn poll(&self, node: &Arc<Node>, view: &View) -> bool {
        let Some(link) = &view.link else { return false };
        let polled = link.ended.run_until_cancelled(timeout(LIMIT, self.ask(node, view))).await;
        match polled {
            // An envd from before there were reports does not know the route.
            Some(Ok(Ok(()) | Err(Error::Guest(envd_client::Error::Refused { .. })))) => true,
            Some(Ok(failed @ Err(Error::Database(_)))) => {
                warn_if_failed("add to a sandbox's log", failed);
                true
            }
            _ => false,
        }
    }

    /// Polls a guest, and ends its VMM if it has halted. Not every VMM exits by itself then.
    pub(crate) async fn check(&self, node: &Arc<Node>, view: &View) {
        if self.poll(node, view).await {
            return;
        }
        self.note_storage(node, view).await;
        if let Some(process) = view.process.as_ref().filter(|process| process.has_halted()) {
            warn_if_failed("end a halted VM", process.kill().await.map_err(Into::into));
        }
    }

    /// Puts in the log how its storage has failed the guest, and gives what it is waiting for now.
    pub(crate) async fn note_storage(&self, node: &Arc<Node>, view: &View) -> Option<Error> {
        let (link, origin, id) = (view.link.as_ref()?, view.origin?, &view.sandbox.id);
        if let Some(fault) = storage_fault(node, &link.slot, origin).await {
            let entry = LogEntry::incident(Incident::IoError, "its storage failed");
            self.note_once(node, id, entry.with("error", fault)).await;
        }
        let mut stalls = node.storage.stalls(&link.slot).await.ok()?;
        stalls.read |= node.storage.stalls(&origin.to_string()).await.ok()?.read;
        if stalls.has_lacked_room {
            let entry = LogEntry::incident(Incident::DiskFull, "it waited for room on the host");
            self.note_once(node, id, entry).await;
        }
        if stalls.read {
            let entry = LogEntry::incident(Incident::RepositoryStall, "it waited for a read");
            self.note_once(node, id, entry).await;
        }
        check_flow(stalls).err()
    }

    /// Logs an incident, unless one of its kind has been logged.
    pub(crate) async fn note_once(&self, node: &Arc<Node>, id: &str, incident: LogEntry) {
        let kind = incident.incident_kind().unwrap_or_default().to_owned();
        if self.incidents.lock().expect("not poisoned").insert(kind) {
            log::note(node, id, incident).await;
        }
    }

    /// Has the log go on after the events that a newly started guest has already. It may have told
    /// them before, and numbers its next ones as it did then.
    pub(crate) async fn skip_past(
        &self,
        node: &Arc<Node>,
        id: &str,
        link: &Link,
        key: &str,
    ) -> Result<()> {
        let ask = async { Ok::<_, Error>(greet::connect(link).await?.report(key, 0).await?) };
        let report = timeout(LIMIT, ask).await.ok().and_then(Result::ok);
        let (id, last) = (id.to_owned(), report.map_or(0, |report| report.latest));
        let _asking = self.asking.lock().await;
        node.blocking(move |node| node.store.database(|db| db.add_to_log(&id, &[], Some(last))))
            .await
    }

    async fn ask(&self, node: &Arc<Node>, view: &View) -> Result<()> {
        let (View { sandbox, link: Some(link), control_key, .. }, _asking) =
            (view, self.asking.lock().await)
        else {
            return Ok(());
        };
        let id = sandbox.id.clone();
        let mut after =
            node.blocking(move |node| node.store.database(|db| db.last_event(&id))).await?;
        let mut envd = greet::connect(link).await?;
        for page in 0..MAX_PAGES {
            let report = envd.report(control_key, after).await?;
            if page == 0 {
                add_sample(&mut self.samples(), sample_of(&report, sandbox.machine.cpus));
            }
            let Some(last) = report.events.last() else { break };
            after = last.number;
            let (id, entry) =
                (sandbox.id.clone(), |event| LogEntry::of_guest(event, sandbox.created_at));
            let entries: Vec<_> = report.events.into_iter().map(entry).collect();
            node.blocking(move |node| {
                node.store.database(|db| db.add_to_log(&id, &entries, Some(after)))
            })
            .await?;
            if after >= report.latest {
                break;
            }
        }
        Ok(())
    }
}

/// Polls a sandbox whenever it runs, until it ends.
pub(crate) async fn watch(node: Arc<Node>, mut sandbox: Handle, interval: Duration) {
    while sandbox.view.wait_for(|view| view.link.is_some()).await.is_ok() {
        let Some(link) = sandbox.view().link else { continue };
        // The guests of one fork, or all that a server adopts, would otherwise be asked at once.
        let mut wait = interval.mul_f32(0.5 + f32::from(random::bytes::<1>()[0]) / 512.0);
        let mut tally = None;
        while link.ended.run_until_cancelled(due(&sandbox.monitor, wait)).await.is_some() {
            sandbox.monitor.check(&node, &sandbox.view()).await;
            let before = std::mem::replace(&mut tally, sandbox.gate.tally());
            let is_calm = tally.is_some() && tally == before && sandbox.monitor.is_calm();
            wait = if is_calm { (wait * 2).min(interval * CALM_STRIDE) } else { interval };
        }
        if sandbox.view.changed().await.is_err() {
            return;
        }
    }
}

async fn due(monitor: &Monitor, interval: Duration) {
    let after_use = async {
        monitor.used.notified().await;
        sleep(AFTER_USE).await;
    };
    let _ = timeout(interval, after_use).await;
}

fn sample_of(Report { usage, .. }: &Report, cpus: u32) -> Sample {
    // Clients read these as signed numbers.
    let bytes = |count: u64| count.min(i64::MAX.cast_unsigned());
    Sample {
        at: Timestamp::now(),
        cpus,
        cpu_percent: usage.cpu_percent.clamp(0.0, 100.0),
        memory_total: bytes(usage.memory_total),
        memory_used: bytes(usage.memory_used),
        memory_cached: bytes(usage.memory_cached),
        disk_total: bytes(usage.disk_total),
        disk_used: bytes(usage.disk_used),
    }
}

/// Makes room by dropping the sample that leaves the smallest gap, so that the series always spans
/// the sandbox's life, however long that is and however often somebody asks.
fn add_sample(samples: &mut Vec<Sample>, sample: Sample) {
    samples.push(sample);
    let gap = |index: &usize| samples[index + 1].at.duration_since(samples[index - 1].at);
    if samples.len() > MAX_SAMPLES
        && let Some(crowded) = (1..samples.len() - 1).min_by_key(gap)
    {
        samples.remove(crowded);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_is_thinned_evenly_and_keeps_both_ends() {
        let mut samples = Vec::new();
        for second in 0..=36_000 {
            let at = Timestamp::from_second(second).unwrap();
            add_sample(&mut samples, Sample { at, ..sample_of(&Report::default(), 1) });
        }
        let times: Vec<_> = samples.iter().map(|sample| sample.at.as_second()).collect();
        assert_eq!((times.len(), times[0], times[MAX_SAMPLES - 1]), (MAX_SAMPLES, 0, 36_000));
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 200), "{times:?}");
    }
}
