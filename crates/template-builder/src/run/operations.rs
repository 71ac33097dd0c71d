//! What each operation of a plan does: in the guest, and to the way in which later commands run.

use std::path::{Path, PathBuf};

use envd_proto::build::{Destination, Task};
use envd_proto::process::Config;
use sandbox_model::limits;
use snapshot_repo::Guest;
use vm_runtime::{Agent, Transcript};

use super::{Run, State};
use crate::build_vm::{BuildVm, Mode};
use crate::context::{Context, Selection};
use crate::error::Result;
use crate::pipe::piped;
use crate::plan::{Command, Files, Operation, PlannedStep, Text};
use crate::uploads::Upload;

impl Run {
    /// Does a step's operation, and records in `guest` how later commands are to run. `vm` is given if the
    /// operation [needs a guest](Operation::needs_guest). `copied_stage` is the stage that it copies from, if
    /// any.
    pub(super) async fn apply(
        &self,
        step: &PlannedStep,
        guest: &mut Guest,
        vm: Option<&BuildVm>,
        copied_stage: Option<State>,
    ) -> Result<()> {
        match (&step.operation, vm) {
            (Operation::Env(variables), _) => {
                for (name, value) in variables {
                    let value = expand(vm, value).await?;
                    if let Some(built) = &mut guest.built_env_vars {
                        built.insert(name.clone(), value.clone());
                    }
                    guest.env_vars.insert(name.clone(), value);
                }
                limits::check_variables(&guest.env_vars)?;
            }
            (Operation::Workdir(folder), _) => {
                let folder = expand(vm, folder).await?;
                do_task(vm, Task::MakeFolder(folder.clone())).await?;
                // If no folder was set before, a relative one stays relative, and means one in the user's home.
                let joined = Path::new(guest.workdir.as_deref().unwrap_or_default()).join(folder);
                guest.workdir =
                    Some(PathBuf::from_iter(joined.components()).to_string_lossy().into_owned());
            }
            (Operation::User { name, .. }, _) => {
                let name = expand(vm, name).await?;
                do_task(vm, Task::AddUser(name.clone())).await?;
                guest.user = Some(name);
            }
            (Operation::AddUser(name), _) => do_task(vm, Task::AddUser(name.text.clone())).await?,
            (Operation::Run { command, args, .. }, Some(vm)) => {
                let mut process = match command {
                    Command::Login(script) => vm.agent.login_shell(script).await?,
                    Command::Program(argv) => Config::program(argv),
                };
                process.envs.clone_from(args);
                vm.run(process, Transcript::new(|line| self.journal.add_output(&step.label, line)))
                    .await?;
            }
            (Operation::Copy { files, to, owner, mode }, Some(vm)) => {
                let mut destination = Destination::default();
                destination.path = expand(Some(vm), to).await?;
                destination.owner.clone_from(owner);
                destination.mode = *mode;
                self.copy(files, copied_stage, &vm.agent, &destination).await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn copy(
        &self,
        files: &Files,
        copied_stage: Option<State>,
        target: &Agent,
        to: &Destination,
    ) -> Result<()> {
        let selections = match files {
            Files::Selections(selections, _) => selections.clone(),
            Files::Upload(key, pattern) => {
                let uploads = self.runner.uploads.clone();
                let upload = Upload::Files(*key);
                let pattern = pattern.clone();
                vec![
                    self.runner
                        .tasks
                        .blocking(move || Context::open(uploads.open(upload)?)?.under(&pattern))
                        .await?,
                ]
            }
            Files::Stage(_, patterns) => {
                let stage = copied_stage.expect("the stage has been made");
                let source = self.start_vm(&stage.disk, Mode::Working).await?;
                return copy_between(&source.agent, patterns, target, to).await;
            }
        };
        for selection in selections {
            let send = |archive| async {
                Ok(target
                    .watch(target.connect().await?.copy_in(target.control_key(), to, archive))
                    .await?)
            };
            piped("read the files", move |output| Selection::write(&selection, output), send)
                .await?;
        }
        Ok(())
    }
}

/// Streams files from one guest to another. It fails if either VM ends.
async fn copy_between(
    source: &Agent,
    patterns: &[String],
    target: &Agent,
    to: &Destination,
) -> Result<()> {
    let mut sender = source.connect().await?;
    let mut receiver = target.connect().await?;
    let archive = source.watch(sender.copy_out(source.control_key(), patterns)).await?;
    Ok(source.watch(target.watch(receiver.copy_in(target.control_key(), to, archive))).await?)
}

async fn expand(vm: Option<&BuildVm>, text: &Text) -> Result<String> {
    match vm {
        Some(vm) if text.expands => vm.expand(&text.text).await,
        _ => Ok(text.text.clone()),
    }
}

async fn do_task(vm: Option<&BuildVm>, task: Task) -> Result<()> {
    if let Some(vm) = vm {
        vm.agent.task(task).await?;
    }
    Ok(())
}
