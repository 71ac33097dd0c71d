//! What the guest tells its host about itself: what it uses, and what has happened in it.
//!
//! The host takes a report as proof that the guest is well. So making one reads only memory and
//! descriptors that were opened at the start, and waits for neither the disk nor the workload.

mod activity;
mod gauges;
mod journal;
mod kernel_log;

use std::io;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use envd_proto::report::Report;

pub(crate) use self::activity::activity;
use self::gauges::Gauges;
use self::journal::Journal;
pub(crate) use self::journal::Level;
use self::kernel_log::KernelLog;
use crate::error::{Context, Result};
use crate::runtime::lock;

pub(crate) struct Reporter(Mutex<State>);

struct State {
    /// Whose events the journal holds.
    sandbox_id: String,
    journal: Journal,
    gauges: Gauges,
    kernel_log: Option<KernelLog>,
}

impl Reporter {
    /// The kernel's log is read only if the machine is ours.
    pub(crate) fn new(owns_machine: bool) -> io::Result<Self> {
        Ok(Self(Mutex::new(State {
            sandbox_id: String::new(),
            journal: Journal::default(),
            gauges: Gauges::open()?,
            kernel_log: owns_machine.then(KernelLog::open).transpose()?,
        })))
    }

    /// Follows an init. A sandbox keeps its own past, and never inherits another's.
    pub(crate) fn bind(&self, sandbox_id: &str) {
        let mut state = lock(&self.0);
        if state.sandbox_id != sandbox_id {
            sandbox_id.clone_into(&mut state.sandbox_id);
            state.journal = Journal::default();
            state.gauges.restart();
            state.kernel_log.iter_mut().for_each(KernelLog::skip);
        }
    }

    /// Notes what happened to a process, after what the kernel has said: that may be its cause.
    pub(crate) fn record(&self, level: Level, message: &str, fields: Vec<(&str, String)>) {
        let mut state = lock(&self.0);
        state.hear_kernel();
        state.journal.push(now(), level, "process", message, fields);
    }

    pub(crate) fn report(&self, after: u64) -> Result<Report> {
        let mut state = lock(&self.0);
        state.hear_kernel();
        let mut report = Report::default();
        report.usage = state.gauges.read().doing("measure the machine")?;
        (report.events, report.latest) = (state.journal.after(after), state.journal.latest());
        Ok(report)
    }
}

impl State {
    fn hear_kernel(&mut self) {
        for (time, message) in self.kernel_log.iter_mut().flat_map(KernelLog::errors) {
            self.journal.push(time, Level::Warning, "kernel", &message, Vec::new());
        }
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
