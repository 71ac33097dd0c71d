//! Reads the files that every rollout will read into the template's memory.

use envd_proto::build::Task;
use snapshot_repo::Guest;
use vm_runtime::Agent;

use super::Run;
use crate::error::{Error, Result};
use crate::plan::Operation;
use crate::record::FINALIZE;

/// The variable in which a template lists the files and folders to keep in its memory, with `:` between them.
const VARIABLE: &str = "AENV_WARM";

impl Run {
    pub(super) async fn warm_files(&self, agent: &Agent, guest: &Guest) -> Result<()> {
        let Some(list) = guest.env_vars.get(VARIABLE) else { return Ok(()) };
        for path in list.split(':').filter(|path| !path.is_empty()) {
            if !agent.task(Task::Exists(path.into())).await? {
                self.report_missing(path)?;
                continue;
            }
            self.journal.info(FINALIZE, format!("Reading {path:?} into memory"));
            if !agent.task(Task::Warm(path.into())).await? {
                let room_mib = self.plan.machine.memory_mib / 2;
                let message = format!(
                    "{path:?} is not all in memory: {VARIABLE} has room for {room_mib} MiB, which is half \
                     of the template's memory, in at most 60,000 files"
                );
                self.journal.warn(FINALIZE, message);
            }
        }
        Ok(())
    }

    /// Fails if this recipe names the path. A recipe that only inherits the variable may have removed it on purpose.
    fn report_missing(&self, path: &str) -> Result<()> {
        let message = format!("{VARIABLE} names {path:?}, which does not exist");
        let is_set_here = self.plan.stage.steps.iter().any(
            |step| matches!(&step.operation, Operation::Env(set) if set.contains_key(VARIABLE)),
        );
        if is_set_here {
            let advice = "put `:` between its paths, and write each in full, with no `*` or `~`";
            return Err(Error::Invalid(format!("{message}: {advice}")));
        }
        self.journal.warn(FINALIZE, message);
        Ok(())
    }
}
