//! The processes that envd started. Each stays in the table for a while after it has ended.
//!
//! So a client that lost its stream can reconnect and still learn the exit code. Expired entries are removed
//! whenever the table is used, so no timer is needed.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use envd_proto::process::{Info, Selector};

use super::running::{Phase, Process};
use crate::error::{Code, Result, invalid};
use crate::runtime::lock;

/// How long an ended process is kept, unless more than `MAX_ENDED` have ended. This is long enough for the
/// host's server to be restarted or upgraded.
const RETENTION: Duration = Duration::from_secs(3600);
const MAX_ENDED: usize = 256;

/// The processes, oldest first.
#[derive(Default)]
pub(crate) struct Table(Mutex<Vec<Arc<Process>>>);

impl Table {
    pub(super) fn insert(&self, process: Arc<Process>) {
        self.current().push(process);
    }

    /// Finds a process by pid or tag. Both can be reused, so among several matches a running process is
    /// preferred, and then the newest.
    pub(super) fn find(&self, selector: &Selector) -> Result<Arc<Process>> {
        let best = |wanted: &dyn Fn(&Info) -> bool| {
            let processes = self.current();
            processes.iter().filter(|p| wanted(&p.info)).max_by_key(|p| is_running(p)).cloned()
        };
        let missing = |name| Code::NotFound.because(format!("process with {name} not found"));
        match selector {
            Selector::Pid(pid) => {
                best(&|info| info.pid == *pid).ok_or_else(|| missing(format!("pid {pid}")))
            }
            Selector::Tag(tag) => best(&|info| info.tag.as_ref() == Some(tag))
                .ok_or_else(|| missing(format!("tag {tag:?}"))),
            other => Err(invalid(format!("cannot select a process by {other:?}"))),
        }
    }

    pub(crate) fn live(&self) -> Vec<Info> {
        self.current().iter().filter(|p| is_running(p)).map(|p| p.info.clone()).collect()
    }

    fn current(&self) -> MutexGuard<'_, Vec<Arc<Process>>> {
        let mut processes = lock(&self.0);
        let now = tokio::time::Instant::now();
        let mut ended = processes.iter().filter(|process| !is_running(process)).count();
        processes.retain(|process| match *process.phase.borrow() {
            Phase::Ended(_, at) if ended > MAX_ENDED || now >= at + RETENTION => {
                ended = ended.saturating_sub(1);
                false
            }
            _ => true,
        });
        processes
    }
}

fn is_running(process: &Process) -> bool {
    matches!(*process.phase.borrow(), Phase::Running)
}
