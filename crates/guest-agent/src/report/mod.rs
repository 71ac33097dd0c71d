//! What the guest tells its host about itself: what it uses, and what has happened in it.
//!
//! The host takes a report as proof that the guest is healthy. So a report is made only from envd's memory and
//! the kernel's counters and log. It opens no file, and never waits for the disk or the workload.

mod activity;
mod gauges;
mod jobs;
mod journal;
mod kernel_log;

use std::io;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use envd_proto::report::Report;

pub(crate) use self::activity::{activity, outside_connections};
use self::gauges::Gauges;
pub(crate) use self::jobs::{Services, find_jobs};
use self::journal::Journal;
pub(crate) use self::journal::Level;
use self::kernel_log::KernelLog;
use crate::error::{Context, Result};
use crate::runtime::lock;

pub(crate) struct Reporter(Mutex<State>);

struct State {
    /// The sandbox whose events the journal holds.
    sandbox_id: String,
    journal: Journal,
    gauges: Gauges,
    kernel_log: Option<KernelLog>,
}

impl Reporter {
    /// The kernel's log is read only if `owns_machine` is true, which means that envd runs as PID 1.
    pub(crate) fn new(owns_machine: bool) -> io::Result<Self> {
        Ok(Self(Mutex::new(State {
            sandbox_id: String::new(),
            journal: Journal::default(),
            gauges: Gauges::open()?,
            kernel_log: owns_machine.then(KernelLog::open).transpose()?,
        })))
    }

    /// Called after each init call from the host. If the sandbox id has changed, the events and the CPU readings
    /// are reset, so that a sandbox never inherits those of another. A resumed sandbox keeps its own.
    pub(crate) fn bind(&self, sandbox_id: &str) {
        let mut state = lock(&self.0);
        if state.sandbox_id != sandbox_id {
            sandbox_id.clone_into(&mut state.sandbox_id);
            state.journal = Journal::default();
            state.gauges.restart();
            state.kernel_log.iter_mut().for_each(KernelLog::skip);
        }
    }

    /// Records an event about a process. Pending kernel errors are recorded first, because one of them may be
    /// the event's cause.
    pub(crate) fn record(&self, level: Level, message: &str, fields: Vec<(&str, String)>) {
        let mut state = lock(&self.0);
        state.record_kernel_errors();
        state.journal.push(now(), level, "process", message, fields);
    }

    pub(crate) fn report(&self, after: u64) -> Result<Report> {
        let mut state = lock(&self.0);
        state.record_kernel_errors();
        let mut report = Report::default();
        report.usage = state.gauges.read().doing("measure the machine")?;
        report.events = state.journal.after(after);
        report.latest = state.journal.latest();
        Ok(report)
    }
}

impl State {
    fn record_kernel_errors(&mut self) {
        for (time, message) in self.kernel_log.iter_mut().flat_map(KernelLog::errors) {
            self.journal.push(time, Level::Warning, "kernel", &message, Vec::new());
        }
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
